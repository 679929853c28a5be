"""Counting from shapes, against the array with all its PEs and against closed forms."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.mxu.test_array import DATAFLOWS, tiles_and_stream
from tpusim.errors import Error
from tpusim.mxu import SystolicArray
from tpusim.mxu.cycle_counts import count_matmuls


@settings(max_examples=200)
@given(st.sampled_from(DATAFLOWS), st.tuples(*[st.integers(1, 20)] * 2, *[st.integers(1, 60)] * 3))
def test_one_tile_with_no_pes_counts_as_stepping_every_tile_does(dataflow, case):
    rows, cols, m, n, k = case
    stepped = SystolicArray(rows, cols, dataflow, False).run(np.ones((m, k)), np.ones((k, n)))
    (count,) = count_matmuls(rows, cols, dataflow, [(m, n, k)])
    assert (count.cycles, count.drain_cycles) == (stepped.cycles, stepped.drain_cycles)


@pytest.mark.parametrize("dataflow", DATAFLOWS)
@pytest.mark.parametrize(("rows", "cols"), [(256, 256), (8, 2048), (1, 1)])
def test_large_matmuls_match_the_closed_form(dataflow, rows, cols):
    shapes = [(262144, 16384, 4096), (1, 8, 138000), (262144, 16, 4096)]
    for shape, count in zip(shapes, count_matmuls(rows, cols, dataflow, shapes), strict=True):
        tiles, stream = tiles_and_stream(dataflow, rows, cols, *shape)
        assert (count.tiles, count.cycles) == (tiles, tiles * (2 * rows + cols + stream - 2))


def test_mapping_efficiency_is_the_share_of_pes_that_hold_something():
    shares = [count_matmuls(8, 4, each, [(10, 7, 19)])[0].mapping_efficiency for each in DATAFLOWS]
    assert shares == [19 * 7 / (24 * 8), 19 * 10 / (24 * 12), 10 * 7 / (16 * 8)]


def test_endless_work_is_refused():
    with pytest.raises(Error, match="the limit is 268,435,456"):
        count_matmuls(4, 4, "ws", [(1 << 40, 1, 1)])
