"""Two layers on two cores. The hidden activations pass through CMEM and never reach HBM.

The grid is (core, i, step). One core puts blocks of the hidden layer into a ring of slots, and the
other takes them out. Two semaphores count the slots that have been filled and freed.
"""

from functools import partial

import numpy as np
from ml_dtypes import bfloat16
from numpy.typing import DTypeLike

from tpusim import Shape
from tpusim import lang as tl

from . import _arguments
from ._blocks import Array, Ref
from .matmul import matmul_kernel

PRODUCER, CONSUMER = 0, 1


def cmem_pipeline_kernel(
    x_ref: Ref,
    w1_ref: Ref,
    w2_ref: Ref,
    out_hbm: Ref,
    ring: Ref,
    acc_ref: Ref,
    filled: Ref,
    freed: Ref,
    hidden: int,
) -> None:
    core, i, step = (tl.program_id(axis) for axis in range(3))
    m, (slots, bm, _), steps = out_hbm.shape[0], ring.shape, tl.num_programs(2)
    count = i * steps + step  # of the blocks before this one

    @tl.when(core == PRODUCER)
    def produce() -> None:
        block = np.maximum(x_ref[...] @ w1_ref[...], 0).astype(ring.dtype)
        tl.semaphore_wait(freed, count >= slots)  # on the first lap it waits for 0, so not at all
        ring[count % slots] = block
        tl.semaphore_signal(filled, core_index=CONSUMER)

    @tl.when(core == CONSUMER)
    def consume() -> None:
        tl.semaphore_wait(filled)
        block = ring[count % slots]

        @tl.when(count + slots < tl.num_programs(1) * steps)  # if the slot will be used again
        def _() -> None:
            tl.semaphore_signal(freed, core_index=PRODUCER)

        matmul_kernel(block, w2_ref, acc_ref, step, hidden)

        def write(rows: int) -> None:
            tl.sync_copy(acc_ref.at[:rows], out_hbm.at[tl.ds(i * bm, rows)])

        @tl.when(step == steps - 1)
        def _() -> None:
            tl.cond(i < m // bm, lambda: write(bm), lambda: write(m % bm or bm))


def reference(x: Array, w1: Array, w2: Array) -> Array:
    hidden: Array = np.maximum(x @ w1, 0).astype(_hidden_dtype(x))
    return hidden @ w2


@tl.with_reference(reference)
def cmem_pipeline(
    x: Array, w1: Array, w2: Array, *, bm: int | None = None, bh: int | None = None, slots: int = 2
) -> Array:
    """`relu(x @ w1) @ w2`, in float32, through a ring of `slots` hidden blocks of [bm, bh].

    The hidden layer is bf16, unless `x` is float32 or float16.
    """
    bm, bh = _arguments.cmem_pipeline(x, w1, w2, slots, bm, bh)
    (m, k), (hidden, n) = x.shape, w2.shape

    # Both cores run one program. Each stays at the first block of what only the other needs.
    return tl.kernel(
        partial(cmem_pipeline_kernel, hidden=hidden),
        Shape((m, n), np.float32),
        grid=(2, tl.cdiv(m, bm), tl.cdiv(hidden, bh)),
        in_specs=[
            tl.BlockSpec((bm, k), lambda core, i, step: (i * (core == PRODUCER), 0)),
            tl.BlockSpec((k, bh), lambda core, i, step: (0, step * (core == PRODUCER))),
            tl.BlockSpec((bh, n), lambda core, i, step: (step * (core == CONSUMER), 0)),
        ],
        out_specs=tl.BlockSpec(memory_space=tl.HBM),
        scratch_shapes=[
            tl.CMEM((slots, bm, bh), _hidden_dtype(x)),
            tl.VMEM((bm, n), np.float32),
            tl.SemaphoreType.REGULAR,
            tl.SemaphoreType.REGULAR,
        ],
        dimension_semantics=("parallel", "arbitrary", "arbitrary"),
        cost_estimate=tl.CostEstimate(flops=2 * m * hidden * (k + n)),
        name="cmem_pipeline",
    )(x, w1, w2)


def _hidden_dtype(x: Array) -> DTypeLike:
    return x.dtype if x.dtype.itemsize >= 2 else bfloat16
