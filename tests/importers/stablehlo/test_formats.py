"""The narrow and unsigned element types, and linear algebra."""

import jax
import ml_dtypes
import numpy as np
import pytest
from jax import lax

import tpusim

TYPES = {
    "ui8": np.uint8,
    "i16": np.int16,
    "ui16": np.uint16,
    "ui32": np.uint32,
    "i4": ml_dtypes.int4,
    "ui4": ml_dtypes.uint4,
    "f16": np.float16,
    "f4E2M1FN": ml_dtypes.float4_e2m1fn,
    "f8E4M3B11FNUZ": ml_dtypes.float8_e4m3b11fnuz,
}


@pytest.mark.parametrize("size", [1, 5, 200])  # a splat, a list, and hexadecimal
@pytest.mark.parametrize("name", TYPES)
def test_a_constant_keeps_its_values(loaded, evaluator, name, size):
    array = (np.arange(size) % 7 - 3).astype(TYPES[name])
    text = jax.jit(lambda: jax.numpy.asarray(array)).lower().as_text()
    assert f"x{name}>" in text
    (found,) = evaluator(loaded(text))
    np.testing.assert_array_equal(found, array, strict=True)


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.uint32])
def test_reductions_and_sorts_of_integers(matches_jax, dtype):
    def function(x):
        least = dtype(np.iinfo(dtype).min)
        pooled = lax.reduce_window(x, least, lax.max, (2, 2), (1, 1), "SAME")
        return x.max(0), x.min(1), x.argmax(1), lax.cummin(x, 1), pooled, *lax.top_k(x, 2), x @ x.T

    info = np.iinfo(dtype)
    matches_jax(function, np.random.default_rng(0).integers(info.min, info.max, (4, 5), dtype))


def test_a_uint32_index_from_2_to_the_31_is_past_the_end(loaded, runner):
    def function(x, ids):
        rows = lax.GatherDimensionNumbers((), (0,), (0,))
        picked = lax.gather(x, ids[:, None], rows, (1,), mode="promise_in_bounds")
        return picked, lax.dynamic_slice(x, ids[:1], (2,))

    x, ids = np.float32([10, 11, 12, 13]), np.uint32([2**31, 1, 2**32 - 1])
    gathered, sliced = runner(loaded(jax.jit(function).lower(x, ids).as_text()), x, ids)
    assert (gathered.tolist(), sliced.tolist()) == ([13, 11, 13], [12, 13])


def test_an_export_gives_unused_arguments_their_own_types(loaded):
    arrays = [np.zeros(2, dtype) for dtype in (np.float32, *TYPES.values())]
    exported = jax.export.export(jax.jit(lambda x, *unused: -x))(*arrays)
    program = loaded(bytes(exported.serialize()))
    assert program.input_types == tuple(tpusim.Shape(2, x.dtype) for x in arrays)


A = np.random.default_rng(0).normal(size=(2, 4, 4)).astype(np.float32) + 4 * np.eye(4, dtype="f4")
KIND = "tensor<2x4x4xf32>"


def applying(operation, operands, attributes):
    kinds = ", ".join([KIND] * len(operands))
    return f"""func.func @main({", ".join(f"{x}: {KIND}" for x in operands)}) -> {KIND} {{
      %x = "stablehlo.{operation}"({", ".join(operands)}) {{{attributes}}} : ({kinds}) -> {KIND}
      return %x : {KIND}
    }}"""


@pytest.mark.parametrize(("left", "lower", "transposed"), list(np.ndindex(2, 2, 2)))
def test_triangular_solve(loaded, runner, left, lower, transposed):
    unit = left == lower
    flags = {"left_side": left, "lower": lower, "unit_diagonal": unit}
    attributes = "".join(f"{key} = {str(bool(x)).lower()}, " for key, x in flags.items())
    attributes += f"transpose_a = #stablehlo<transpose {'NO_' * (not transposed)}TRANSPOSE>"
    (x,) = runner(loaded(applying("triangular_solve", ["%a", "%b"], attributes)), A, A[::-1].copy())
    a = np.where(np.eye(4) * unit, 1, np.tril(A) if lower else np.triu(A))
    a = a.mT if transposed else a
    np.testing.assert_allclose(a @ x if left else x @ a, A[::-1], atol=1e-5)


@pytest.mark.parametrize("lower", [False, True])
def test_cholesky(loaded, runner, lower):
    a, text = A @ A.mT, applying("cholesky", ["%a"], f"lower = {str(lower).lower()}")
    (factor,) = runner(loaded(text), np.tril(a) if lower else np.triu(a))
    np.testing.assert_allclose(factor, np.linalg.cholesky(a, upper=not lower), atol=1e-5)


def test_a_program_whose_results_are_all_empty_runs(loaded):
    x = np.ones(3, np.float32)
    assert tpusim.run(loaded(jax.jit(lambda x: x[:0] + x[0]).lower(x).as_text()), x).output == ()
