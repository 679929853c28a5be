import numpy as np
import pytest

import tpusim
from tests.graphs import normal
from tpusim import Shape, nn
from tpusim.autodiff.markers import checkpoint, stop_gradient, with_gradient
from tpusim.autodiff.reverse_mode import differentiate
from tpusim.autodiff.vjp_rules import VJP_RULES
from tpusim.ir import ops
from tpusim.ir.builder import recording
from tpusim.ir.evaluator import evaluate_in_float64
from tpusim.trace import hlo
from tpusim.trace.tracer import Array

# Each takes arrays of (3, 4, 5) and (3, 4, 5), and they use every rule between them.
PROGRAMS = {
    "arithmetic": lambda x, y: -(x * y - x) / (y * y + 1),
    "functions": lambda x, y: np.log(np.exp(x) + 1) * np.sqrt(y * y + 1) * np.tanh(x),
    "choices": lambda x, y: np.where(x > 0, np.maximum(x, y), np.minimum(2 * x, y)),
    "norms": lambda x, y: nn.layer_norm(x, y[0, 0], y[1, 1]) + nn.softmax(y),
    "reductions": lambda x, y: x.max(axis=1) * y.prod(axis=1) + x.min(),
    "movement": lambda x, y: np.concatenate([x.transpose(2, 0, 1), y.reshape(5, 3, 4)])[1::3],
    "padding": lambda x, y: np.pad(x, [(0, 0), (1, 2), (0, 0)])[:, :4] * np.roll(y, 2, axis=2),
    "matmul": lambda x, y: x @ y[0].T,
    "batched dot": lambda x, y: hlo.dot_general(x, y, ((0,), (0,)), ((2,), (2,))),
    "two contractions": lambda x, y: hlo.dot_general(x, y.transpose(2, 1, 0), ((2, 0), (0, 2))),
    "casts": lambda x, y: (x > 0).astype(np.float32) * y + x,
    "markers": lambda x, y: (
        with_gradient(checkpoint(np.sin(x), "sine"), lambda g, x: [g * np.cos(x)], [x], [x])
        * checkpoint(y * y, "square")
    ),
}


def graph_of(program, *types):
    with recording(types, in_kernel=False) as graph:
        graph.results = (program(*map(Array, graph.parameters)).value,)
    return graph


def passes_of(program, *types):
    graph = graph_of(program, *types)
    return differentiate(graph, graph.parameters)


def in_float64(region, args):
    known = dict(zip(region.parameters, args, strict=True))
    for op in region.ops:
        known[op.result] = evaluate_in_float64(op, [known[x] for x in op.operands])
    return [known[x] for x in region.results]


@pytest.mark.parametrize("name", PROGRAMS)
def test_gradients_match_finite_differences(name):
    args = [normal(3, 4, 5, seed=seed).astype(np.float64) for seed in (1, 2)]
    forward, backward, _ = passes_of(PROGRAMS[name], *[Shape((3, 4, 5), "f32")] * 2)
    out, *saved = in_float64(forward, args)
    weights, nudge = normal(*out.shape, seed=3), 1e-6 * normal(3, 4, 5, seed=4).astype(np.float64)
    for at, gradient in enumerate(in_float64(backward, [*args, *saved, weights])):
        up, down = ([x + sign * nudge * (n == at) for n, x in enumerate(args)] for sign in (1, -1))
        change = (in_float64(forward, up)[0] - in_float64(forward, down)[0]) / 2
        assert np.vdot(gradient, nudge) == pytest.approx(np.vdot(change, weights), rel=1e-4)


def test_those_programs_use_every_rule():
    graphs = (graph_of(each, *[Shape((3, 4, 5), "f32")] * 2) for each in PROGRAMS.values())
    assert set(VJP_RULES) <= {type(op) for graph in graphs for op in graph.ops}


def test_a_checkpoint_is_not_computed_again():
    def dots(mark):
        program = lambda x, w: np.tanh(mark(x @ w))  # noqa: E731
        backward = passes_of(program, *[Shape((8, 8), "bf16")] * 2).backward
        return [op for op in backward.ops if isinstance(op, ops.DotGeneral)]

    assert len(dots(lambda y: y)) == 3
    gradients = dots(lambda y: checkpoint(y, "product"))
    assert [op.operand_types for op in gradients] == [[Shape((8, 8), "bf16")] * 2] * 2


def test_a_stopped_gradient_is_zero_and_a_missing_rule_is_named():
    kind, ones = Shape(4, "f32"), np.ones(4)
    backward = passes_of(lambda x, y: x * stop_gradient(np.sin(y)), kind, kind).backward
    assert not in_float64(backward, [ones] * 3)[1].any()
    with pytest.raises(tpusim.Error, match="a sin op has no gradient rule"):
        passes_of(np.sin, kind)
