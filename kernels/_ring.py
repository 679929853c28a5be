"""What the kernels that span chips share: all of a slice's chips, as one ring."""

from collections.abc import Callable, Sequence

from tpusim import lang as tl
from tpusim import pod

from ._blocks import Array

RING = "ring"  # the mesh's only axis
WAYS = (1, -1)  # round it


def neighbour(way: int | Array) -> Array:
    index: Array = (tl.axis_index(RING) + way) % tl.axis_size(RING)
    return index


def on_ring(
    fn: Callable[..., Array], specs: Sequence[object], out_spec: object, *arrays: Array
) -> Array:
    """`fn` of each chip's shards."""
    result: Array = pod.per_chip(fn, specs, [out_spec], mesh={RING: tl.axis_size()})(*arrays)
    return result
