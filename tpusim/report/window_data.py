"""A `CycleWindow` as the data of the page's slider. What repeats is stored once, and numbered."""

from collections.abc import Sequence
from itertools import groupby

from tpusim.core.units import CAUSES, SLOTS
from tpusim.ir import Source
from tpusim.profiler.cycle_window import MAX_CYCLES, Bundle, CoreCycles, CycleWindow, Stall
from tpusim.profiler.timeline_builder import line_text
from tpusim.report import style, summary
from tpusim.report.timeline_data import Numbering


def window_data(window: CycleWindow, labels: Sequence[str]) -> dict[str, object]:
    """`labels` name the run's kernels."""
    texts, lines, bundles = Numbering[str](), Numbering[Source | None](), Numbering[Bundle]()
    copies = {copy: place for place, copy in enumerate(window.copies)}

    def stall_row(stall: Stall) -> tuple[int | None, ...]:
        wait = bundles((stall.wait,)) if stall.wait else None
        copy = copies.get(stall.copy) if stall.copy else None
        return stall.start, stall.end, texts(stall.what), texts(stall.why), wait, copy

    def core_data(core: CoreCycles) -> dict[str, object]:
        issued = sorted(core.bundles)
        return {
            "issued": [cycle - window.cycles.start for cycle in issued],
            "bundles": [bundles(core.bundles[cycle]) for cycle in issued],
            "causes": [(cause, len(list(run))) for cause, run in groupby(core.causes)],
            "visits": [
                (start, end, texts(labels[kernel]), block, texts(str(list(step)) if step else ""))
                for start, end, kernel, block, step in core.visits
            ],
            "stalls": list(map(stall_row, core.stalls)),
            "mxus": [vars(mxu) for mxu in core.mxus],
        }

    cores = list(map(core_data, window.cores))
    copy_rows = [
        (x.started, x.done, x.core, texts(x.name), texts(x.queue), x.size_bytes, lines(x.source))
        for x in window.copies
    ]
    bundle_rows = [
        [field for x in bundle for field in (x.text, SLOTS.index(x.unit), lines(x.source))]
        for bundle in bundles.items
    ]
    return {
        "start": window.cycles.start,
        "stop": window.cycles.stop,
        "opening": window.opening,
        "maxCycles": MAX_CYCLES,
        "mxuSize": window.mxu_size,
        "causes": [(name, summary.CAUSES[name], style.CAUSE_COLOURS[name]) for name in CAUSES],
        "peColours": style.PE_COLOURS,
        "units": SLOTS,
        "cores": cores,
        "copies": copy_rows,
        "bundles": bundle_rows,
        "lines": [(str(x), line_text(x), x.scope) if x else ("", "", "") for x in lines.items],
        "texts": texts.items,
    }
