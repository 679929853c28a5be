"""Cores may write the same memory in any order only if they are sure to write the same data."""

import numpy as np
import pytest

import tpusim
from tests.strategies import assert_engines_agree
from tpusim import lang as tl

X = np.arange(16 * 128, dtype=np.float32).reshape(16, 128)


def on_two_cores(change):
    def body(x_hbm, out_hbm, x_ref):
        tl.sync_copy(x_hbm, x_ref)
        change(x_ref, out_hbm)
        tl.sync_copy(x_ref, out_hbm)

    in_hbm = tl.BlockSpec(memory_space=tl.HBM)
    options = dict(dimension_semantics=["parallel"], scratch_shapes=[tl.VMEM(X.shape, X.dtype)])
    return tl.kernel(body, X, grid=2, in_specs=[in_hbm], out_specs=in_hbm, **options)


def doubles(x_ref, _):
    x_ref[...] *= 2


def adds_its_core(x_ref, _):
    x_ref[...] += tl.program_id(0)


def reads_the_output(x_ref, out_hbm):
    tl.sync_copy(out_hbm, x_ref)


def test_cores_may_copy_the_same_data_to_one_place():
    result = assert_engines_agree(on_two_cores(doubles), X, chip="v4")
    np.testing.assert_array_equal(result.output, 2 * X)
    assert result.traffic["hbm_write"] == 2 * X.nbytes


@pytest.mark.parametrize("change", [adds_its_core, reads_the_output])
def test_data_that_may_differ_is_a_race(change):
    with pytest.raises(tpusim.Error, match="there is a race on out_hbm"):
        tpusim.run(on_two_cores(change), X, chip="v4")
