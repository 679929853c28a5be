"""Programs that take f16 for f32, or uint8 and the like for int32, run widened and warn."""

from functools import partial

import numpy as np
import pytest

import tpusim
from tpusim import Shape, kernels, nn, sparsecore
from tpusim import lang as tl
from tpusim.ir import source_locations

INTEGERS = [np.uint8, np.int16, np.uint16, np.uint32]
X = np.arange(8 * 128).reshape(8, 128) % 200
NOT_WIDENED = pytest.mark.filterwarnings("error:.*the program runs with")
IN_HBM = tl.BlockSpec(memory_space=tl.HBM)


def wide(dtype):
    return np.float32 if dtype is np.float16 else np.int32


def doubled(x_ref, out_ref):
    out_ref[...] = x_ref[...] * 2


def into_a_wide_output(dtype):
    return tl.kernel(doubled, Shape(X.shape, wide(dtype))), X.astype(dtype)


def into_a_narrow_output(dtype):
    return tl.kernel(doubled, Shape(X.shape, dtype)), X.astype(wide(dtype))


def through_wide_scratch(dtype):
    def body(x_hbm, out_ref, scratch):
        tl.sync_copy(x_hbm, scratch)
        doubled(scratch, out_ref)

    scratch, x = [tl.VMEM(X.shape, wide(dtype))], X.astype(dtype)
    return tl.kernel(body, x, in_specs=[IN_HBM], scratch_shapes=scratch), x


def beside_a_captured_array(dtype):
    kernel = tl.kernel(doubled, Shape(X.shape, wide(dtype)))
    return lambda zeros: kernel(X.astype(dtype)) + zeros, np.zeros(128, wide(dtype))


def around_a_loop(dtype):
    two = wide(dtype)(2)
    return lambda x: nn.fori_loop(0, 1, lambda _, total: total * two, x), X.astype(dtype)


def past_an_assertion(dtype):
    def program(x):
        assert x.dtype == wide(dtype)
        return x * 2

    return program, X.astype(dtype)


@pytest.fixture(autouse=True)
def forget_earlier_warnings():
    source_locations._warned.clear()


@pytest.mark.parametrize("dtype", [np.float16, np.uint8, np.uint32])
@pytest.mark.parametrize(
    "make",
    [
        into_a_wide_output,
        into_a_narrow_output,
        through_wide_scratch,
        beside_a_captured_array,
        around_a_loop,
        past_an_assertion,
    ],
)
@pytest.mark.filterwarnings("ignore:.*turns negative")
def test_it_gives_the_values_of_32_bits(make, dtype):
    with pytest.warns(UserWarning, match=r"test_widening.py:\d+: the program runs with \w+ as "):
        found = tpusim.run(*make(dtype)).output
    np.testing.assert_array_equal(found, (2 * X).astype(wide(dtype)), strict=True)


@pytest.mark.filterwarnings("ignore:.*the program runs with")
@pytest.mark.parametrize("engine", ["fast", "stepped"])
@pytest.mark.parametrize("dtype", INTEGERS)
def test_narrow_integers_are_prefetched(dtype, engine):
    x, order = np.float32([X, X + 1, X + 2]), np.array([2, 0, 1], dtype)
    kernel = tl.kernel(
        lambda _, x_ref, out_ref: doubled(x_ref, out_ref),
        x,
        grid=3,
        num_scalar_prefetch=1,
        in_specs=[tl.BlockSpec((None, 8, 128), lambda i, order: (order[i], 0, 0))],
        out_specs=tl.BlockSpec((None, 8, 128), lambda i, _: (i, 0, 0)),
    )
    np.testing.assert_array_equal(tpusim.run(kernel, order, x, engine=engine).output, 2 * x[order])


def test_a_fault_that_widening_does_not_cure_is_reported_in_the_programs_own_types():
    with pytest.raises(tpusim.Error, match=r"f16\[8,128\]"):
        tpusim.run(tl.kernel(doubled, Shape(X.shape, "int8")), X.astype(np.float16))


def floats(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float16)


def integers(dtype, *shape):
    return np.random.default_rng(shape).integers(0, 8, shape).astype(dtype)


LIBRARY = {
    "matmul": (kernels.matmul, floats(16, 128), floats(128, 128), floats(128)),
    "matmul of uint8": (kernels.matmul, integers("u1", 16, 128), integers("u1", 128, 128)),
    "matmul of int4": (kernels.matmul, integers("int4", 16, 128), integers("int4", 128, 128)),
    "matmul of int16": (kernels.matmul, integers("i2", 16, 128), integers("u2", 128, 128)),
    "matmul of uint32": (kernels.matmul, integers("u4", 8, 8), integers("u4", 8, 128)),
    "int4 weights": (kernels.scaled_matmul, floats(16, 128), integers("int4", 128, 128), 2, 0.5),
    "grouped": (kernels.grouped_matmul, floats(16, 128), floats(2, 128, 128), np.uint8([5, 9])),
    "conv2d": (kernels.conv2d, integers("u1", 1, 8, 8, 3), floats(3, 3, 3, 8)),
    "softmax": (kernels.softmax, floats(8, 128)),
    "layer_norm": (kernels.layer_norm, floats(8, 128), floats(128), floats(128)),
    "rms_norm": (kernels.rms_norm, floats(8, 128), floats(128)),
    "flash": (kernels.flash_attention, *[floats(1, 1, 16, 128)] * 3),
    "paged": (
        kernels.paged_attention,
        *(floats(1, 2, 128), floats(1, 4, 8, 128), floats(1, 4, 8, 128)),
        *(np.uint16([11]), np.uint8([[3, 1]])),
    ),
}


@NOT_WIDENED
@pytest.mark.parametrize("name", LIBRARY)
def test_the_library_takes_them_as_they_are(name):
    assert tpusim.validate(*LIBRARY[name]).ok


def test_matmul_gives_f16():
    a, b = floats(16, 128), floats(128, 128)
    program = partial(kernels.matmul, out_dtype="f16")
    found = tpusim.run(program, a, b, precision="highest").output
    assert found.dtype == np.float16
    np.testing.assert_allclose(found, a.astype(float) @ b.astype(float), rtol=2**-10, atol=1e-5)


@NOT_WIDENED
@pytest.mark.parametrize("sparse_cores", [0, 1])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint32])
def test_a_lookup_takes_an_f16_table_and_any_ids(dtype, sparse_cores):
    table, ids, offsets = floats(50, 16), np.array([3, 49, 3], dtype), np.array([0, 2, 3], dtype)
    program = partial(sparsecore.lookup, sparse_cores=sparse_cores)
    found = tpusim.run(program, table, ids, offsets, chip="v5p").output
    rows = table.astype(np.float32)
    np.testing.assert_array_equal(found, [rows[3] + rows[49], rows[3]])


def test_an_update_keeps_an_f16_table():
    table, ids, offsets = floats(50, 16), np.uint8([3, 49, 3]), np.uint16([0, 2, 3])
    found = sparsecore.sgd(table, ids, offsets, np.ones((2, 16), np.float32), learning_rate=0.5)
    steps = 0.5 * np.bincount(ids, minlength=50)[:, None]
    np.testing.assert_array_equal(found, (table - steps).astype(np.float16), strict=True)
