"""The rules of ATen's matrix products, attention among them."""

import math

import numpy as np
from torch import fx

from tpusim.errors import Error
from tpusim.importers.pytorch.creation_rules import native_dropout
from tpusim.importers.pytorch.rules import rules, wide
from tpusim.importers.xla.dot_precision import general_dot
from tpusim.importers.xla.linear_algebra import triangular_solve
from tpusim.importers.xla.ragged_dot import ragged_dot
from tpusim.ir.types import Axes, Shape
from tpusim.kernels import flash_attention
from tpusim.numerics.formats import BOOL, F32, INT32
from tpusim.trace import hlo
from tpusim.trace.data_movement import broadcast_to, reshape
from tpusim.trace.numpy.arithmetic import where
from tpusim.trace.numpy.scans import diff
from tpusim.trace.promotion import as_array
from tpusim.trace.tracer import Array, ArrayLike


def _dot(a: Array, b: Array, b_axis: int, batch: Axes = ()) -> Array:
    """Of the last axis of `a`. The result stays in 32 bits, so that a bias is added before it is
    rounded."""
    sums = F32 if a.type.format.is_float else INT32
    return general_dot(a, b, ([a.ndim - 1], [b_axis % b.ndim]), (batch, batch), sums, None)


def linear(x: Array, weight: Array, bias: Array | None) -> ArrayLike:
    y = _dot(x, weight, -1) if x.size else 0
    return y if bias is None else y + bias


def matmul(a: Array, b: Array) -> Array | int:
    if not a.size:
        return 0
    if b.ndim <= 2:
        return _dot(a, b, 0)
    if a.ndim == 1:
        return _dot(b.mT, a, 0)
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (broadcast_to(x, (*batch, *x.shape[-2:])) for x in (a, b))
    return _dot(a, b, -2, range(len(batch)))


def addmm(bias: Array, a: Array, b: Array, beta: float, alpha: float) -> ArrayLike:
    product = matmul(a, b) if alpha == 1 else matmul(a, b) * alpha
    if beta == 0:  # which ignores a NaN in the bias
        return product
    return product + (bias if beta == 1 else bias.astype(bias.type.format.wide) * beta)


def _grouped_mm(
    x: Array, experts: Array, ends: Array | None, *, out: Shape, node: fx.Node
) -> object:
    """A mixture of experts: the rows of `x` up to each of `ends` meet that expert's matrix."""
    if ends is None:
        return matmul(x, experts)
    if (x.ndim, experts.ndim) != (2, 3):
        raise Error("grouped_mm with offsets is supported only for rows times a stack of matrices")
    is_turned = node.args[1].meta["val"].stride(1) == 1  # as a linear layer stores its weights
    stored, sizes = experts.mT if is_turned else experts, diff(ends, prepend=0)
    return ragged_dot(x, stored, sizes, out.format, transposed=is_turned)


def bilinear(a: Array, b: Array, weight: Array, bias: Array | None) -> Array:
    y = (_dot(a, weight, 1) * b[..., None, :]).sum(axis=-1)
    return y if bias is None else y + bias


def linalg_solve_triangular(
    a: Array, b: Array, upper: bool, left: bool, unit: bool, *, out: Shape
) -> Array:
    a, b = broadcast_to(a, (*out.shape[:-2], *a.shape[-2:])), broadcast_to(b, out.shape)
    return triangular_solve(
        a, b, left_side=left, lower=not upper, transposed=False, unit_diagonal=unit
    )


def scaled_dot_product_attention(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None,
    dropout: float,
    is_causal: bool,
    scale: float | None,
    has_groups: bool,
    *,
    out: Shape,
    node: fx.Node,
) -> Array:
    """Plain attention, as PyTorch/XLA lowers it. A query that may see no key gives zeros."""
    if has_groups:
        k, v = (as_array(np.repeat(x, q.shape[-3] // x.shape[-3], axis=-3)) for x in (k, v))
    scores = wide(matmul(q, k.mT)) * (1 / math.sqrt(q.shape[-1]) if scale is None else scale)
    if is_causal:
        shape = scores.shape[-2:]
        scores = where(hlo.iota(shape, 1) <= hlo.iota(shape, 0), scores, -np.inf)
    if mask is not None:
        scores = where(mask, scores, -np.inf) if mask.type.format is BOOL else scores + mask
    weights = _softmax(scores, may_be_empty=mask is not None)
    if dropout:
        weights, _ = native_dropout(weights, dropout, True, out=weights.type, node=node)
    return reshape(matmul(weights.astype(v.dtype), v), out.shape)


def _flash_attention(
    q: Array,
    k: Array,
    v: Array,
    dropout: float,
    is_causal: bool,
    mask: Array | None,
    scale: float | None,
) -> list[Array]:
    """PyTorch's own flash attention, where a model asks for it by name, is ours."""
    if dropout or mask is not None:
        raise Error(
            "flash attention takes no mask or dropout here; use scaled_dot_product_attention"
        )
    if scale is not None and not math.isclose(factor := scale * math.sqrt(q.shape[-1]), 1):
        q = (wide(q) * factor).astype(q.dtype)
    return [as_array(flash_attention(q, k, v, causal=is_causal))]


def _softmax(scores: Array, may_be_empty: bool) -> Array:
    peak = scores.max(axis=-1, keepdims=True)
    if may_be_empty:
        peak = as_array(np.maximum(peak, np.finfo(np.float32).min))
    powers = np.exp(scores - peak)
    total = powers.sum(axis=-1, keepdims=True)  # at least 1, unless the row is empty
    return as_array(powers * (1 / (np.maximum(total, 1) if may_be_empty else total)))


RULES = rules(
    linear,
    bilinear,
    _grouped_mm,
    linalg_solve_triangular,
    scaled_dot_product_attention,
    _scaled_dot_product_flash_attention_for_cpu=_flash_attention,
    addmm__default=addmm,
    matmul=matmul,
    mm__default=matmul,
    bmm__default=matmul,
    _int_mm=matmul,
    transformers__grouped_mm_fallback=_grouped_mm,
)
