"""A dot in FP8, with a scale for each tensor: e4m3 operands, and an e5m2 cotangent."""

from collections.abc import Iterator

import numpy as np

from tpusim.autodiff.markers import checkpoint, with_gradient
from tpusim.autodiff.vjp_rules import transposed_dot
from tpusim.ir import ops
from tpusim.ir.builder import emit
from tpusim.numerics.casts import SMALLEST_NORMAL
from tpusim.numerics.formats import BF16, E4M3, E5M2, F32, Format
from tpusim.pod.planner.remat_policies import ELEMENTWISE, GATHERED, STATISTICS
from tpusim.quantizer.operands import largest
from tpusim.trace.promotion import as_array
from tpusim.trace.tracer import Array


def fp8_dot(op: ops.DotGeneral) -> Array:
    """`op` is `x @ w`, for an activation and a weight. Its gradients use the same operands."""

    def gradients(g: Array, x: Array, w: Array, x_scale: Array, w_scale: Array) -> Iterator[Array]:
        g, g_scale = _scaled(g, E5M2)
        both = g_scale * w_scale
        yield as_array(transposed_dot(op, 0, g, w) * both, BF16.dtype)
        # At this rate the XLUs could not turn each tile as it is used, so `x` is turned once.
        both, turned = g_scale * x_scale, x.swapaxes(-1, -2)
        yield as_array((turned @ g) * both, BF16.dtype)

    inputs = list(map(Array, op.operands))
    (x, x_scale), (w, w_scale) = (_scaled(each, E4M3) for each in inputs)
    narrow = checkpoint(x, ELEMENTWISE), checkpoint(w, GATHERED)
    scales = [checkpoint(scale, STATISTICS) for scale in (x_scale, w_scale)]
    both = x_scale * w_scale
    product = Array(emit(op.on(x.value, w.value))) * both
    return with_gradient(product, gradients, inputs, (*narrow, *scales))


def _scaled(x: Array, fmt: Format) -> tuple[Array, Array]:
    """In a narrow format whose range it fills, and the scale that restores it."""
    wide = x.astype(F32)
    scale = as_array(np.maximum(abs(wide).max(keepdims=True) / largest(fmt), SMALLEST_NORMAL))
    return as_array(wide * (1 / scale), fmt.dtype), scale
