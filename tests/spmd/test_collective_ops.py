"""The collective ops: their checks, their text and what they exchange."""

import numpy as np
import pytest

import tpusim
from tests.spmd import lockstep
from tpusim.ir import ops
from tpusim.ir.parser import parse_graph
from tpusim.ir.printer import graph_text

TEXT = """tpusim graph 1
main(%0: int32[4,2]) {
  %1: int32[4,2] = all_reduce %0, axes=["x", "y"], fold="bitwise_or", groups=[[0, 3], [2, 1]], members=2
  %2: int32[8,2] = all_gather %1, axes=["y"], join=0, members=2
  %3: int32[8,1] = reduce_scatter %2, axes=["y"], fold="add", members=2, split=1
  %4: int32[4,2] = all_to_all %3, axes=["x"], join=1, members=2, split=0
  %5: int32[4,2] = permute %4, axes=["x"], members=2, pairs=[[0, 1]]
  %6: int32[] = axis_index axes=["x"]
  return %5, %6
}
"""  # noqa: E501


def test_the_text_reads_back():
    assert graph_text(parse_graph(TEXT)) == TEXT


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"bitwise_or"', '"subtract"', "one of the folds"),
        ("[2, 1]]", "[2, 2]]", "each place once"),
        ("join=0, ", "", "all_gather needs join"),
        ("join=0", "join=2", "dimensions that its operand has"),
        ("members=2, split=1", "members=4, split=1", "cannot share dimension 1"),
        ("[[0, 1]]", "[[0, 1], [1, 1]]", "no receiver twice"),
        ("[[0, 1]]", "[[0, 2]]", "pairs of its 2 members"),
        ('axes=["y"], join', "axes=[], join", "axes and members"),
    ],
)
def test_a_malformed_collective_is_named(old, new, cause):
    with pytest.raises(tpusim.Error, match=cause):
        parse_graph(TEXT.replace(old, new))


def test_a_collective_must_be_in_per_chip_code(tmp_path):
    (path := tmp_path / "chip.graph").write_text(TEXT)
    with pytest.raises(tpusim.Error, match=r"graph:3: all_reduce is for one chip's code"):
        lockstep.run(tpusim.load(path), np.zeros((4, 2), np.int32), chips=4)


def test_an_all_to_all_along_one_dimension_transposes_the_parts():
    op = ops.AllToAll(axes=("x",), members=2, join=0, split=0)
    assert np.array(op.exchange(np.arange(4).reshape(2, 2))).tolist() == [[0, 2], [1, 3]]
