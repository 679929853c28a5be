"""A tiled matrix multiplication, with an optional bias and activation fused in."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tpusim import Error, Shape
from tpusim import lang as tl

from ._activations import activation_named
from ._checks import as_row, is_float, require_flags
from ._masks import keep_first
from ._refs import with_refs
from ._tiles import LANES, block_bytes, choose, matmul_axes, matmul_bytes


def reference(
    a: Any,
    b: Any,
    bias: Any = None,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    activation: str | None = None,
    out_dtype: Any = None,
) -> Any:
    product = (a.mT if transpose_a else a) @ (b.mT if transpose_b else b)
    if not is_float(product) and not _keeps_integers(bias, activation):
        product = product.astype(np.float32)
    result = activation_named(activation)(product if bias is None else product + bias)
    out = Shape((), np.float32 if out_dtype is None else out_dtype)
    return result if is_float(out) else result.astype(out.dtype)


@tl.with_reference(reference)
def matmul(
    a: Any,
    b: Any,
    bias: Any = None,
    *,
    bm: int | None = None,
    bk: int | None = None,
    bn: int | None = None,
    out_dtype: Any = None,
    transpose_a: bool = False,
    transpose_b: bool = False,
    activation: str | None = None,
) -> Any:
    """`activation(a @ b + bias)`, a [bm, bk] block times a [bk, bn] block at each step.

    Leading dimensions are a batch, and broadcast. A tile size that is left out is chosen to fit the
    chip, and one past the matrix is cut down to it. Unless `out_dtype` says otherwise, the result
    is float32, or int32 where int8 operands keep it whole.
    """
    require_flags(transpose_a=transpose_a, transpose_b=transpose_b)
    batch, (m, k, n) = _sizes(a, b, transpose_a, transpose_b)
    activate, acc_dtype = activation_named(activation), accumulator_dtype(a, b)
    biases = [] if bias is None else [as_row("bias", bias, n)]
    result_dtype = acc_dtype if _keeps_integers(bias, activation) else np.float32
    out = Shape((*batch, m, n), result_dtype if out_dtype is None else out_dtype)
    has_scratch = out.dtype != acc_dtype

    def vmem_bytes(bm: int, bk: int, bn: int) -> int:
        transposes = transpose_a * block_bytes(bk, bm, 6) + transpose_b * block_bytes(bn, bk, 6)
        epilogue = len(biases) * 3 * block_bytes(1, bn, 4)
        return matmul_bytes(a, b, out, bm, bk, bn) + transposes + epilogue

    axes, tuned = matmul_axes(a, b, (m, k, n), (bm, bk, bn)), (bm, bk, bn) != (None,) * 3
    if transpose_a:
        axes["bm"] = axes["bm"]._replace(unit=LANES)
    bm, bk, bn = choose(vmem_bytes, math.prod(batch), **axes)
    grid = (*batch, tl.cdiv(m, bm), tl.cdiv(n, bn), tl.cdiv(k, bk))

    # A third buffer for each input keeps the MXUs fed while a block of the output leaves.
    third = block_bytes(bm, bk, a.dtype.itemsize) + block_bytes(bk, bn, b.dtype.itemsize)
    needed = vmem_bytes(bm, bk, bn) + third - (0 if has_scratch else 4 * bm * bn)
    deep = not tuned and math.prod(grid) > 2 and needed <= tl.target().chip.vmem_limit_bytes

    def body(a_ref: tl.Ref, b_ref: tl.Ref, bias_ref: Any, out_ref: tl.Ref, acc_ref: Any) -> None:
        acc_ref = acc_ref if has_scratch else out_ref
        step = tl.program_id(len(grid) - 1)
        if out_dtype is not None:
            step.astype(out_dtype)  # refuses a dtype that the machine does not have

        def blocks() -> tuple[Any, Any]:
            return (
                a_ref[...].T if transpose_a else a_ref[...],
                b_ref[...].T if transpose_b else b_ref[...],
            )

        accumulate(acc_ref, blocks, step, k, bk)

        @tl.when(step == grid[-1] - 1 if has_scratch or biases or activation else False)
        def _() -> None:
            result = acc_ref[...].astype(result_dtype)
            if biases:
                result = result + bias_ref[...]
            out_ref[...] = activate(result).astype(out.dtype)

    def spec(x: Any, sizes: tuple[int, int], at: tuple[int, int], flip: bool) -> tl.BlockSpec:
        """Blocks of `sizes`, which follow the grid axes `at`, from each matrix of `x`."""
        leading, order = x.shape[:-2], -1 if flip else 1

        def index_map(*index: Any) -> list[Any]:
            own = zip(leading, index[len(batch) - len(leading) :], strict=False)
            return [i if size > 1 else 0 for size, i in own] + [index[axis] for axis in at[::order]]

        buffers = tl.Buffered(3 if deep and x is not out else 2)
        return tl.BlockSpec(
            [None for _ in leading] + [*sizes[::order]], index_map, pipeline_mode=buffers
        )

    rows, columns, depth = -3, -2, -1
    return tl.kernel(
        with_refs(body, bias_ref=bool(biases), acc_ref=has_scratch),
        out,
        grid=grid,
        in_specs=[
            spec(a, (bm, bk), (rows, depth), transpose_a),
            spec(b, (bk, bn), (depth, columns), transpose_b),
            *[tl.BlockSpec((1, bn), lambda *index: (0, index[columns]))] * len(biases),
        ],
        out_specs=spec(out, (bm, bn), (rows, columns), False),
        scratch_shapes=[tl.VMEM((bm, bn), acc_dtype)] * has_scratch,
        dimension_semantics=["parallel"] * (len(grid) - 1) + ["arbitrary"],
        cost_estimate=tl.CostEstimate(flops=2 * out.size * k),
        name="matmul",
    )(a, b, *biases)


def accumulate(
    acc_ref: tl.Ref, blocks: Callable[[], tuple[Any, Any]], step: Any, k: int, bk: int
) -> None:
    """Add the product of two `blocks()` to `acc_ref`, as step number `step` along `k`."""
    last, ragged = tl.cdiv(k, bk) - 1, k % bk

    @tl.when(step == 0)
    def _() -> None:
        acc_ref[...] = np.zeros_like(acc_ref)

    @tl.when(step < last if ragged else True)
    def _() -> None:
        a_block, b_block = blocks()
        acc_ref[...] += a_block @ b_block

    # Past the edge of K both blocks hold garbage, and 0 × NaN is NaN: mask both.
    @tl.when(step == last if ragged else False)
    def _() -> None:
        a_block, b_block = blocks()
        acc_ref[...] += keep_first(ragged, a_block, 1) @ keep_first(ragged, b_block, 0)


def accumulator_dtype(a: Any, b: Any) -> Any:
    return np.int32 if a.dtype == b.dtype == np.int8 else np.float32


def _keeps_integers(bias: Any, activation: str | None) -> bool:
    return activation in (None, "relu") and (bias is None or not is_float(bias))


def _sizes(a: Any, b: Any, transpose_a: bool, transpose_b: bool) -> tuple[tuple[int, ...], ...]:
    """The batch, and (m, k, n)."""
    if min(a.ndim, b.ndim) >= 2:
        m, k = a.shape[-2:][:: -1 if transpose_a else 1]
        rows, n = b.shape[-2:][:: -1 if transpose_b else 1]
        pairs = zip(a.shape[-3::-1], b.shape[-3::-1], strict=False)
        if k == rows and all(x == y or 1 in (x, y) for x, y in pairs):
            return np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), (m, k, n)
    first, second = "k, m" if transpose_a else "m, k", "n, k" if transpose_b else "k, n"
    raise Error(
        f"matmul takes shapes (..., {first}) and (..., {second}), not {a.shape} and {b.shape}"
    )
