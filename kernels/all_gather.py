"""Every chip gets the whole of an array, by passing shards both ways round a ring.

The kernel has no grid and computes nothing: it only starts copies from HBM to a neighbour's HBM.
"""

import numpy as np

from tpusim import Shape
from tpusim import lang as tl

from . import _arguments
from ._blocks import Array, Ref
from ._ring import RING, WAYS, neighbour, on_ring
from ._tiles import SUBLANES


def all_gather_kernel(x_ref: Ref, out_ref: Ref, kept: Ref, sent: Ref, received: Ref) -> None:
    chips, me, rows = tl.axis_size(RING), tl.axis_index(RING), x_ref.shape[0]
    half = rows // 2 // SUBLANES * SUBLANES
    own = tl.async_copy(x_ref, out_ref.at[me], kept)

    copies: list[tl.RemoteCopy] = []
    last: dict[int, tl.RemoteCopy] = {}  # on each side
    for hop in range(chips // 2):
        # The shard from the far side of an even ring comes half from each direction.
        is_far = 2 * (hop + 1) == chips
        parts = (slice(half, rows), slice(0, half)) if is_far else (slice(0, rows),) * 2
        for side, (way, part) in enumerate(zip(WAYS, parts, strict=True)):
            if part.stop:
                target = out_ref.at[(me - way * hop) % chips, part]
                source = target if hop else x_ref.at[part]
                semaphores = sent.at[side], received.at[side, hop]
                copy = tl.make_async_remote_copy(source, target, *semaphores, neighbour(way))
                if hop:
                    last[side].wait_recv()
                copy.start()
                last[side] = copy
                copies.append(copy)

    own.wait()
    for copy in last.values():
        copy.wait_recv()
    for copy in copies:
        copy.wait_send()


def reference(x: Array) -> Array:
    return x


@tl.with_reference(reference)
def all_gather(x: Array) -> Array:
    """`x`, which starts with its rows shared out among the slice's chips, whole on each of them."""
    _arguments.all_gather(x)
    chips, in_hbm, dma = tl.axis_size(), tl.BlockSpec(memory_space=tl.HBM), tl.SemaphoreType.DMA

    def on_shard(shard: Array) -> Array:
        gather = tl.kernel(
            all_gather_kernel,
            Shape((chips, *shard.shape), x.dtype),
            in_specs=[in_hbm],
            out_specs=in_hbm,
            scratch_shapes=[dma, dma((2,)), dma((2, chips // 2))],
            name="all_gather",
        )
        return np.reshape(gather(shard), x.shape)

    return on_ring(on_shard, [(RING,)], None, x) if chips > 1 else x
