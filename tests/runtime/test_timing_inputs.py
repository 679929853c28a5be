import json

import numpy as np
import pytest

import tpusim
from tpusim import Shape
from tpusim.numerics.formats import BOOL, F32, INT8, INT32
from tpusim.runtime.timing_inputs import may_affect_timing


@pytest.mark.parametrize(("fmt", "most"), [(INT32, 2**22), (BOOL, 2**22), (INT8, 1), (F32, 1)])
def test_the_largest_input_that_keeps_its_values(fmt, most):
    assert may_affect_timing((most, 1), fmt)
    assert not may_affect_timing((most + 1,), fmt)


def test_a_result_keeps_the_indices_of_a_gather_and_not_integers_that_are_only_data():
    table, ids = np.ones((64, 128), np.int32), np.arange(16, dtype=np.int32)
    result = tpusim.run(lambda table, ids: table[ids], table, ids)
    assert [isinstance(x, Shape) for x in result._rerun._args] == [True, False]


def test_a_tuning_record_hashes_only_the_inputs_that_its_format_says(tmp_path):
    """Otherwise a record from an earlier release would seem to be of another sweep."""

    def program(x, small, large, scale, *, bm):
        return x * scale

    small, large = np.zeros(2**20, np.int32), np.zeros(2**20 + 1, np.int32)
    args, path = (Shape((8, 128), "f32"), small, large, np.ones(1, np.float32)), tmp_path / "r"
    tpusim.tune(program, *args, space={"bm": [8]}, resume=path)
    (setting,) = json.loads(path.read_text().splitlines()[0])["sweep"]["settings"]
    shapes = [repr(Shape(x.shape, x.dtype)) for x in args]
    assert [x == y for x, y in zip(setting["inputs"], shapes, strict=True)] == [1, 0, 1, 1]
