import numpy as np
import pytest
from ml_dtypes import bfloat16

import tpusim
from tests.graphs import assert_same_bits, evaluated, graph_of, normal
from tpusim import kernels, nn
from tpusim.errors import CheckFailed, Error
from tpusim.ir import ops
from tpusim.ir.builder import active, inline
from tpusim.ir.evaluator import evaluate, evaluate_in_float64
from tpusim.ir.verifier import verify
from tpusim.numerics.formats import FORMATS
from tpusim.trace import hlo
from tpusim.trace.tracer import Array

EDGES = np.float32([0, -0.0, 1e-40, -1e-40, 2**-126, 1.004, -2.9, 200.7, 465, 7e4, 3e9, -3e9])
EDGES = np.concatenate([EDGES, np.float32([np.inf, -np.inf, np.nan, -np.nan])])


def fused(fn, *args):
    op = ops.Fusion(tuple(x.value for x in args), regions=(graph_of(fn, *args),), name="f")
    return list(map(Array, active().add(op)))


@pytest.mark.parametrize("source", FORMATS)
@pytest.mark.parametrize("target", FORMATS)
def test_casts_have_the_bits_of_the_machine(source, target):
    x = tpusim.cast(EDGES, source)
    assert_same_bits(evaluated(lambda x: x.astype(target), x), tpusim.cast(x, target))


def test_narrow_results_round_after_each_op():
    x = np.array([256, 1e-40], bfloat16)
    assert evaluated(lambda x: x + 1 + 1, x).tolist() == [256, 2]
    assert evaluated(lambda x: x * 2**20, x)[1] == 0
    assert evaluated(lambda x: x * x, np.int8([16, -12])).tolist() == [0, -112]


def test_control_flow_sees_the_values_around_it():
    def collatz(n, step):
        def body(state):
            n, count = state
            return nn.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1), count + twice

        twice = step * 2
        return nn.while_loop(lambda state: state[0] != 1, body, (n, 0))[1]

    assert evaluated(collatz, np.int32(27), np.int32(1)) == 222
    assert evaluated(collatz, np.int32(1), np.int32(1)) == 0


def test_calls_and_fusions():
    def program(x):
        (y,) = hlo.call("f", lambda a: [a * x], [x + 1])
        return fused(lambda a, b: (a + 1, a - b), y, x)

    assert [r.tolist() for r in evaluated(program, np.int32([2, 3]))] == [[7, 13], [4, 9]]


def test_indices_are_clamped_for_reads_and_dropped_for_writes():
    x, ids = np.arange(4, dtype=np.int32), np.int32([-1, 2, 2, 9])
    assert evaluated(lambda x, i: hlo.gather(x, [i]), x, ids).tolist() == [0, 2, 2, 3]
    assert evaluated(lambda x, i: hlo.scatter(x, [i], 5), x, ids).tolist() == [0, 1, 12, 3]
    assert evaluated(lambda x, i: hlo.dynamic_slice(x, [i[3]], [2]), x, ids).tolist() == [2, 3]


@pytest.mark.parametrize(
    ("actual", "expected", "slack", "holds"),
    [
        (1 + 2**-22, 1, dict(ulps=2), True),
        (1 + 2**-22, 1, dict(ulps=1), False),
        (1e-45, -1e-45, dict(ulps=2), True),
        (1e-45, -1e-45, dict(ulps=1), False),
        (1.5, 1, dict(tolerance=0.5), True),
        (1.5, 1, dict(tolerance=0.4), False),
        (0.0, -0.0, {}, True),
        (np.nan, -np.nan, {}, True),
        (np.nan, 1, dict(ulps=2**31), False),
        (np.inf, np.finfo(np.float32).max, dict(ulps=1), False),
    ],
)
def test_expectations(actual, expected, slack, holds):
    args = np.float32([0, actual]), np.float32([0, expected])
    region = graph_of(lambda x, y: hlo.expect(x, y, **slack) or [], *args)
    if holds:
        assert evaluate(region, args) == []
    else:
        with pytest.raises(CheckFailed, match=r"test_evaluation.py:\d+: .* 1 of 2 .* at \[1\]"):
            evaluate(region, args)


def test_an_op_in_float64_is_not_rounded():
    x = np.array([257, 3], np.float32).astype(bfloat16)
    (op,) = graph_of(lambda x, y: x / y, x, x).ops
    assert evaluate_in_float64(op, [x, x[::-1]]).tolist() == [256 / 3, 3 / 256]


def test_wrong_arguments_and_kernels_are_refused():
    with pytest.raises(Error, match=r"takes \[f32\[2\]\], and is given \[f32\[3\]\]"):
        evaluate(graph_of(np.exp, normal(2)), [normal(3)])
    x = normal(8, 8)
    with pytest.raises(Error, match="kernel op runs only on the machine"):
        evaluate(tpusim.compile(kernels.matmul, x, x)._region, [x, x])


def test_inlining_keeps_sources_and_keeps_fusions_closed():
    x = normal(3)
    inner = graph_of(lambda x: fused(lambda a: a + 1, nn.cond(x[0] > 0, lambda: x, lambda: -x)), x)
    outer = graph_of(lambda x: Array(inline(inner, [(x + 1).value])[0]), x)
    assert outer.ops[-1].source == inner.ops[-1].source
    assert_same_bits(evaluate(outer, [x]), evaluate(inner, [x + 1]))


def test_a_fusion_may_not_use_the_values_around_it():
    region = graph_of(lambda x: hlo.call("f", lambda a: [a * x], [x]), normal(3))
    region.ops[0] = ops.Fusion(**vars(region.ops[0]))
    with pytest.raises(Error, match="used outside"):
        verify(region)
