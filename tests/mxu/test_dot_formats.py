"""Dots of every format on every kind of chip, and weights that are pushed transposed."""

from itertools import product

import ml_dtypes
import numpy as np
import pytest

import tpusim
from tests.oracles import exact_dot
from tests.strategies import assert_engines_agree, bits
from tpusim import Shape
from tpusim import lang as tl

INTEGERS = ("int4", "uint4", "int8", "uint8", "int16", "uint16")
NARROW_FLOATS = ("e2m1", "e4m3b11", "e4m3", "e5m2", "bf16")


def kernel_of(function):
    """`function` of whole arrays, as one kernel."""

    def program(*args):
        def body(*refs):
            refs[-1][...] = function(*(ref[...] for ref in refs[:-1]))

        is_float = any(Shape((), x.dtype).format.is_float for x in args)
        shape = function(*(np.zeros(x.shape) for x in args)).shape
        return tl.kernel(body, Shape(shape, "f32" if is_float else "int32"))(*args)

    return program


def sample(shape, name, seed=0):
    """Integers have their extremes in the first two rows and columns."""
    rng, dtype = np.random.default_rng(seed), Shape((), name).dtype
    if "int" not in name:
        return (2 * rng.standard_normal(shape)).astype(dtype)
    limits = ml_dtypes.iinfo(dtype)
    x = rng.integers(int(limits.min), int(limits.max), shape, endpoint=True)
    x[0], x[1], x[:, 0], x[:, 1] = limits.max, limits.min, limits.max, limits.min
    return x.astype(dtype)


def small(name, **figures):
    """A preset's formats, on MXUs that are quick to step."""
    return tpusim.chip(name, mxu_size=32, **figures)


def assembly(function, *shapes, chip="v5e"):
    return tpusim.compile(kernel_of(function), *shapes, chip=chip).assembly


@pytest.mark.parametrize(
    ("chip", "left", "right"),
    [
        *(("v6e", *pair) for pair in zip(INTEGERS, INTEGERS, strict=True)),
        *(("v5e", *pair) for pair in zip(INTEGERS, np.roll(INTEGERS, 1), strict=True)),
        *product(["v1", "v4", "v7"], ["int4", "int16"], ["uint4", "uint8"]),
        *product(["v1", "v2"], ["int16"], ["int8", "int16"]),
    ],
)
def test_integer_products_lose_no_bits(chip, left, right):
    a, b = sample((70, 75), left), sample((75, 40), right, 1)
    result = assert_engines_agree(kernel_of(np.matmul), a, b, chip=small(chip))
    assert (result.output == (a.astype(np.int64) @ b.astype(np.int64)).astype(np.int32)).all()


@pytest.mark.parametrize("function", [np.matmul, lambda a, b: a @ b.T])
def test_a_pass_too_deep_to_be_exact_in_f32_is_split(function):
    a, b = np.full((8, 513), 255, np.uint8), np.full((513, 513), 255, np.uint8)
    result = tpusim.run(kernel_of(function), a, b, chip=tpusim.chip("v5e", mxu_size=1024))
    assert (result.output == 513 * 255**2).all()


@pytest.mark.parametrize(
    ("chip", "left", "right"),
    [
        *(("v5e", *pair) for pair in zip(NARROW_FLOATS, np.roll(NARROW_FLOATS, 1), strict=True)),
        *(("v7", "e4m3", right) for right in ("e2m1", "int4", "bf16", "uint8")),
        *(("v4", "bf16", right) for right in ("int4", "int8", "e4m3b11")),
        ("v4", "int8", "bf16"),
        ("8i", "e2m1", "e5m2"),
    ],
)
def test_narrow_floats_and_mixed_pairs(chip, left, right):
    a, b = sample((3, 40), left), sample((40, 5), right, 1)
    result = assert_engines_agree(kernel_of(np.matmul), a, b, chip=small(chip))
    expected = exact_dot(a.astype(np.float32), b.astype(np.float32), 32)
    assert (bits(result.output) == bits(expected)).all()


@pytest.mark.parametrize("precision", ["default", "highest"])
@pytest.mark.parametrize("right", ["f16", "int16"])
def test_operands_that_bf16_does_not_hold_behave_as_f32(right, precision):
    a, b = sample((8, 40), "f16"), sample((40, 5), right, 1)
    narrow, wide = (
        tpusim.run(kernel_of(np.matmul), *args, precision=precision).output
        for args in ((a, b), (np.float32(a), np.float32(b)))
    )
    assert (bits(narrow) == bits(wide)).all()


def test_subnormal_operands_are_flushed():
    tiny, huge = np.uint16([[1, 0x8040]]).view(ml_dtypes.bfloat16), np.full((2, 2), 2.0**120)
    huge = huge.astype(tiny.dtype)
    for args in ((tiny, huge), (huge, tiny.T)):
        assert not bits(assert_engines_agree(kernel_of(np.matmul), *args).output).any()


@pytest.mark.parametrize(
    ("chip", "left", "right", "pushes"),
    [
        ("v4", "bf16", "int8", ("bf16", "int8")),
        ("v4", "int8", "bf16", ("bf16", "bf16")),
        ("v5e", "uint4", "int4", ("uint4", "int4")),
        ("v5e", "int8", "int4", ("int8", "int8")),
        ("v5e", "e4m3b11", "bf16", ("e4m3b11", "bf16")),
        ("v7", "bf16", "e4m3", ("bf16", "e4m3")),
        ("v7", "e4m3", "bf16", ("bf16", "bf16")),
        ("v7", "e4m3", "int4", ("e4m3", "e4m3")),
    ],
)
def test_only_what_the_mxu_does_not_take_is_cast(chip, left, right, pushes):
    text = assembly(np.matmul, Shape((64, 128), left), Shape((128, 128), right), chip=chip)
    assert f".rows.{pushes[0]}." in text
    assert f".weights.{pushes[1]} " in text
    assert ("pack" in text) == (pushes != (left, right))


@pytest.mark.parametrize(
    ("chip", "left", "right"),
    [
        ("v5e", "bf16", "bf16"),
        ("v5e", "f32", "f32"),
        ("v5e", "int4", "int4"),
        ("v5e", "int16", "int8"),
        ("v4", "bf16", "int8"),
        ("v6e", "e4m3", "e4m3"),
    ],
)
@pytest.mark.parametrize("size", [24, 136])
def test_transposed_weights_give_the_same_bits(chip, left, right, size):
    a, b = sample((9, 140), left), sample((150, 140), right, 1)
    options = dict(chip=tpusim.chip(chip, mxu_size=size), precision="high")
    pushed = assert_engines_agree(kernel_of(lambda a, b: a @ b.T), a, b, **options)
    plain = tpusim.run(kernel_of(np.matmul), a, b.T.copy(), **options)
    assert (bits(pushed.output) == bits(plain.output)).all()


@pytest.mark.parametrize(
    ("function", "left", "right"),
    [
        (lambda a, b: a @ b.T, (16, 128), (256, 128)),
        (lambda a, b: a @ b.T.astype(np.float32)[:, 8:72], (16, 128), (256, 128)),
        (lambda a, b: a @ b.transpose(0, 2, 1), (2, 16, 128), (2, 32, 128)),
        (lambda a, b: np.einsum("hqd,khd->hqk", a, b), (2, 16, 128), (32, 2, 128)),
        (lambda a, b: np.einsum("qd,hkd->qhk", a, b), (16, 128), (2, 128, 128)),
    ],
)
def test_weights_are_transposed_by_the_mxu_and_not_in_vmem(function, left, right):
    a, b = (
        np.random.default_rng(0).integers(-4, 5, shape).astype(ml_dtypes.bfloat16)
        for shape in (left, right)
    )
    text = assembly(function, a, b)
    assert ".transposed" in text
    assert "= transpose" not in text
    expected = function(np.float32(a), np.float32(b))
    assert (tpusim.run(kernel_of(function), a, b).output == expected).all()


def test_a_transposed_push_takes_twice_as_long():
    shapes = Shape((16, 128), "bf16"), Shape((128, 128), "bf16")
    for function, gap in ((np.matmul, 4), (lambda a, b: a @ b.T, 8)):
        lines = assembly(function, *shapes).splitlines()
        cycles = [int(line.split(":")[0]) for line in lines if ".weights" in line]
        assert np.diff(cycles).tolist() == [gap] * 7


def test_poison_follows_transposed_weights_to_its_column():
    def program(a, b, columns):
        def body(a_ref, b_ref, out_ref, scratch):
            scratch[:8] = b_ref[...]
            out_ref[...] = (a_ref[...] @ scratch[...].T)[:, columns]

        return tl.kernel(body, Shape((8, 8), "f32"), scratch_shapes=[tl.VMEM((16, 128), "f32")])(
            a, b
        )

    ones = np.ones((8, 128), np.float32)
    result = assert_engines_agree(lambda a, b: program(a, b, slice(8)), ones, ones)
    assert (result.output == 128).all()
    for engine in ("fast", "stepped"):
        with pytest.raises(tpusim.Error, match="scratch"):
            tpusim.run(
                lambda a, b: program(a, b, slice(1, 9)), ones, ones, engine=engine, strict=True
            )


@pytest.mark.parametrize("dtype", ["int4", "uint4"])
def test_the_4_bit_peak_of_v6e_comes_out_of_the_machine(dtype):
    """Twice the rows through the same weights: the extra time is the MXUs' own rate."""
    chip, weights = tpusim.chip("v6e", hbm_bandwidth=1e17), Shape((512, 512), dtype)
    short, long = (
        tpusim.run(kernel_of(np.matmul), Shape((m, 512), dtype), weights, chip=chip)
        for m in (2048, 4096)
    )
    rate = (long.flops - short.flops) / (long.seconds - short.seconds)
    assert rate == pytest.approx(3.68e15, rel=0.01)
