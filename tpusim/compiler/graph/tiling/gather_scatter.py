"""The kernels for gather and scatter, whose addresses come from an array of indices."""

import math
from collections.abc import Sequence
from functools import reduce
from itertools import product
from operator import and_

import numpy as np

from tpusim import lang as tl
from tpusim.chips import Chip
from tpusim.compiler.graph.tiling.step_plan import Sizes, units_of
from tpusim.compiler.graph.tiling.tiles import even_size, max_vregs
from tpusim.ir.types import Shape
from tpusim.lang.copies import AsyncCopy
from tpusim.memory.layout import LANES, SUBLANES, tile_grid
from tpusim.numerics.formats import F32
from tpusim.trace.tracer import Array, DuckArray

_MAX_INDICES = 256  # in a step


def gather(chip: Chip, x: Array, *indices: Array) -> object:
    """A DMA for each index, straight into the block of the result."""
    rest, count = x.shape[len(indices) :], indices[0].size
    out = Shape((count, *(rest or (1,))), x.dtype)
    most = _max_indices(chip, len(indices))
    rows, *part = sizes = _fitted(out.shape, (most, *out.shape[1:]), max_vregs(chip))
    grid = list(map(tl.cdiv, out.shape, sizes))

    def body(x_ref: tl.Ref, *refs: tl.Ref) -> None:
        *id_refs, out_ref, semaphore = refs
        here = np.minimum(count - tl.program_id(0) * rows, rows)

        def fetch(lengths: Sequence[int]) -> None:
            def copy(row: Array) -> AsyncCopy:
                pairs = zip(id_refs, x.shape, strict=False)
                at: list[DuckArray] = [np.clip(ids[row], 0, n - 1) for ids, n in pairs]
                axes = enumerate(zip(part, lengths, strict=True), 1)
                box = [tl.ds(tl.program_id(axis) * size, n) for axis, (size, n) in axes]
                source = x_ref.at[(*at, *box) if rest else (*at[:-1], tl.ds(at[-1], 1))]
                target = out_ref.at[(row, *map(slice, lengths))]
                return tl.make_async_copy(source, target, semaphore)

            tl.fori_loop(0, here, lambda row, _: copy(row).start())
            tl.fori_loop(0, here, lambda row, _: copy(row).wait())

        # A DMA of our own cannot overhang, so the ragged end of each axis has its own branch.
        choices = ({n, length % n or n} for n, length in zip(part, out.shape[1:], strict=True))
        for lengths in product(*choices):
            axes = enumerate(zip(lengths, part, out.shape[1:], strict=True), 1)
            ends = [
                (tl.program_id(axis) == grid[axis] - 1) == (n < size)
                for axis, (n, size, length) in axes
                if length % size
            ]
            tl.when(reduce(and_, ends, True))(lambda lengths=lengths: fetch(lengths))  # type: ignore[misc]

    ids_spec = tl.BlockSpec((rows,), lambda *at: at[0], memory_space=tl.SMEM)
    return tl.kernel(
        body,
        out,
        grid=grid,
        in_specs=[tl.BlockSpec(memory_space=tl.HBM), *[ids_spec] * len(indices)],
        out_specs=tl.BlockSpec(sizes, lambda *at: at),
        scratch_shapes=[tl.SemaphoreType.DMA],
        dimension_semantics=["parallel"] * len(grid),
        name="gather",
    )(x, *indices)


def scatter(chip: Chip, function: str, x: Array, updates: Array, *indices: Array) -> object:
    """Each block of the result stays in VMEM while every update goes by, in order."""
    picked, count = len(indices), indices[0].size
    is_elementwise = picked == x.ndim
    most = (_max_indices(chip, picked), *updates.shape[1:])
    rows, *part = _fitted(updates.shape, most, max_vregs(chip))
    # A single element is changed within an aligned run of lanes.
    lanes = min(x.shape[-1], LANES)
    box = (*x.shape[:-1], tl.cdiv(x.shape[-1], lanes) * lanes)
    box = box if is_elementwise else (*x.shape[:picked], *part)
    sizes = _fitted(box, box, 2 * max_vregs(chip), picked)

    def body(x_ref: tl.Ref, updates_ref: tl.Ref, *refs: tl.Ref) -> None:
        *id_refs, out_ref = refs
        chunk = tl.program_id(x.ndim)

        @tl.when(chunk == 0)
        def _() -> None:
            out_ref[...] = x_ref[...]

        def update(row: Array, carried: None) -> None:
            ids = [ref[row] for ref in id_refs]
            at = [index - tl.program_id(axis) * sizes[axis] for axis, index in enumerate(ids)]
            tests = zip(ids, at, x.shape, sizes, strict=False)

            @tl.when(reduce(and_, ((i < n) & (a >= 0) & (a < size) for i, a, n, size in tests)))
            def _() -> None:
                place = (*at[:-1], tl.ds(at[-1] // lanes * lanes, lanes)) if is_elementwise else at
                old = out_ref[tuple(place)]
                new: DuckArray = updates_ref[row]
                if function != "copy":
                    new = getattr(np, function)(old, new).astype(x.dtype)
                if is_elementwise:
                    new = np.where(tl.iota([lanes], 0) == at[-1] % lanes, new, old)
                out_ref[tuple(place)] = new

        tl.fori_loop(0, np.minimum(count - chunk * rows, rows), update)

    x_spec = tl.BlockSpec(sizes, lambda *at: at[:-1])
    return tl.kernel(
        body,
        x.type,
        grid=(*map(tl.cdiv, x.shape, sizes), tl.cdiv(count, rows)),
        in_specs=[
            x_spec,
            tl.BlockSpec((rows, *part), lambda *at: (at[-1], *(at[picked:-1] or [0]))),
            *[tl.BlockSpec((rows,), lambda *at: at[-1], memory_space=tl.SMEM)] * picked,
        ],
        out_specs=x_spec,
        dimension_semantics=["parallel"] * x.ndim + ["arbitrary"],
        name="scatter",
    )(x, updates, *indices)


def _max_indices(chip: Chip, vectors: int) -> int:
    return max(min(chip.smem_bytes // (8 * vectors), _MAX_INDICES) // SUBLANES, 1) * SUBLANES


def _fitted(shape: Sizes, most: Sizes, vregs: int, axes: int | None = None) -> list[int]:
    """A block of at most `vregs`, if cutting the first `axes` dimensions in turn can give one."""
    sizes = list(map(min, shape, most))
    for axis, unit in enumerate(units_of(shape)[:axes]):
        while math.prod(tile_grid(tuple(sizes), F32)) > vregs and sizes[axis] > unit:
            sizes[axis] = even_size(shape[axis], max(sizes[axis] // 2 // unit, 1) * unit, unit)
    return sizes
