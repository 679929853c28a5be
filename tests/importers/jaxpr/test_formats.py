"""Every format in every family of primitives, against JAX's own result."""

import ml_dtypes
import numpy as np
import pytest

from tests.importers.jax_reference import run_by_jax
from tests.importers.jaxpr.test_arguments import evaluated

jax = pytest.importorskip("jax")
jnp, lax = jax.numpy, jax.lax

INTEGERS = ["int4", "uint4", "int8", "uint8", "int16", "uint16", "uint32"]
FLOATS = ["float16", "float4_e2m1fn", "float8_e4m3fn", "float8_e5m2", "float8_e4m3b11fnuz"]


def quick(*names):
    return lambda name: name if name in names else pytest.param(name, marks=pytest.mark.slow)


def pairs(name):
    """Each of the format's edges, beside each other."""
    dtype = jnp.dtype(name)
    if name in INTEGERS:
        low, high = (int(getattr(ml_dtypes.iinfo(dtype), end)) for end in ("min", "max"))
        numbers = np.array([low, low + 1, -3, -1, 0, 1, 2, 3, 7, high // 2 + 1, high - 1, high])
    else:
        info = ml_dtypes.finfo(dtype)
        sizes = np.array([0, info.smallest_subnormal, info.smallest_normal, 1.5, 3, info.max], "f8")
        numbers = np.concatenate([sizes, -sizes])
    return [np.ascontiguousarray(x) for x in np.meshgrid(*[numbers.astype(dtype)] * 2)]


def check(function, *arrays):
    ours = evaluated(lambda *arrays: jax.tree.leaves(function(*arrays)), *arrays)
    for number, (x, y) in enumerate(zip(ours, run_by_jax(function, *arrays), strict=True)):
        assert (x.shape, x.dtype) == (y.shape, y.dtype), number
        np.testing.assert_array_equal(x.astype("f8"), y.astype("f8"), str(number))


@pytest.mark.parametrize("name", list(map(quick("uint8", "int4"), INTEGERS)))
def test_integers(name):
    binary = "add sub mul div rem max min lt ge eq bitwise_and bitwise_xor"
    binary += " shift_left shift_right_logical shift_right_arithmetic"
    unary = "neg sign bitwise_not clz" + " population_count" * (name != "int4")  # XLA counts 8 bits

    def function(x, y):
        return [
            *(getattr(lax, each)(x, y) for each in binary.split()),
            *(getattr(lax, each)(x) for each in unary.split()),
            *(f(x, (1,)) for f in (lax.reduce_sum, lax.reduce_max, lax.reduce_min)),
            *(lax.cumsum(x, 1), lax.cummax(x, 1), lax.argmax(x, 1, "int32"), lax.sort(x[:, ::-1])),
            *(lax.div(x, x.dtype.type(3)), x**3, jnp.pad(x, 1, constant_values=x.max())),
            *(x.astype(other) for other in ("f4", "bfloat16", "bool", "int32", *INTEGERS)),
        ]

    check(function, *pairs(name))


@pytest.mark.parametrize("name", list(map(quick("float16"), FLOATS)))
def test_floats(name):
    binary, unary = "add mul max min lt eq nextafter", "neg abs sign floor round is_finite"
    if name.endswith("fnuz"):  # where these would give -0, XLA gives its bits, which are a NaN
        binary = binary.replace("mul", "").replace("nextafter", "")
    # XLA rounds an integer type's bounds to FP4, and so casts 6 to its greatest value.
    integers = [] if name == "float4_e2m1fn" else INTEGERS

    def function(x, y):
        return [
            *(getattr(lax, each)(x, y) for each in binary.split()),
            *(getattr(lax, each)(x) for each in unary.split()),
            *(x.max(1), x.argmin(1), jnp.where(x > y, x, 1), jnp.sort(x)),
            *(x.astype(other) for other in ("f4", "bfloat16", "bool", *integers)),
        ]

    check(function, *pairs(name))


@pytest.mark.parametrize("name", list(map(quick("float8_e5m2"), [*INTEGERS, *FLOATS, "bfloat16"])))
def test_a_bitcast_keeps_every_bit(name):
    """Among these words are signalling NaNs and subnormals of every format."""
    words = np.uint32([0x7F81FF81, 0x00010001, 0x7C01FD7D, 0x80008000, 0xFFFFFFFF, 0x12345678])

    def function(words):
        narrow = lax.bitcast_convert_type(words, name)
        return narrow, lax.bitcast_convert_type(narrow, jnp.int32)

    narrow, back = evaluated(function, words)
    bits = jax.dtypes.itemsize_bits(name)
    fields = words[:, None] >> np.arange(0, 32, bits, np.uint32) & np.uint32(2**bits - 1)
    assert narrow.view(f"u{narrow.itemsize}").reshape(fields.shape).tolist() == fields.tolist()
    assert back.view(np.uint32).tolist() == words.tolist()


def test_a_large_uint32_index_is_past_the_end():
    def function(x, at):
        return [
            jnp.take(x, at, mode="clip"),
            jnp.take(x, at, fill_value=-1),
            lax.scatter_add(
                x, at[:, None], x * 100, lax.ScatterDimensionNumbers((), (0,), (0,)), mode="clip"
            ),
            lax.dynamic_slice(x, at[:1], (2,)),
            lax.dynamic_update_slice(x, x[:2], at[:1]),
        ]

    found = evaluated(function, np.int32([5, 6, 7]), np.uint32([2**31, 1, 2**32 - 1]))
    assert [x.tolist() for x in found] == [
        [7, 6, 7],
        [-1, 6, -1],
        [5, 606, 1207],
        [6, 7],
        [5, 5, 6],
    ]


def test_narrow_random_numbers_are_jaxs():
    def function(seed):
        key = jax.random.key(seed)
        draws = [jax.random.bits(key, (3, 5), dtype) for dtype in ("uint8", "uint16")]
        return [*draws, jax.random.uniform(key, (7,), jnp.bfloat16)]

    check(function, np.int32(3))
