"""Kernels as Pallas authors and NumPy users write them."""

from functools import partial

import numpy as np
import pytest

import tpusim
from tests.strategies import assert_engines_agree
from tpusim import lang as tl

X = (np.arange(16 * 128).reshape(16, 128) % 11 - 5).astype(np.float32)


def traced(function):
    """`function` of X and of a traced scalar that is 3."""

    def body(x, three, out):
        result = function(x[...], three[0])
        assert result.shape == expected.shape
        assert (result.dtype.kind == "f") == (expected.dtype.kind == "f")
        out[...] = result.astype(out.dtype)

    expected = np.asarray(function(X.copy(), np.int32(3)))
    specs = [None, tl.BlockSpec(memory_space=tl.SMEM)]
    kernel = tl.kernel(body, tpusim.Shape(expected.shape or 1, "f32"), in_specs=specs)
    return assert_engines_agree(kernel, X, np.array([3])).output.reshape(expected.shape), expected


def accumulate(x, _):
    total = np.zeros(x.shape[1], np.float32)
    for row in x:
        total += row
    return total / len(x)


@pytest.mark.parametrize(
    "function",
    [
        accumulate,
        lambda x, n: np.einsum("ij,kj->ik", x, x[:5]),
        lambda x, n: np.einsum("bij, bkj -> kbi", x.reshape(2, 8, 128), x[:6].reshape(2, 3, 128)),
        lambda x, n: np.einsum("i,j->ji", x[0], x[1, :7]),
        lambda x, n: np.einsum("ij,ji->", x[:4, :9], x[:9, :4]),
        lambda x, n: np.outer(x[0, :9], x[1]),
        lambda x, n: np.clip(x, 0, None) + x.clip(max=n) + np.clip(x, a_min=-1, a_max=1),
        lambda x, n: np.vstack([x, x[0]]),
        lambda x, n: np.hstack([x, x.copy()]),
        lambda x, n: np.moveaxis(x.reshape(2, 8, 128), 0, -1),
        lambda x, n: np.roll(x, (1, -2), (0, 1)),
        lambda x, n: np.stack(divmod(x.astype(int), n)),
        lambda x, n: n**9 + n**0 + 2**n,
        lambda x, n: np.round(n + 2**24) - 2**24,
        lambda x, n: x.astype(np.int8) < 256,
        lambda x, n: x * x.nbytes * x.itemsize * np.size(x),
    ],
)
def test_numpy(function):
    np.testing.assert_array_equal(*traced(function))


def computed(function):
    def body(x, out):
        out[...] = function(x, tl.program_id(0)).astype(out.dtype)

    return assert_engines_agree(tl.kernel(body, X, grid=1), X).output


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x, i: tl.fori_loop(0, 4, lambda j, c: c + x[j, 1], 0), X[:4, 1].sum()),
        (lambda x, i: tl.fori_loop(0, 4, lambda j, c: c + x[j], init_val=0.0), X[:4].sum(0)),
        (lambda x, i: tl.fori_loop(0, 4, lambda j, c: 0.5, 0), 0.5),
        (
            lambda x, i: tl.fori_loop(
                0, 3, lambda j, c: {"a": c["b"], "b": c["a"]}, {"b": 1, "a": 2}
            )["a"],
            1,
        ),
        (lambda x, i: tl.fori_loop(0, 3, lambda j, c: (c[0] + c[1], c[1] + 0.5), (0, 0))[0], 1.5),
        (lambda x, i: tl.while_loop(lambda c: c < 9, lambda c: c * 1.5, 4), 9),
        (lambda x, i: tl.cond(i == 0, lambda: x[...], lambda: 0), X),
        (lambda x, i: tl.cond(i == 1, lambda: 0.5, lambda: 2), 2),
        (lambda x, i: sum(x) / len(x), X.mean(0)),
        (lambda x, i: x.at[tl.ds(i + 2, 8)].at[3][:], X[5]),
        (lambda x, i: x[:] + np.ones_like(x), X + 1),
    ],
)
def test_refs_and_carries(function, expected):
    np.testing.assert_array_equal(computed(function), np.broadcast_to(expected, X.shape))


@pytest.mark.parametrize("unroll", [False, 1, 2, 3, 7, 9, True])
def test_unrolling(unroll):
    def digits(x, _):
        return tl.fori_loop(2, 9, lambda j, c: c * 10 + j, x[0, 5], unroll=unroll)

    assert computed(digits)[0, 0] == 2345678


def test_a_partial_body_with_starred_refs_and_squeezed_blocks():
    def body(*refs, scale):
        x, doubled, sums = refs
        doubled[:] = x[:] * scale

        @tl.when(tl.program_id(axis=0) == 0)
        def _():
            sums[...] = np.zeros_like(sums)

        sums[...] = sums[...] + x[...].sum(axis=0, keepdims=True)

    x, batch = X.reshape(2, 8, 128), tl.BlockSpec((None, 8, 128), lambda b: (b, 0, 0))
    kernel = tl.kernel(
        partial(body, scale=2),
        out_shape=[x, X[0]],
        grid=(2,),
        in_specs=[batch],
        out_specs=[batch, tl.BlockSpec((128,), lambda b: 0)],
        dimension_semantics=("arbitrary",),
        cost_estimate=tl.CostEstimate(flops=x.size, transcendentals=0, bytes_accessed=x.nbytes),
    )
    doubled, sums = assert_engines_agree(kernel, x).output
    np.testing.assert_array_equal(doubled, 2 * x)
    np.testing.assert_array_equal(sums, X.sum(0))
