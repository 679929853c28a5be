import pytest
from hypothesis import given, settings

from tests.graphs import assert_same_bits, graph_of, normal
from tests.random_graphs import function_of, programs, shapes
from tpusim import Error
from tpusim.ir.evaluator import evaluate
from tpusim.ir.parser import parse_graph
from tpusim.ir.printer import graph_text

TEXT = "tpusim graph 1\nmain(%x: f32[8]) {\n  %y: f32[8] = exp %x\n  return %y\n}\n"


@settings(max_examples=60)
@given(programs(), shapes)
def test_a_graph_prints_and_parses_back(lines, shape):
    region = graph_of(function_of(lines), x := normal(*shape))
    parsed = parse_graph(text := graph_text(region))
    assert graph_text(parsed) == text
    assert_same_bits(evaluate(parsed, [x]), evaluate(region, [x]))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("exp", "expp", "3: unknown op.*did you mean 'exp'"),
        ("exp %x", "exp %z", "3: .*%z"),
        ("%y: f32[8]", "%y: f32[9]", "3: this exp gives"),
        ("graph 1", "graph 2", "1: .*2"),
    ],
)
def test_a_mistake_is_named_with_its_line(old, new, message):
    with pytest.raises(Error, match=f"^graph:{message}"):
        parse_graph(TEXT.replace(old, new))
