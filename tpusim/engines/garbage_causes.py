"""Why an element of a kernel's output is garbage, in words, and how serious that is if it is used.

Leaving elements unwritten is legal, and so is copying them, as a masked store does. Computing
with memory that was meant to be written first is a bug, and so is a race.
"""

import math
from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tpusim.engines.diagnosis import describe_poison, describe_step, poison_site
from tpusim.engines.kernel_launch import KernelLaunch
from tpusim.engines.shadows import Write
from tpusim.engines.shared_state import Control
from tpusim.ir import Kernel, Operand, Source, Trait, Value, ops
from tpusim.ir.memory_effects import written_buffers
from tpusim.memory.layout import LANES, ceil_div
from tpusim.memory.poison import TILE_PADDING, untagged


class Kind(Enum):
    UNFILLED = auto()  # HBM that was read before it was written, and so gave zeros
    PADDING = auto()  # from the rest of an array's last tile, which gave zeros
    UNWRITTEN = auto()  # left alone, or copied from memory that was
    COMPUTED = auto()  # from uninitialised memory or from padding
    RACED = auto()  # written by several cores

    @property
    def is_bug(self) -> bool:
        return self in (Kind.COMPUTED, Kind.RACED)


class Cause(NamedTuple):
    kind: Kind
    source: Source | None
    problem: str  # and its fix
    order: tuple[int, int] = (0, 0)  # its core and step: of several bugs, the first is named
    reader: str = ""  # the first kernel of the user's that it has passed through, and the line


class Gap(NamedTuple):
    """Boxes of an output that no DMA wrote, or that the DMAs of several cores did."""

    cause: Cause
    boxes: NDArray[np.bool_]  # of a grid over the array
    sizes: tuple[int, ...]  # of each box

    def elements(self, shape: tuple[int, ...]) -> NDArray[np.bool_]:
        found = self.boxes
        for axis, (size, length) in enumerate(zip(self.sizes, shape, strict=True)):
            found = found.take(np.arange(length) // size, axis)
        return found


_DROP = "drop those elements with a slice or a select"


def of_empty(source: Source | None) -> Cause:
    problem = "this array is uninitialised memory, which reaches the program's result"
    return Cause(Kind.UNFILLED, source, f"{problem}; start from zeros, or {_DROP}")


def of_read_back(kernel: Kernel, out: Operand) -> Cause:
    """For an output in HBM that the kernel also reads."""
    name = out.array.name
    problem = f"in {kernel.name}, {name} starts as uninitialised memory, and some is never written"
    return Cause(Kind.UNFILLED, out.source, f"{problem} or is read first; write it, or {_DROP}")


def of_code(launch: KernelLaunch, out: Operand, code: int, write: Write | None) -> Cause:
    """For poison of the kernel's own that a DMA took to an output."""
    program, kernel, name = launch.program, launch.program.kernel, out.array.name
    if code == TILE_PADDING:
        problem = f"in {kernel.name}, a copy reads past an array's edge, and that padding reaches"
        problem += f" the output {name}. It is zeros here, but may be anything; mask it, or {_DROP}"
        return Cause(Kind.PADDING, out.source, problem)
    where, order, dma = f"in {kernel.name}", (len(launch.spans), 0), None
    if write:
        where = describe_step(launch, write.core, write.remaining)
        order, dma = (write.core, -write.remaining), program.symbols.ops[write.op]
    site, is_padding = poison_site(program, code), untagged(code)[1]
    if site:
        is_copy = _is_left_alone(kernel, site[0].name, site[1])
    elif out.depth and not is_padding:
        problem = f"part of the block of {name} is never written, and stays uninitialised"
        problem = f"{where}, {problem}; store all of it, or {_DROP}"
        return Cause(Kind.UNWRITTEN, out.source, problem, order)
    else:
        site, is_copy = (
            ((dma.windows[0].buffer, dma.source) if dma else (out.block, out.source)),
            True,
        )
    problem = f"{where}, {describe_poison(site[0], code, f'the output {name}')}"
    if is_copy and not is_padding:
        return Cause(Kind.UNWRITTEN, site[1], f"{problem}, or {_DROP}", order)
    return Cause(Kind.COMPUTED, site[1], problem, order)


def _is_left_alone(kernel: Kernel, name: str, source: Source | None) -> bool:
    """Whether a line reads a buffer that may be only partly filled by design: DMAs fill it, or the
    line stores what it reads with no arithmetic."""
    buffers = {*written_buffers(kernel.body), *(out.block for out in kernel.outputs)}
    if not (buffers := {buffer for buffer in buffers if buffer.name == name}):
        return False
    copies: set[Value] = set()
    for op in kernel.body.walk():
        carried = op.operands[1:] if isinstance(op, ops.Select) else op.operands
        if isinstance(op, ops.DmaStart) and op.windows[1].buffer in buffers:
            return True
        if isinstance(op, ops.Load) and op.source == source and op.windows[0].buffer in buffers:
            copies.add(op.result)
        elif not copies.isdisjoint(carried):
            if isinstance(op, ops.Store):
                return True
            if op.has(Trait.DATA_MOVEMENT) or op.has(Trait.BITWISE) or isinstance(op, ops.Cast):
                copies.update(op.results)
    return False


def gaps(launch: KernelLaunch, out: Operand, control: Control) -> Iterator[Gap]:
    """Of a kernel that has finished. What an aliased output leaves unwritten is its input."""
    symbols, kernel = launch.program.symbols, launch.program.kernel
    name, shape = out.array.name, out.array.type.shape
    if out.array in symbols.aliased.values():
        return
    is_tiled = out.array in symbols.visits
    sizes = out.block_sizes if is_tiled else (*(1,) * (len(shape) - 1), LANES)
    grid = tuple(map(ceil_div, shape, sizes))
    if is_tiled:
        visits = control.visits[:, symbols.visits[out.array] :]
        visits = visits[:, : math.prod(grid)].reshape(-1, *grid)
        writers = np.count_nonzero(visits, axis=0)
        if (shared := writers > 1).any():
            block = _first(shared)
            yield Gap(
                _of_race(launch, out, block, np.moveaxis(visits, 0, -1)[block]), shared, sizes
            )
    else:
        cells = control.history[0, symbols.cells[out.array] :][: math.prod(grid)]
        writers = cells[:, :, 1, 0].max(axis=1).reshape(grid)
    if (missed := writers == 0).any():
        *index, last = _first(missed)
        what, fix = f"element {(*index, last * LANES)}", "copy to all of it"
        if is_tiled:
            what, fix = f"block {(*index, last)}", "make the grid and the index map cover it"
        problem = f"in {kernel.name}, {what} of {name} is never written by any grid step"
        problem += f", and stays uninitialised; {fix}, or {_DROP}"
        yield Gap(Cause(Kind.UNWRITTEN, out.source, problem), missed, sizes)


def _of_race(
    launch: KernelLaunch, out: Operand, block: tuple[int, ...], visits: NDArray[np.integer]
) -> Cause:
    other, core = np.flatnonzero(visits)[:2].tolist()
    problem = (
        f"{describe_step(launch, core, int(visits[core]) - 1)}, there is a race with core {other}, "
        f"which also writes block {block} of {out.array.name}; an axis that the output's index map "
        "ignores cannot be parallel"
    )
    return Cause(Kind.RACED, out.source, problem, (-1, 0))  # it explains any other garbage there


def _first(mask: NDArray[np.bool_]) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(mask.argmax(), mask.shape)))
