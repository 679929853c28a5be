"""The debugger's views as plain text, within 100 columns. What is large is shown by its corners."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, SupportsFloat

import numpy as np
from numpy.typing import NDArray

from tpusim.errors import format_bytes
from tpusim.mxu.probe import Registers
from tpusim.numerics.formats import HostArray, format_of

_WIDTH = 100
_MAX_SHOWN = 8  # rows or columns; of more, the first and last `_EDGE` are shown
_EDGE = 3
_POISON, _NOTHING, _GAP = "?", ".", "..."

Mask = NDArray[np.bool_]
Plane = tuple[str, HostArray, Mask | None]  # a register's name, its values, and which are valid


def position_text(
    cycle: int, core: int, kernel: int, step: tuple[int, ...] | None, chip: int
) -> str:
    text = f"cycle {cycle}" + f", chip {chip}" * bool(chip) + f", core {core}"
    text += f", kernel {kernel}" * bool(kernel)
    return text + f", grid step {step}" * bool(step)


def bundle_text(bundle: Sequence[Any], stall: str | None) -> str:
    rows = []
    for ins in bundle:
        scope = f" [{ins.scope}]" if ins.scope else ""
        rows.append((ins.unit, ins.text, f"{_location(ins.file, ins.line)}{scope}", ins.code))
    return (_columns(rows) or "  nothing issues") + f"\n  {stall}" * bool(stall)


def dmas_text(dmas: Sequence[Any]) -> str:
    rows = []
    for dma in dmas:
        size, span = format_bytes(dma.size_bytes), f"cycles {dma.started} to {dma.done}"
        rows.append((str(dma), size, span, _location(dma.file, dma.line)))
    return _columns(rows) or "  no DMA is in flight"


def mxus_text(mxus: Sequence[Registers]) -> str:
    rows = []
    for number, mxu in enumerate(mxus):
        working = f"{mxu.valid.any(axis=0).sum():,} PEs at work"
        weights, shadow = np.count_nonzero(mxu.weights), np.count_nonzero(mxu.shadow)
        loaded = f"{weights:,} weights and {shadow:,} next weights are not zero"
        rows.append((f"mxu {number}", _sizes(mxu.weights), working, loaded))
    return _columns(rows) or "  this core has no work"


def pes_text(mxu: Registers) -> str:
    """A cell for each PE, with a line for each of its registers."""
    planes: list[Plane] = [("weight", mxu.weights, None), ("next", mxu.shadow, None)]
    for lane, valid in enumerate(mxu.valid):
        suffix = str(lane) if len(mxu.valid) > 1 else ""
        planes += [(f"act{suffix}", mxu.activations[lane], valid)]
        planes += [(f"sum{suffix}", mxu.partial_sums[lane], valid)]

    rows, columns = map(_shown, mxu.weights.shape)
    rule = " " * 12 + "+---------" * len(columns) + "+"
    heading = "".join(f"{_GAP if c is None else c:>10}" for c in columns)
    lines = [" " * 12 + heading, rule]
    for k in rows:
        if k is None:
            lines += [f"{_GAP:>4}", rule]
            continue
        for number, (name, values, valid) in enumerate(planes):
            cells = (_GAP if c is None else _register(values, valid, k, c) for c in columns)
            label = f"{'' if number else k:>4} {name:<7}"
            lines.append(label + "".join(f"|{cell:>9}" for cell in cells) + "|")
        lines.append(rule)
    return "\n".join(lines)


def _register(values: HostArray, valid: Mask | None, row: int, column: int) -> str:
    return _number(values[row, column], 3) if valid is None or valid[row, column] else _NOTHING


def vregs_text(vregs: Mapping[int, Any], cycle: int) -> str:
    rows = []
    for number, vreg in vregs.items():
        landing = f"lands at {vreg.ready}" if vreg.ready > cycle else ""
        writer = vreg.writer.text.partition(" = ")[2]
        rows.append((f"v{number}", *_overview(vreg.values, vreg.poison), landing, writer))
    return _columns(rows) or "  no vreg is live"


def memory_text(memory: Mapping[str, HostArray], poison: Callable[[str], Mask]) -> str:
    rows = [(name, *_overview(values, poison(name))) for name, values in memory.items()]
    return _columns(rows) or "  no buffers"


def array_text(values: HostArray, poison: Mask) -> str:
    if not values.ndim:
        return f"  {_POISON if poison else values.astype(format_of(values.dtype).wide.dtype)}"
    lines = [_columns([_overview(values, poison)])]
    if not values.size:
        return lines[0]
    *outer, width = values.shape
    flat, hidden, columns = values.reshape(-1, width), poison.reshape(-1, width), _shown(width)
    table = [["", *(_GAP if c is None else f"[{c}]" for c in columns)]]
    for row in _shown(len(flat)):
        if row is None:
            table.append([_GAP])
            continue
        index = ",".join(map(str, np.unravel_index(row, outer))) if outer else ""
        cells = (
            _GAP if c is None else _POISON if hidden[row, c] else _number(flat[row, c], 4)
            for c in columns
        )
        table.append([f"[{index}]" if index else "", *cells])
    margin = max(len(row[0]) for row in table) + 2
    lines += [row[0].rjust(margin) + "".join(f" {cell:>10}" for cell in row[1:]) for row in table]
    return "\n".join(lines)


def _overview(values: HostArray, poison: Mask) -> tuple[str, str, str]:
    """The type, the range of the clean values, and the amount of poison."""
    fmt = format_of(values.dtype)
    clean, count = values[~poison].astype(fmt.wide.dtype), int(poison.sum())
    return (
        f"{fmt.name} {_sizes(values)}",
        f"{_number(clean.min(), 4)} to {_number(clean.max(), 4)}" if clean.size else "",
        "" if not count else f"{count:,} poison" if clean.size else "all poison",
    )


def _shown(count: int) -> list[int | None]:
    if count <= _MAX_SHOWN:
        return [*range(count)]
    return [*range(_EDGE), None, *range(count - _EDGE, count)]


def _number(value: SupportsFloat, digits: int) -> str:
    number = float(value)
    whole = number.is_integer() and (abs(number) < 1e8 or isinstance(value, np.integer))
    return str(int(number)) if whole else f"{number:.{digits}g}"


def _sizes(array: HostArray) -> str:
    return "x".join(map(str, array.shape))


def _location(file: str, line: int) -> str:
    return f"{Path(file).name}:{line}"


def _columns(rows: Iterable[Sequence[str]]) -> str:
    columns = [column for column in zip(*rows, strict=True) if any(column)]
    padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
    lines = ("  ".join(("", *row)).rstrip() for row in zip(*padded, strict=True))
    return "\n".join(x if len(x) <= _WIDTH else x[: _WIDTH - len(_GAP)] + _GAP for x in lines)
