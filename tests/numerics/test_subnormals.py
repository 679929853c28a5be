"""Arithmetic flushes f32 subnormals and moves keep them, wherever a value is computed."""

import numpy as np
import pytest

import tpusim
from tests.graphs import evaluated
from tests.strategies import assert_engines_agree, bits
from tpusim import sparsecore
from tpusim.ir import ops
from tpusim.ir.builder import emit
from tpusim.numerics import alu
from tpusim.trace.tracer import Array

TINY, LEAST = 1e-40, 2.0**-126
X = np.float32([[TINY, -TINY, LEAST, -1.5 * LEAST]])
FLUSHED = [[0.0, -0.0, LEAST, -1.5 * LEAST]]


def largest(x, axis):
    """A reduction even of one element, which NumPy's tracer would leave out."""
    return Array(emit(ops.Reduce((x.value,), function=alu.function("maximum", True), axis=axis)))


CASES = {
    "sum of two": (lambda x: x + x, [[0.0, -0.0, 2 * LEAST, -3 * LEAST]]),
    "operand": (lambda x: x * 2.0**100, [[0.0, -0.0, 2.0**-26, -1.5 * 2.0**-26]]),
    "result": (lambda x: x / 2, [[0.0, -0.0, 0.0, -0.0]]),
    "times one": (lambda x: x * 1, FLUSHED),
    "negated, times one": (lambda x: -x * 1, -np.float32(FLUSHED)),
    "maximum": (lambda x: np.maximum(x, -np.inf), FLUSHED),
    "comparison": (lambda x: (x == 0) * np.float32(1), [[1, 1, 0, 0]]),
    "truth": (lambda x: x.astype(bool) * np.float32(1), [[0, 0, 1, 1]]),
    "sign": (np.sign, [[0.0, -0.0, 1, -1]]),
    "log": (lambda x: np.log(x[:, :2]), [[-np.inf, -np.inf]]),
    "reduction": (lambda x: x.sum(1), [-0.0]),
    "one row": (lambda x: largest(x, 0), FLUSHED),
    "one column": (lambda x: largest(x.T, 1).T, FLUSHED),
    "one plane": (lambda x: largest(x[None], 0)[0], FLUSHED),
    "dot": (lambda x: x[:, 2:3] @ np.float32([[0.5, 1]]), [[0, LEAST]]),
    "negative": (lambda x: -x, -X),
    "absolute": (abs, abs(X)),
    "moves": (lambda x: np.concatenate([x.T, x.T])[4:].T, X),
    "select": (lambda x: np.where(x < 1, x, 1), X),
    "bitcast": (lambda x: (x.view(np.int32) ^ 1).view(np.float32), (bits(X) ^ 1).view("f4")),
}


@pytest.mark.parametrize("name", CASES)
def test_the_engines_the_evaluator_and_constant_folding_agree(name):
    function, expected = CASES[name]

    def folded(x):
        return function(np.asarray(X, like=x))

    ran = assert_engines_agree(function, X).output
    for found in (ran, evaluated(function, X), tpusim.run(folded, X).output):
        np.testing.assert_array_equal(bits(found), bits(np.float32(expected)))


@pytest.mark.parametrize("engine", ["fast", "stepped"])
def test_sparsecores_flush_rows_products_and_sums(engine):
    table = np.float32([[TINY, LEAST, 4 * LEAST, 1], [0, 0, -3 * LEAST, 1]])
    bags = sparsecore.Lookup(table, [0, 0, 1], [0, 1, 3], np.float32([2.0**100, 0.5, 0.5]))
    (found,) = sparsecore.run(sparsecore.Job([bags]), "v5p", engine=engine).outputs
    assert found.tolist() == [[0, 2.0**-26, 2.0**-24, 2.0**100], [0, 0, 0, 1]]
