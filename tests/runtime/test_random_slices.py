"""Random programs with collectives, against the same steps on every chip's array in NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tpusim
from tests.runtime.sharded_programs import (
    all_gather,
    axis_index,
    psum,
    psum_scatter,
    shift,
    whole_numbers,
)
from tpusim import Shape, nn, pod

MESH = {"a": 2, "b": 2}
PLACES = dict(zip(MESH, np.indices((2, 2, 1, 1)), strict=False))
SWAP = np.roll(np.eye(128, dtype=np.float32), 1, 0)
X = whole_numbers(2, 2, 8, 128)


def with_row(x, row):
    x = x.copy()
    x[..., 0, :] = row[..., 1, :]
    return x


def total(x, axis):
    return np.broadcast_to(x.sum(list(MESH).index(axis), keepdims=True), x.shape)


def rolled(x, axis):
    return np.roll(x, 1, list(MESH).index(axis))


def other(axis):
    return "ab".replace(axis, "")


# Each step, on one chip's arrays and on all of theirs. The remainders keep sums exact.
STEPS = {
    "add": (lambda x, y, _: (x + y) % 7,) * 2,
    "dot": (lambda x, y, _: x @ SWAP,) * 2,
    "update": (lambda x, y, _: with_row(x, y),) * 2,
    "sum": (lambda x, y, a: psum(x, a) % 5, lambda x, y, a: total(x, a) % 5),
    "shift": (lambda x, y, a: shift(x, a), lambda x, y, a: rolled(x, a)),
    "scatter": (
        lambda x, y, a: all_gather(psum_scatter(x, a), a) % 5,
        lambda x, y, a: total(x, a) % 5,
    ),
    "branch": (
        lambda x, y, a: nn.cond(axis_index(a) == 1, lambda: shift(x @ SWAP, other(a)), lambda: y),
        lambda x, y, a: np.where(PLACES[a] == 1, rolled(x @ SWAP, other(a)), y),
    ),
    "loop": (
        lambda x, y, a: nn.fori_loop(
            0, 1 + axis_index(a), lambda _, z: shift(with_row(z, y), other(a)), x
        ),
        lambda x, y, a: np.where(
            PLACES[a] == 1,
            rolled(with_row(once := rolled(with_row(x, y), other(a)), y), other(a)),
            once,
        ),
    ),
}

PROGRAMS = st.lists(
    st.tuples(
        st.sampled_from(list(STEPS)), st.integers(1, 3), st.integers(1, 3), st.sampled_from("ab")
    ),
    min_size=2,
    max_size=7,
)


def evaluate(steps, side, x):
    arrays = [x, x + 1, x * 2]
    for name, first, second, axis in steps:
        arrays.append(STEPS[name][side](arrays[-first], arrays[-second], axis))
    return arrays[-3:]


def check(steps, engine="fast", **options):
    def program(x):
        return [y[None, None] for y in evaluate(steps, 0, x[0, 0])]

    sharded = pod.per_chip(program, ["a,b"], ["a,b"] * 3, mesh=MESH)
    result = tpusim.run(sharded, mine := X.copy(), topology=4, engine=engine, **options)
    assert np.array_equal(result.output, evaluate(steps, 1, X)) and np.array_equal(mine, X)
    timed = tpusim.run(sharded, Shape(X.shape, "f32"), topology=4, **options)
    assert timed.to_dict() | {"engine": engine} == result.to_dict()
    assert result.cycles == sum(result.breakdown.values()) == sum(x.cycles for x in result.ops)


def test_values_are_numpys_and_shapes_take_the_same_time():
    check([("branch", 3, 1, "a"), ("loop", 1, 2, "b")])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*donated buffers")
@settings(max_examples=30)
@given(
    PROGRAMS,
    st.sampled_from(["fast", "stepped"]),
    st.sampled_from(["v5e", "v5p"]),
    st.sampled_from([False, "xla", "full"]),
    st.sampled_from([(), 0]),
)
def test_so_on_either_engine_with_any_options(steps, engine, chip, fuse, donate):
    check(steps, engine, chip=chip, fuse=fuse, donate=donate)
