"""Parts of refs have bounds of their own, and `&` and `|` mask garbage as `np.where` does."""

from functools import partial

import numpy as np
import pytest

import tpusim
from tests.strategies import random_array
from tpusim import Shape, kernels
from tpusim import lang as tl

pytestmark = pytest.mark.parametrize("engine", ["fast", "stepped"])

X = random_array((32, 128), "f32")


@pytest.mark.parametrize("offset", [-8, 1, 16])
def test_a_traced_index_cannot_leave_a_part(engine, offset):
    def body(x_ref, out_ref):
        out_ref[...] = x_ref[...]
        out_ref.at[8:16][tl.ds(tl.program_id(0) + offset, 8), :] = 0

    with pytest.raises(tpusim.Error, match=rf"out_ref.at\[...\]\[{offset}:.* out of bounds"):
        tpusim.run(tl.kernel(body, X, grid=1), X, engine=engine)


def test_a_dma_cannot_overlap_itself(engine):
    def body(x_ref, out_ref):
        out_ref[...] = x_ref[...]
        tl.sync_copy(out_ref.at[0:24], out_ref.at[8:32])

    with pytest.raises(tpusim.Error, match=r"out_ref\[8:32, 0:128\] overlaps its own source"):
        tpusim.run(tl.kernel(body, X), X, engine=engine)


@pytest.mark.parametrize(
    ("keeps", "is_masked"),
    [
        (lambda inside, x: inside & (x > 0), True),
        (lambda inside, x: (x > 0) & inside, True),
        (lambda inside, x: ~(~inside | (x <= 0)), True),
        (lambda inside, x: inside | (x > 0), False),
    ],
)
def test_a_clean_operand_that_decides_drops_garbage(engine, keeps, is_masked):
    def body(x_ref, out_ref):
        x = x_ref[...]
        out_ref[...] = np.where(keeps(tl.iota(x.shape, 0) < 5, x), x, 0)

    call = tl.kernel(body, Shape((8, 128), "f32"), in_specs=[tl.BlockSpec((8, 128))])
    if not is_masked:
        with pytest.raises(tpusim.Error, match="padding of x_ref"):
            tpusim.run(call, X[:5], engine=engine)
        return
    expected = np.pad(np.maximum(X[:5], 0), ((0, 3), (0, 0)))
    np.testing.assert_array_equal(tpusim.run(call, X[:5], engine=engine).output, expected)


def test_a_false_scalar_guards_unwritten_smem(engine):
    def body(out_ref, last_ref):
        step = tl.program_id(0)
        out_ref[...] = tl.cond((step > 0) & (last_ref[0] == 0), lambda: 1.0, lambda: 2.0)
        last_ref[0] = step

    call = tl.kernel(body, X, grid=2, scratch_shapes=[tl.SMEM(1, "int32")])
    assert np.all(tpusim.run(call, engine=engine).output == 1)


def test_an_integer_output_of_floats_is_judged_as_truncated(engine):
    for out_dtype in ("int8", "int32"):
        program = partial(kernels.matmul, out_dtype=out_dtype)
        assert tpusim.validate(program, X, X.T / 9, engine=engine).ok
    half = tpusim.run(partial(kernels.matmul, out_dtype="float16"), X, X.T, engine=engine)
    assert half.output.dtype == np.float16
