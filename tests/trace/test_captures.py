"""The NumPy arrays that a program uses beside its arguments."""

import operator
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tpusim
from tests.graphs import evaluated, graph_of
from tpusim import kernels, nn
from tpusim import lang as tl

X = np.float32([1, 2, 3])

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def masked_in_turn(x):
    mask, total = np.zeros(3, np.float32), 0
    for i in range(3):
        mask[:], mask[i] = 0, 1
        total = total + x * mask
    return total


def test_an_array_is_read_when_it_is_used():
    def body(x_ref, out):
        out[...] = masked_in_turn(x_ref[...])

    for program in (masked_in_turn, tl.kernel(body, X)):
        assert tpusim.run(program, X).output.tolist() == [1, 2, 3]


def test_a_kernels_operand_is_read_when_it_is_used():
    def fn(x):
        w = np.eye(3, dtype=np.float32)
        first = kernels.matmul(x, w)
        w *= 2
        return first, kernels.matmul(x, w)

    np.testing.assert_array_equal(tpusim.run(fn, X[None]).output, [[X], [2 * X]])


def test_an_array_that_is_used_again_unchanged_is_copied_once():
    w = np.float32([3, 1, 2])
    first, second = (op for op in graph_of(lambda x: x * w + w, X).ops if op.opcode == "literal")
    assert first.array is second.array is not w


def add_to(total, x):
    total += x


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_traced_values_reach_every_name_of_a_numpy_array(dtype):
    ws = [np.ones(3, dtype), np.zeros(3, dtype)]

    def fn(x):
        for w in ws * 2:
            w -= x
        add_to(ws[0], x)
        buffer = np.full(3, -1, f"i{np.dtype(dtype).itemsize}").view(
            dtype
        )  # np.empty may hold NaNs
        np.multiply(x, x, out=buffer)
        return *ws, buffer, x + ws[1]

    np.testing.assert_array_equal(evaluated(fn, X), [1 - X, -2 * X, X * X, -X])
    np.testing.assert_array_equal(ws, [[1] * 3, [0] * 3])


@pytest.mark.parametrize("update", [add_to, operator.iadd, lambda a, x: np.add(a, x, out=a)])
def test_an_update_means_the_same_however_it_is_written(update):
    def fn(x):
        update(total := np.ones(3, np.float32), x)
        return x * total

    np.testing.assert_array_equal(evaluated(fn, X), fn(X))


def test_an_array_with_one_name_is_simply_replaced():
    def fn(x):
        total, count = np.zeros(3), np.zeros(3, int)
        total += x
        count += x > 1
        return np.where(count, total, np.full(3, np.nan)) * np.arange(3)

    np.testing.assert_array_equal(evaluated(fn, X), [np.nan, 2, 6])


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32])
@pytest.mark.parametrize(
    "use",
    [
        lambda t: t / 2,
        lambda t: t[:1],
        lambda t: t.max() > 0,
        lambda t: int(t.argmax()),
        lambda t: np.nan_to_num(t),
        lambda t: np.where(t, 1, 2),
        lambda t: t.fill(0),
        lambda t: add_to(t, 1),
        lambda t: t.base.sum(),
    ],
)
def test_numpy_alone_cannot_compute_on_traced_values(dtype, use):
    total = np.zeros(6, dtype).reshape(2, 3)

    def fn(x):
        add_to(total, x > 1)
        return x + use(total)

    with pytest.raises(tpusim.Error, match=r"test_captures.py:\d+: .* given traced values at test"):
        evaluated(fn, X)
    total += 1
    np.testing.assert_array_equal(total.base, np.ones(6, dtype), strict=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("use", [lambda v: v, lambda v: v * 2, lambda v: add_to(v, 1) or 0])
@pytest.mark.filterwarnings("ignore:invalid value")
def test_an_earlier_view_cannot_compute_on_traced_values(dtype, use):
    def fn(x):
        top = (total := np.zeros(3, dtype))[:1]
        add_to(total, x)
        return x + use(top) + total

    with pytest.raises(tpusim.Error, match="given traced values"):
        evaluated(fn, X)


def test_other_arrays_are_not_suspected():
    def fn(x):
        (rows := list(np.zeros((2, 3))))[0] += x
        add_to(rows[1], x * 2)
        steps = np.linspace(0, 1, 3)
        steps += x
        return np.where(np.array([True, False, True]), steps + rows[0] + rows[1], float("nan"))

    np.testing.assert_array_equal(evaluated(fn, X), fn(X))


def test_a_loop_cannot_change_a_numpy_array():
    def fn(x):
        total = np.zeros(3)
        nn.fori_loop(0, 2, lambda i, _: add_to(total, x), None)
        return x + total

    with pytest.warns(UserWarning, match="does not outlast a branch or a loop"):
        evaluated(fn, X)


def test_numpy_is_left_as_it_was_by_traces_in_threads_and_by_errors():
    eye, labels = np.eye, np.int32([2, 0])
    with ThreadPoolExecutor(4) as pool:
        hot = list(pool.map(lambda n: evaluated(lambda i: np.eye(n)[i], labels), range(3, 40)))
    with pytest.raises(tpusim.Error):
        evaluated(lambda i: np.eye(3)[i].flat, labels)
    assert np.eye is eye
    assert all(np.array_equal(x, eye(n)[labels]) for n, x in enumerate(hot, 3))


def test_a_function_of_another_library_is_not_taken_for_numpys():
    special = pytest.importorskip("scipy.special")
    np.testing.assert_allclose(evaluated(special.erf, X), special.erf(X), rtol=1e-6)
    with pytest.raises(tpusim.Error, match=r"scipy\.special\.expit is not available"):
        evaluated(special.expit, X)


def test_print_options_do_not_confuse_two_kernels():
    def scaled(by):
        def body(x_ref, out):
            out[...] = x_ref[...] * by

        return tpusim.run(tl.kernel(body, X), X).output[0]

    with np.printoptions(legacy="1.13", precision=2), warnings.catch_warnings(action="ignore"):
        assert [scaled(1 + n * 2**-23) for n in (1, 2)] == [1 + 2**-23, 1 + 2**-22]
