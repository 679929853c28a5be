"""The useful FLOPs of a graph's ops: those that the MXUs do for the program, not for its zeros."""

import math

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
    sizes = (x.type.shape[1:-1] for x in (op.operands[0], op.result))
    taps = math.prod(map(min, *sizes)) * math.prod(op.operands[1].type.shape[:-2])
    return min(taps, int(op.attributes.get("useful_taps", taps)))
