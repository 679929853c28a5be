"""The useful FLOPs of a graph's ops: those that the MXUs do for the program, not for its zeros."""

import math
from itertools import starmap

from tpusim.ir.graph import Op
from tpusim.ir.graph_ops import is_low_pass


def useful_flops(op: Op) -> int:
    if is_low_pass(op.source):
        return 0
    if op.name == "dot_general":
        depths = (op.operands[0].type.shape[axis] for axis in op.attributes["contracting"][0])
        return 2 * op.result.type.size * math.prod(depths)
    if op.name == "convolution":
        (batch, *_, filters), channels = op.result.type.shape, op.operands[1].type.shape[-2]
        return 2 * batch * channels * filters * _useful_taps(op)
    return 0


def _useful_taps(op: Op) -> int:
    """Over all the places of the window. Padding that keeps an image's size counts, as is usual.

    Padding that enlarges the image does not, so a gradient counts what its forward pass does.
    """
    images, filters, result = (x.type.shape for x in (*op.operands, op.result))
    axes = zip(images[1:-1], filters[:-2], result[1:-1], op.attributes["strides"], strict=True)
    taps = math.prod(starmap(_taps_along, axes))
    return min(taps, int(op.attributes.get("useful_taps", taps)))


def _taps_along(size: int, window: int, outputs: int, stride: int) -> int:
    """A gradient swaps the roles of the three sizes, so any of them may be the enlarged one."""
    if stride == 1 and outputs != size:
        return math.prod(sorted((size, window, outputs))[:2])
    return min(size, outputs) * window
