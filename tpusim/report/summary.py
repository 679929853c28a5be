"""A run on one screen: what it took, where the cycles went, and what would help.

It renders the data of `Result.to_dict()` and `Validation.to_dict()` as plain text.
"""

import math
import textwrap
from collections import Counter
from collections.abc import Iterable

from tpusim.errors import format_bytes
from tpusim.report import text
from tpusim.report.bounds import BOUNDS as BOUNDS
from tpusim.report.bounds import bound_text
from tpusim.report.numerics import study_lines, verdict_text
from tpusim.report.op_tables import modules_table, ops_table, refusals
from tpusim.report.slice_summary import collectives_table, slice_lines
from tpusim.report.text import WIDTH, Record, joules_text, labelled, seconds_text, text_bar

_MAX_KERNELS = 6  # whose tiles are listed
_MAX_OUTPUTS = 4
_RATE_UNITS = tuple(f"{prefix}FLOP/s" for prefix in ("", "k", "M", "G", "T", "P"))

CAUSES = {
    "mxu": "rows streaming",
    "vector": "VPU, loads and stores",
    "mxu_latency": "weights, fill and drain",
    "scalar": "control",
    "dma_wait": "waiting for copies",
    "sync_wait": "waiting for other cores",
}


def summary(
    run: Record, check: Record | None = None, *, cast: bool = False, ascii_only: bool = False
) -> str:
    """The report. `cast` says that the check's rounding error includes a cast of the inputs."""
    sections = [
        _heading(run),
        slice_lines(run),
        *_work(run),
        collectives_table(run),
        _breakdown(run, ascii_only),
        labelled("Bound by", bound_text(run)),
    ]
    if warnings := run.get("warnings"):  # which a stored result may lack
        sections.append([line for each in warnings for line in labelled("Warning", each)])
    if check is not None:
        sections.append(_check(check, cast))
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def is_graph(run: Record) -> bool:
    """Whether the compiler made several kernels of it, so that ops say more than tiles."""
    ops = run.get("ops", ())
    return len(ops) > 1 and any(op["members"] for op in ops)


def _work(run: Record) -> list[list[str]]:
    if is_graph(run) or len(run["kernels"]) > _MAX_KERNELS:
        rows, cycles = run["ops"], run["cycles"]
        totals = [*_totals(run), *_on_chip(run), *_lookups(run)]
        return [totals, modules_table(rows, cycles), ops_table(rows, cycles), refusals(rows)]
    return [[*_totals(run), *(line for kernel in run["kernels"] for line in _kernel(kernel, run))]]


def resident_bytes(run: Record, memory: str) -> int:
    """For the arrays that stay on the chip between kernels. Stored results may lack the figure."""
    return int(run.get("resident_bytes", {}).get(memory, 0))


def _on_chip(run: Record) -> list[str]:
    vmem, cmem = (resident_bytes(run, memory) for memory in ("vmem", "cmem"))
    kept = "for arrays kept between kernels"
    words = f"{format_bytes(run['vmem_bytes'] - vmem)} for the largest kernel"
    if vmem:
        words = f"{format_bytes(run['vmem_bytes'])}: {words}, and {format_bytes(vmem)} {kept}"
    in_cmem = labelled("CMEM", f"{format_bytes(cmem)} {kept}") if cmem else []
    return [*labelled("VMEM", words), *in_cmem]


def _lookups(run: Record) -> list[str]:
    if not (jobs := run["sparsecore"]):
        return []
    ids, busy = (sum(job[figure] for job in jobs) for figure in ("ids", "cycles"))
    waited = run["cycles"] - sum(kernel["cycles"] for kernel in run["kernels"])
    waited -= sum(collective["stall_cycles"] for collective in run.get("collectives", ()))
    words = f"{ids:,} ids in {busy:,} cycles, of which the TensorCores waited for {waited:,}"
    return labelled("SparseCores", words)


def _heading(run: Record) -> list[str]:
    size = ""
    if is_graph(run):
        present = {"embedding ops": run["sparsecore"], "collectives": run.get("collectives")}
        others = [name for name, found in present.items() if found]
        kinds = ", ".join(["kernels", *others[:-1]]) + "".join(f" and {x}" for x in others[-1:])
        size = f"{len(run['ops']):,} {kinds}, "
    cores = f"{run['cores']} core{'' if run['cores'] == 1 else 's'}"
    words = (
        f"{text.title(run)} on {text.machine(run)}: {size}{cores} at "
        f"{run['clock_hz'] / 1e9:g} GHz, {run['engine']} engine, {run['precision']} precision"
    )
    return [*textwrap.wrap(words, WIDTH), *textwrap.wrap(run["accuracy"], WIDTH)]


def _totals(run: Record) -> list[str]:
    outputs = _outputs(run)
    rate = text.scaled(run["flops"] / run["seconds"] if run["seconds"] else 0, _RATE_UNITS)
    uses_cmem = run["traffic"].get("cmem_read") or run["traffic"].get("cmem_write")
    busy = f"busy {run['hbm_utilization']:.0%} of the time"
    return [
        *labelled("Output", outputs),
        *labelled("Cycles", f"{run['cycles']:,}"),
        *labelled("Time", seconds_text(run["seconds"])),
        *labelled("Utilisation", f"{run['utilization']:.1%} of the MXUs' peak, {rate}"),
        *labelled("HBM traffic", f"{_traffic(run, 'hbm')}; {busy}"),
        *(labelled("CMEM traffic", _traffic(run, "cmem")) if uses_cmem else []),
        *labelled("Energy", _energy(run)),
    ]


def _outputs(run: Record) -> str:
    """A model may give a cache for each layer, or a gradient for each weight."""
    kinds = [f"{out['dtype']} {_sizes(out['shape'])}" for out in run["outputs"]]
    if len(kinds) <= _MAX_OUTPUTS:
        return text.listed(kinds)
    counts = list(Counter(kinds).items())
    shown = [f"{count} of " * (count > 1) + kind for kind, count in counts[:_MAX_OUTPUTS]]
    rest = sum(count for _, count in counts[_MAX_OUTPUTS:])
    return text.listed(shown + [f"and {rest:,} more"] * bool(rest))


def _energy(run: Record) -> str:
    joules = sum(run["estimated_energy_joules"].values())
    return f"about {joules_text(joules)}, or {joules / run['seconds']:,.0f} W (an estimate)"


def _traffic(run: Record, memory: str) -> str:
    read, written = (format_bytes(run["traffic"][f"{memory}_{way}"]) for way in ("read", "write"))
    return f"{read} read, {written} written"


def _kernel(kernel: Record, run: Record) -> list[str]:
    blocks = text.listed(
        f"{name.removesuffix('_ref')} {_sizes(shape)}" for name, shape in kernel["blocks"].items()
    )
    grid = f"grid{text.TOGETHER}{_sizes(kernel['grid']) if kernel['grid'] else 'of one step'}"
    used, limit = format_bytes(kernel["vmem_bytes"]), format_bytes(kernel["vmem_limit_bytes"])
    lines = [
        *labelled("Tiles", f"{blocks}; {grid}"),
        *labelled("VMEM", f"{used} of the {limit} allowed"),
    ]
    if len(run["kernels"]) == 1:
        return lines
    return [*labelled("Kernel", f"{kernel['name']}, {kernel['cycles']:,} cycles"), *lines]


def cause_text(run: Record, cause: str) -> str:
    if cause == "sync_wait" and run.get("chips", 1) > 1:
        return f"waiting for other chips{' or cores' * bool(run['sparsecore'])}"
    return CAUSES.get(cause, "")


def _breakdown(run: Record, ascii_only: bool) -> list[str]:
    digits = len(f"{run['cycles']:,}")
    lines = ["Where the cycles went"]
    for cause, cycles in run["breakdown"].items():
        if cause == "sync_wait" and not cycles:  # few kernels signal at all
            continue
        share = cycles / max(run["cycles"], 1)
        figures = f"{text_bar(share, ascii_only)} {share:6.1%}  {cycles:>{digits},}"
        line = f"  {cause:<{text.LABEL_WIDTH - 2}}  {figures}"
        explained = f"{line}  {cause_text(run, cause)}".rstrip()
        lines.append(explained if len(explained) <= WIDTH else line)
    return lines


def _check(check: Record, cast: bool) -> list[str]:
    words = verdict_text(check, _figure)
    cause = "casting the inputs and rounding" if cast else "rounding the operands"
    moved = check["rounding_error"]
    effect = f"moves the exact result by up to {_figure(moved)}, apart from the error above"
    rounding = f"{cause} for the MXU {'changes nothing' if moved == 0 else effect}"
    label = "Cast" if cast else "Rounding"
    return [*labelled("Check", words), *labelled(label, rounding), *study_lines(check)]


def _sizes(shape: Iterable[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def _figure(value: float | None) -> str:
    is_finite = value is not None and math.isfinite(value)
    return f"{float(f'{value:.3g}'):g}" if is_finite else "inf or NaN"
