"""An index out of range, which NumPy would refuse, and arrays that hold nothing."""

import warnings

import numpy as np
import pytest

import tpusim
from tests.graphs import listed
from tpusim import Shape, nn

X = np.arange(15, dtype=np.float32).reshape(5, 3)
EMPTY = np.zeros((0, 3), np.float32)


def written(x, i):
    x[i] = 0
    return x


def added(x, i):
    np.add.at(x, i, 1)
    return x


def in_a_loop(x, i):
    return nn.fori_loop(0, 2, lambda turn, total: total + x[i * turn], x[i * 0])


USES = [
    lambda x, i: x[i],
    lambda x, i: x.T[:, i] * 2,
    lambda x, i: np.take(x, i, 0),
    lambda x, i: np.take_along_axis(x, i.reshape(-1, 1), 0),
    lambda x, i: x[(i * 1.0).astype(int)],
    lambda x, i: np.eye(5)[i],
    written,
    added,
    in_a_loop,
]


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("form", [np.int32, lambda i: np.int32([1, i])], ids=["scalar", "array"])
def test_an_index_out_of_range_warns_with_its_line(use, form):
    with warnings.catch_warnings(action="error"):
        for index in (4, -5):
            tpusim.run(use, X, form(index))
    for index in (5, -6):
        with pytest.warns(UserWarning, match=rf"test_bounds.py:\d+: index {index} is out .* of 5"):
            tpusim.run(use, X, form(index))


@pytest.mark.filterwarnings("error")
def test_what_is_meant_to_clamp_does_not_warn():
    far = np.int32([9, 1])
    tpusim.run(lambda x, i: (x.take(i, 0, mode="clip"), nn.embedding(x, i)), X, far)
    tpusim.run(lambda x, i: x[i], Shape(X.shape, "f32"), Shape(far.shape, "int32"))
    pytest.importorskip("jax")
    tpusim.run(tpusim.from_jax(lambda x, i: x[i]), X, far)


@pytest.mark.parametrize(
    "fn",
    [
        lambda e, x: np.concatenate([e, x]),
        lambda e, x: e * 2,
        lambda e, x: (e @ x.T, e.T @ e + x[:3], x[:0]),
        lambda e, x: x + e.sum(0),
        lambda e, x: x[e[:, 0].astype(int)],
    ],
)
def test_empty_arguments_and_results(fn):
    found = tpusim.run(fn, EMPTY, X).output
    for ours, theirs in zip(listed(found), listed(fn(EMPTY, X)), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)
    assert tpusim.validate(lambda e, x: (fn(e, x), x + 1), EMPTY, X).ok


def test_empty_arrays_in_a_jax_program():
    jnp = pytest.importorskip("jax.numpy")
    program = tpusim.from_jax(lambda e, x: (jnp.concatenate([e, x]), e * 2))
    joined, doubled = tpusim.run(program, EMPTY, X).output
    np.testing.assert_array_equal(joined, X)
    np.testing.assert_array_equal(doubled, EMPTY, strict=True)
