"""`dot_general` in a Pallas kernel, in the forms that Mosaic takes."""

import numpy as np
import pytest

import tpusim
from tests.strategies import assert_engines_agree

jax = pytest.importorskip("jax")
pl = pytest.importorskip("jax.experimental.pallas")

PLAIN, TRANSPOSED = (((1,), (0,)), ((), ())), (((1,), (1,)), ((), ()))


def dot_kernel(numbers, result, **options):
    def dot(a, b):
        return jax.lax.dot_general(a, b, numbers, preferred_element_type=result, **options)

    def body(a_ref, b_ref, out_ref):
        out_ref[...] = dot(a_ref[...], b_ref[...])

    return tpusim.from_jax(lambda a, b: pl.pallas_call(body, jax.eval_shape(dot, a, b))(a, b))


def operands(shapes, dtypes):
    """Small integers that every format holds, so that every product is exact."""
    rng = np.random.default_rng(0)
    return [
        rng.integers(0, 5, s).astype(jax.numpy.dtype(d))
        for s, d in zip(shapes, dtypes, strict=True)
    ]


def expected(a, b, numbers):
    return np.asarray(jax.lax.dot_general(np.float32(a), np.float32(b), numbers))


@pytest.mark.filterwarnings("ignore::tpusim.errors.PortabilityWarning")
@pytest.mark.parametrize(
    ("left", "right", "numbers"),
    [
        ((16, 40), (24, 40), TRANSPOSED),
        ((40, 16), (40, 24), (((0,), (0,)), ((), ()))),
        ((40, 16), (24, 40), (((0,), (1,)), ((), ()))),
        ((2, 16, 40), (2, 24, 40), (((2,), (2,)), ((0,), (0,)))),
        ((16, 2, 40), (40, 2, 24), (((2,), (0,)), ((1,), (1,)))),
        ((2, 8, 40), (3, 8, 40), (((2,), (2,)), ((), ()))),
        ((8, 2, 40), (8, 2, 40), (((1, 2), (1, 2)), ((), ()))),
        ((16, 40), (1, 40), TRANSPOSED),
        ((16, 40), (40,), PLAIN),
        ((40,), (24, 40), (((0,), (1,)), ((), ()))),
        ((16,), (24,), (((), ()), ((), ()))),
    ],
)
def test_dimension_numbers(left, right, numbers):
    a, b = operands((left, right), ["bfloat16"] * 2)
    result = assert_engines_agree(dot_kernel(numbers, np.float32), a, b)
    np.testing.assert_array_equal(result.output, expected(a, b, numbers))


@pytest.mark.filterwarnings("ignore::tpusim.errors.PortabilityWarning")
@pytest.mark.parametrize(
    ("left", "right", "result"),
    [
        ("int4", "int4", "int32"),
        ("int8", "int4", "float32"),
        ("uint8", "int16", "int32"),
        ("uint32", "uint32", "uint32"),
        ("uint16", "uint16", "float32"),
        ("float16", "float16", "float32"),
        ("bfloat16", "int4", "bfloat16"),
        ("float8_e4m3fn", "float4_e2m1fn", "float32"),
        ("float32", "float8_e4m3b11fnuz", "float32"),
    ],
)
def test_operand_and_result_types(left, right, result):
    a, b = operands([(8, 16), (24, 16)], (left, right))
    found = tpusim.run(dot_kernel(TRANSPOSED, jax.numpy.dtype(result)), a, b).output
    assert found.dtype.name == result
    np.testing.assert_array_equal(np.float32(found), expected(a, b, TRANSPOSED))


def test_int8_runs_on_v7_as_mosaic_casts_it_and_stays_exact():
    a = np.full((32, 2049), 127, np.int8)  # an odd sum above 2**24, which no f32 holds
    result = tpusim.run(dot_kernel(TRANSPOSED, np.int32), a, a, chip="v7", strict=True)
    assert (result.output == 2049 * 127**2).all()


@pytest.mark.filterwarnings("ignore::tpusim.errors.PortabilityWarning")
@pytest.mark.parametrize(
    ("left", "right", "numbers"),
    [
        ((8, 4), (4,), PLAIN),
        ((8, 4), (1, 4), TRANSPOSED),
        ((2, 8, 4), (2, 4), (((2,), (1,)), ((0,), (0,)))),
    ],
)
def test_a_matrix_times_a_row_is_not_rounded_to_bf16(left, right, numbers):
    a, b = operands((left, right), ["float32"] * 2)
    a += 1001  # which bf16 does not hold
    found = tpusim.run(dot_kernel(numbers, np.float32), a, b).output
    np.testing.assert_array_equal(found, expected(a, b, numbers))
