"""Programs for a slice, with collectives written straight into the graph."""

import numpy as np

from tpusim import pod
from tpusim.ir import ops
from tpusim.ir.builder import emit
from tpusim.trace.context import MESH_AXES
from tpusim.trace.tracer import Array

RING = {"i": 4}


def _collective(kind, x, axis, **attributes):
    members = len(attributes["groups"][0]) if "groups" in attributes else MESH_AXES.get()[axis]
    return Array(emit(kind((x.value,), axes=(axis,), members=members, **attributes)))


def psum(x, axis="i", fold="add", **attributes):
    return _collective(ops.AllReduce, x, axis, fold=fold, **attributes)


def psum_scatter(x, axis="i"):
    return _collective(ops.ReduceScatter, x, axis, fold="add", split=0)


def all_gather(x, axis="i"):
    return _collective(ops.AllGather, x, axis, join=0)


def all_to_all(x, axis="i"):
    return _collective(ops.AllToAll, x, axis, join=1, split=0)


def shift(x, axis="i"):
    size = MESH_AXES.get()[axis]
    pairs = tuple((at, (at + 1) % size) for at in range(size))
    return _collective(ops.Permute, x, axis, pairs=pairs)


def axis_index(axis="i"):
    return Array(emit(ops.AxisIndex(axes=(axis,))))


def on_ring(fn, inputs=1, outputs=1):
    """Each chip of four has a quarter of the rows of every array."""
    return pod.per_chip(fn, [("i",)] * inputs, [("i",)] * outputs, mesh=RING)


def whole_numbers(*shape, seed=0):
    """Floats whose sums and products are exact."""
    return np.random.default_rng(seed).integers(-4, 5, shape).astype(np.float32)


def mlp(x, up, down):
    """Data parallel along x, and tensor parallel along y."""
    hidden = np.maximum(pod.constrain(x, ("x", None)) @ pod.constrain(up, (None, "y")), 0)
    return pod.constrain(hidden @ pod.constrain(down, ("y", None)), ("x", None))


def mlp_inputs():
    return whole_numbers(16, 128), whole_numbers(128, 256, seed=1), whole_numbers(256, 128, seed=2)
