"""Gives the dots outside kernels a TPU's default precision, which a test's reference expects."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray


def uses_the_mxu(avals: Sequence[ShapedArray], params: dict[str, Any]) -> bool:
    """Whether a dot is of floats, at the default precision, and neither side is a single row."""
    sides = zip(avals, *params["dimension_numbers"], strict=True)
    rows = [
        math.prod(n for axis, n in enumerate(aval.shape) if axis not in (*contracting, *batch))
        for aval, contracting, batch in sides
    ]
    is_default = params["precision"] in (None, (lax.Precision.DEFAULT,) * 2)
    are_floats = all(jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize <= 4 for x in avals)
    return is_default and are_floats and min(rows) > 1


def dot_in_passes(
    left: jax.Array, right: jax.Array, *, pass_rows: int, out: ShapedArray, **params: Any
) -> jax.Array:
    """Round f32 operands to bf16, sum each `pass_rows` products, and add those sums in order."""
    sides = [
        lax.reduce_precision(x, 8, 7) if x.dtype == jnp.float32 else x.astype(jnp.float32)
        for x in (left, right)
    ]
    params |= dict(precision=(lax.Precision.HIGHEST,) * 2, preferred_element_type=sides[0].dtype)
    contracting, _ = params["dimension_numbers"]
    depth = math.prod(left.shape[axis] for axis in contracting[0])
    is_sharded = params["out_sharding"] is not None and params["out_sharding"].mesh.size > 1
    if depth <= pass_rows or len(contracting[0]) > 1 or is_sharded:
        return lax.dot_general_p.bind(*sides, **params).astype(out.dtype)

    def one_pass(start: jax.Array | int, rows: int = pass_rows) -> jax.Array:
        pairs = zip(sides, contracting, strict=True)
        parts = (lax.dynamic_slice_in_dim(x, start, rows, axis) for x, (axis,) in pairs)
        return lax.dot_general_p.bind(*parts, **params)

    whole, rest = divmod(depth, pass_rows)
    total = lax.fori_loop(1, whole, lambda i, x: x + one_pass(i * pass_rows), one_pass(0))
    return (total + one_pass(depth - rest, rest) if rest else total).astype(out.dtype)
