"""Aliases, views and writes mean what they mean in NumPy."""

import copy
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from ml_dtypes import bfloat16

import tpusim
from tests.graphs import assert_same_bits, evaluated, listed, normal
from tests.random_programs import function_of, inputs_of, programs
from tests.strategies import assert_engines_agree
from tpusim import lang as tl
from tpusim import nn

X = np.float32([[1, 2, 3], [4, 5, 6]])


def assert_as_in_numpy(run, fn, *args):
    with warnings.catch_warnings(action="error"):
        ours = listed(run(fn, *args))
    for x, y in zip(ours, listed(fn(*map(copy.copy, args))), strict=True):
        np.testing.assert_array_equal(x, y, strict=np.asarray(y).itemsize < 8)


def on_the_machine(fn, *args):
    return tpusim.run(fn, *args).output


@settings(max_examples=150)
@given(programs())
def test_any_program(drawn):
    source, shapes = drawn
    assert_as_in_numpy(evaluated, function_of(source), *inputs_of(shapes))


@pytest.mark.slow
@settings(max_examples=30)
@given(programs())
def test_any_program_on_the_machine(drawn):
    source, shapes = drawn
    assert_as_in_numpy(on_the_machine, function_of(source), *inputs_of(shapes))


@settings(max_examples=25)
@given(programs(in_kernel=True))
def test_any_program_in_a_kernel(drawn):
    source, shapes = drawn
    *arrays, k = inputs_of(shapes)
    expected = list(map(np.atleast_1d, function_of(source)(*inputs_of(shapes))))

    def body(k_ref, a_ref, b_ref, *outs):
        found = function_of(source, tl)(a_ref[...], b_ref[...], k_ref[0])
        for out, x in zip(outs, found, strict=True):
            out[...] = x

    kernel = tl.kernel(body, expected, num_scalar_prefetch=1)
    found = assert_engines_agree(kernel, np.int32([k]), *arrays).output
    for x, y in zip(found, expected, strict=True):
        np.testing.assert_array_equal(x, y, strict=True)


def test_a_training_step_updates_its_weights_and_not_the_callers():
    def step(ws, x):
        for w in ws:
            w -= 0.5 * x
        return ws

    ws = [X.copy(), -X]
    np.testing.assert_array_equal(on_the_machine(step, ws, X), [X / 2, -1.5 * X])
    np.testing.assert_array_equal(ws, [X, -X])


def test_an_array_of_no_dimensions_is_updated_and_a_scalar_is_not():
    def step(ws):
        for w in ws:
            w -= 1
        return ws

    assert on_the_machine(step, [np.zeros(()), np.float32(0), np.zeros(1)]) == [-1, 0, -1]


def test_an_update_keeps_the_dtype_and_rounds_once():
    def fn(y, x):
        y += x
        return y

    y, x = normal(8, 128, dtype=bfloat16), normal(8, 128, seed=1)
    assert_same_bits(on_the_machine(fn, y, x), (y.astype(np.float32) + x).astype(bfloat16))

    def body(y_ref, x_ref, out):
        out[...] = fn(y_ref[...], x_ref[...])

    assert_same_bits(on_the_machine(tl.kernel(body, y), y, x), fn(y.copy(), x))


@pytest.mark.parametrize(
    "start",
    [
        lambda x: x[0].copy(),
        lambda x: x.astype(np.int32),
        lambda x: np.broadcast_to(x[0], x.shape),
        lambda x: np.zeros(3, np.float32),
    ],
)
def test_an_update_that_numpy_refuses_makes_a_new_array_and_warns(start):
    def fn(x):
        total = start(x)
        total += x / 2
        return total

    with pytest.warns(UserWarning, match=r"test_mutation.py:\d+: .*x = x \+ y"):
        np.testing.assert_array_equal(evaluated(fn, X), start(X) + X / 2)


def test_accumulating_fractions_into_integers_warns():
    def fn(x):
        np.multiply.at(counts := x.astype(np.int32), [0], 1.5)
        return counts

    with pytest.warns(UserWarning, match="casts the values to int32 first"):
        evaluated(fn, X)


def test_what_a_mask_picks_cannot_be_returned():
    def fn(x):
        picked = x[x > 2]
        return picked * 2

    line = fn.__code__.co_firstlineno + 1
    with pytest.raises(tpusim.Error, match=f"test_mutation.py:{line}: .*depends on the data"):
        on_the_machine(fn, X)


def test_python_copies_are_copies():
    def fn(x):
        y, (z,) = copy.copy(x), copy.deepcopy([x])
        y += 1
        z *= 2
        return x, y, z

    assert_as_in_numpy(evaluated, fn, X)


@pytest.mark.parametrize("unroll", [False, True])
def test_a_loop_carries_copies(unroll):
    def add(i, total):
        total += 1
        return total

    def body(x_ref, out):
        x = x_ref[...]
        out[...] = tl.fori_loop(0, 3, add, x, unroll=unroll) * x

    np.testing.assert_array_equal(on_the_machine(tl.kernel(body, X), X), (X + 3) * X)
    assert_as_in_numpy(evaluated, lambda x: nn.fori_loop(0, 3, add, x) * x, X)


def test_a_reshape_that_numpy_may_or_may_not_copy_is_refused_once_that_matters():
    def fn(x, reads_source):
        y = np.repeat(x.T, [1, 2, 1], 0)  # no miniature shows its order
        flat = y.reshape(-1)
        flat += 1
        return y if reads_source else flat

    assert_as_in_numpy(evaluated, lambda x: fn(x, False), X)
    with pytest.raises(tpusim.Error, match=r"may share its memory.*\.copy\(\)"):
        evaluated(lambda x: fn(x, True), X)


def test_equal_outputs_have_their_own_memory():
    a, b, c = on_the_machine(lambda x: (x + 1, x + 1, (x + 1).reshape(1, 2, 3)), X)
    assert not (np.shares_memory(a, b) or np.shares_memory(a, c) or np.shares_memory(b, c))
