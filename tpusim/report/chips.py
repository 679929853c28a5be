"""Views of chips: a row each, one chip's figures with their sources, and plain data."""

import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from tpusim.chips.model import BASES, DTYPES, FIGURES, Chip
from tpusim.errors import Error, format_bytes
from tpusim.numerics.formats import format_of

_LISTED = ("cores", "mxus", "mxu_size", "clock_hz", "hbm_bytes", "hbm_bandwidth", "vmem_bytes")

_HEADINGS = (
    "\ncores",
    "MXUs\nx size",
    "clock\nGHz",
    *(f"{dtype}\nTOP/s" for dtype in ("bf16", "FP8", "int8")),
    "HBM\nGiB",
    "HBM\nGB/s",
    "VMEM\nMiB",
)


def chip_list(chips: Iterable[Chip]) -> RenderableType:
    """One row a chip: its headline figures and peaks."""
    chips = list(chips)
    table = _table()
    table.add_column("\nchip", overflow="fold")
    for heading in _HEADINGS:
        table.add_column(heading, justify="right", no_wrap=True)
    for chip in chips:
        table.add_row(
            _text(chip.name),
            str(chip.cores),
            f"{chip.mxus} x {chip.mxu_size}",
            f"{chip.clock_hz / 1e9:g}",
            *(_peak(chip, *names) for names in (["bf16"], ["e4m3", "e5m2"], ["int8"])),
            f"{chip.hbm_bytes / 2**30:g}",
            f"{chip.hbm_bandwidth / 1e9:g}",
            f"{chip.vmem_bytes / 2**20:g}",
        )
    return Group(
        table,
        Text("\nMXUs and VMEM are a core's. *: widened to bf16 first. -: refused."),
        Text("\nPeaks follow from the MXUs and the clock. The other figures come from:"),
        _accounts(chips),
        Text("\n`tpusim chips NAME` shows every figure of a chip, with its source."),
    )


def chip_sheet(chip: Chip) -> RenderableType:
    """Every figure of a chip with its basis and source, then its peaks and notes."""
    table = _table()
    table.add_column("figure", no_wrap=True)
    table.add_column("value", justify="right", no_wrap=True)
    table.add_column("basis", no_wrap=True)
    table.add_column("source", overflow="fold")
    values = {key: _in_units(key, getattr(chip, key)) for key in FIGURES}
    values |= {f"dtypes.{name}": chip.dtypes[name] for name in DTYPES}
    values |= {f"ulps.{name}": f"{most:g}" for name, most in chip.ulps.items()}
    for key, value in values.items():
        table.add_row(key, value, *map(_text, chip.sources[key]))
    for name, flops in _peaks(chip).items():
        if flops is not None:
            peak = f"{_tera(flops)} {'TFLOP/s' if format_of(name).is_float else 'TOP/s'}"
            table.add_row(f"peak {name}", peak, "derived", "the MXUs and the clock")
    notes = [_text(f"\n{chip.notes}")] if chip.notes else []
    return Group(_text(chip.name, style="bold"), table, _text(f"\n{chip.accuracy}."), *notes)


def chip_dict(chip: Chip) -> dict[str, Any]:
    """A chip as JSON-ready data. The peak of a refused dtype is None."""
    return {
        "format": 1,
        "name": chip.name,
        **{key: getattr(chip, key) for key in FIGURES},
        "dtypes": dict(chip.dtypes),
        "ulps": dict(chip.ulps),
        "peak_flops": _peaks(chip),
        "accuracy": chip.accuracy,
        "device_kind": chip.device_kind,
        "notes": chip.notes,
        "sources": {key: source._asdict() for key, source in chip.sources.items()},
    }


def _table() -> Table:
    return Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))


def _text(words: str, style: str = "") -> Text:
    """A user's words as they are: no markup, and no terminal escapes."""
    return Text(re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "?", words), style=style)


def _peaks(chip: Chip) -> dict[str, float | None]:
    peaks: dict[str, float | None] = dict.fromkeys(DTYPES)
    for name in DTYPES:
        with suppress(Error):  # it is refused, or there is nothing to widen it to
            peaks[name] = chip.peak_flops(name)
    return peaks


def _peak(chip: Chip, *names: str) -> str:
    """The best peak among some dtypes, starred if only widening reaches it."""
    taken = [name for name in names if chip.dtypes[name] != "refused"]
    if not taken:
        return "-"
    best = max(taken, key=lambda name: (chip.peak_flops(name), chip.dtypes[name] != "widened"))
    return ("*" if chip.dtypes[best] == "widened" else "") + _tera(chip.peak_flops(best))


def _tera(flops: float) -> str:
    return f"{flops / 1e12:.0f}" if flops >= 10e12 else f"{flops / 1e12:.3g}"


def _accounts(chips: list[Chip]) -> Table:
    """For each chip, the references of its listed figures, and which are not published."""
    table = Table.grid(padding=(0, 2))
    table.add_column(overflow="fold")
    table.add_column(overflow="fold")
    for chip in chips:
        sources = {key: chip.sources[key] for key in _LISTED}
        # A source may open with a remark and a colon; the reference follows.
        references = Counter(
            source.rpartition(": ")[2] for basis, source in sources.values() if basis == "published"
        )
        parts = [reference for reference, _ in references.most_common()]
        for basis in BASES[1:]:
            if keys := [key for key, source in sources.items() if source.basis == basis]:
                parts.append(f"{basis}: {', '.join(keys)}")
        table.add_row(_text(chip.name), _text("; ".join(parts)))
    return table


def _in_units(key: str, value: float) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    match key.rpartition("_")[2]:
        case "bytes":
            return format_bytes(value) if value else "none"
        case "hz":
            return f"{value / 1e9:g} GHz"
        case "bandwidth":
            return f"{value / 1e9:g} GB/s"
        case "seconds":
            return f"{value * 1e9:g} ns"
        case "joules":
            return f"{value * 1e12:g} pJ"
        case "watts":
            return f"{value:g} W"
        case "efficiency":
            return f"{value:.1%}"
    return str(value)
