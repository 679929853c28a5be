"""An all-gather and a matmul in one kernel, so that the links work while the MXUs do.

Each chip has some rows of `x` and some columns of `w`. Tiles of `x` go round the ring from VMEM to
VMEM, one in each direction, and a chip multiplies each while it passes it on. The grid is
(i, hop, j, side): a *turn* is an (i, hop), and each side has a few slots that its turns rotate in.
"""

import numpy as np
from numpy.typing import DTypeLike

from tpusim import Shape, pod
from tpusim import lang as tl

from . import _arguments
from ._blocks import Array, Ref, accumulator_dtype
from ._ring import RING, neighbour, on_ring
from .matmul import matmul

SLOTS = 3  # one in use, one arriving, and one that lets a chip run a turn ahead of its neighbour


def collective_matmul_kernel(
    x_hbm: Ref, w_ref: Ref, out_ref: Ref, tiles: Ref, sent: Ref, arrived: Ref, freed: Ref
) -> None:
    i, hop, j, side = (tl.program_id(axis) for axis in range(4))
    (sides, _, bm, _), chips = tiles.shape, tl.axis_size(RING)
    turn, turns, way = i * chips + hop, tl.num_programs(0) * chips, 1 - 2 * side
    before, now, after = ((turn + step) % SLOTS for step in (-1, 0, 1))

    def fetch(i: Array, slot: Array) -> None:
        rows = x_hbm.at[tl.ds((i * sides + side) * bm, bm)]
        tl.make_async_copy(rows, tiles.at[side, slot], arrived.at[side, slot]).start()

    def pass_on(slot: Array, into: Array) -> tl.RemoteCopy:
        ends = tiles.at[side, slot], tiles.at[side, into]
        return tl.make_async_remote_copy(
            *ends, sent.at[side], arrived.at[side, into], neighbour(way)
        )

    @tl.when(j == 0)
    def begin_turn() -> None:
        tl.when(turn == 0)(lambda: fetch(i, now))
        tl.when(hop > 0)(pass_on(before, now).wait_send)

        # The last turn's slot is free, and the chip behind may want it in its next turn.
        @tl.when((turn > 0) & (turn + 1 < turns) & ((hop + 2) % chips != 0))
        def _() -> None:
            tl.semaphore_signal(freed.at[side], device_id=neighbour(-way))

        pass_on(before, now).wait_recv()  # or for the fetch, which is as large

        @tl.when(hop < chips - 1)
        def _() -> None:
            tl.semaphore_wait(freed.at[side], turn + 1 >= SLOTS)
            pass_on(now, after).start()

        tl.when((hop == chips - 1) & (turn + 1 < turns))(lambda: fetch(i + 1, after))

    out_ref[...] = (tiles[side, now] @ w_ref[...]).astype(out_ref.dtype)


def reference(x: Array, w: Array, *, out_dtype: DTypeLike | None = None) -> Array:
    product: Array = matmul.reference(x, w, out_dtype=out_dtype)  # type: ignore[attr-defined]
    return product


@tl.with_reference(reference)
def collective_matmul(
    x: Array,
    w: Array,
    *,
    bm: int | None = None,
    bn: int | None = None,
    out_dtype: DTypeLike | None = None,
    overlap: bool = True,
) -> Array:
    """`x @ w`, with the rows of `x`, and the columns of `w` and of the result, shared out among
    the slice's chips. Without `overlap`, `x` is gathered first and then multiplied."""
    sides, bm, bn = _arguments.collective_matmul(x, w, SLOTS, overlap, bm, bn)
    chips, dtype = tl.axis_size(), accumulator_dtype(x, w) if out_dtype is None else out_dtype
    by_rows, by_columns = (RING, None), (None, RING)
    if chips == 1:
        return matmul(x, w, out_dtype=dtype)
    if not overlap:
        x = pod.constrain(x, by_rows, mesh={RING: chips})
        return on_ring(
            lambda *xs: matmul(*xs, out_dtype=dtype), [None, by_columns], by_columns, x, w
        )

    def owner_and_tile(i: Array, hop: Array, j: Array, side: Array) -> tuple[Array, ...]:
        return neighbour((2 * side - 1) * hop), i * sides + side, j

    def on_shards(x: Array, w: Array) -> Array:
        (m, k), n, semaphore = x.shape, w.shape[1], tl.SemaphoreType
        multiply = tl.kernel(
            collective_matmul_kernel,
            Shape((chips, m, n), dtype),
            grid=(m // (sides * bm), chips, tl.cdiv(n, bn), sides),
            in_specs=[
                tl.BlockSpec(memory_space=tl.HBM),
                tl.BlockSpec((k, bn), lambda i, hop, j, side: (0, j)),
            ],
            out_specs=tl.BlockSpec((None, bm, bn), owner_and_tile),
            scratch_shapes=[
                tl.VMEM((sides, SLOTS, bm, k), x.dtype),
                semaphore.DMA((sides,)),
                semaphore.DMA((sides, SLOTS)),
                semaphore.REGULAR((sides,)),
            ],
            dimension_semantics=("arbitrary", "arbitrary", "arbitrary", "parallel"),
            vmem_limit_bytes=tl.target().chip.vmem_bytes,
            cost_estimate=tl.CostEstimate(flops=2 * chips * m * k * n),
            name="collective_matmul",
        )
        return np.reshape(multiply(x, w), (chips * m, n))

    return on_ring(on_shards, [by_rows, by_columns], by_columns, x, w)
