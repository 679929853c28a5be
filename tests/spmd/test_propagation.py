"""Programs that are sharded by constraints: their values, and the collectives that they get."""

import re
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tpusim
from tests.graphs import evaluated, listed
from tests.pod.test_partitioning import MESH, PROGRAMS, STATEMENTS, W, X, specs_for
from tests.spmd import lockstep, transformer
from tests.spmd.jax_programs import assert_same, jax
from tpusim import nn, pod


def constrained(x, spec):
    return x if spec is None else pod.constrain(x, spec, mesh=MESH)


@pytest.mark.slow
@pytest.mark.parametrize("name", PROGRAMS)
@settings(max_examples=15)
@given(data=st.data())
def test_every_sharding_gives_the_unsharded_result(name, data):
    fn, *args = PROGRAMS[name]
    expected = listed(evaluated(fn, *args))
    ins, outs = (
        [data.draw(st.none() | specs_for(*x.shape)) for x in xs] for xs in (args, expected)
    )

    def program(*xs):
        return list(map(constrained, listed(fn(*map(constrained, xs, ins))), outs))

    assert_same(lockstep.run(program, *args), expected)


ROWS = np.arange(8)
MORE = [
    lambda x, y: np.take_along_axis(x, (y % 8).astype(np.int32), 1),
    lambda x, y: nn.scatter_add(np.zeros_like(x), (x[:, 0] % 8).astype(np.int32), y),
    lambda x, y: nn.scatter_add(x, ROWS, y),
    lambda x, y: x * (ROWS[:, None] > ROWS) + W,
    lambda x, y: (x @ y) * y.max(),
    lambda x, y: pod.per_chip(np.matmul, ["a,b", "b,c"], ["a,c"], summed="b", mesh=MESH)(x, y),
    lambda x, y: pod.per_chip(np.add, ["q,p", "q,p"], ["q,p"], mesh={"p": 2, "q": 4})(x, y),
]
AROUND = [
    lambda f, x, y: f(x, y),
    lambda f, x, y: nn.fori_loop(0, 2, lambda i, h: np.floor(np.clip(f(h, y), -4, 4)), x),
    lambda f, x, y: nn.cond(x.sum() > y.sum(), lambda: f(x, y), lambda: f(y, x) + 1),
]
PICKS, SPECS = st.integers(0, 9), st.none() | specs_for(8, 8)
LINES = st.tuples(st.sampled_from(AROUND), st.sampled_from(STATEMENTS + MORE), PICKS, PICKS, SPECS)


def check_a_random_program(lines, first, second):
    def program(x, w):
        values = constrained(x, first), constrained(w, second)
        for around, statement, left, right, spec in lines:
            result = around(statement, values[left % len(values)], values[right % len(values)])
            values += (np.floor(np.clip(constrained(result, spec), -4, 4)),)
        return values[-2:]

    assert_same(lockstep.run(program, X, W), evaluated(program, X, W))


RANDOM = given(st.lists(LINES, min_size=1, max_size=5), SPECS, SPECS)
test_random_programs = settings(max_examples=20)(RANDOM(check_a_random_program))


@pytest.mark.slow
@settings(max_examples=200)
@RANDOM
def test_many_random_programs(lines, first, second):
    check_a_random_program(lines, first, second)


def trained(fsdp, model):
    return transformer.train, transformer.weights(fsdp, model), transformer.tokens()


# A layer has seven weights. Each loop over the layers counts once.
@pytest.mark.parametrize(
    ("fsdp", "model", "expected"),
    [
        (None, None, {"all_reduce data": 7 + 1}),
        # Two in each pass through a layer, two for the table and three for the softmax.
        (None, "model", {"all_reduce data": 7 + 1, "all_reduce model": 4 + 2 + 3}),
        # Each pass gathers each weight. The lookup gathers the ids, and sends their rows back.
        ("data", None, {"all_gather data": 14 + 2, "reduce_scatter data": 8, "all_to_all data": 1}),
    ],
)
def test_a_training_step_gets_the_usual_collectives(fsdp, model, expected):
    fn, *args = trained(fsdp, model)
    assert lockstep.collectives(tpusim.from_jax(fn), *args) == expected


@pytest.mark.slow
@pytest.mark.parametrize("fsdp", [None, "data"])
@pytest.mark.parametrize("model", [None, "model"])
def test_a_training_step_matches_xla_with_no_more_collectives(fsdp, model):
    fn, *args = trained(fsdp, model)
    compiled, program = jax.jit(fn).lower(*args).compile(), tpusim.from_jax(fn)
    assert_same(lockstep.run(program, *args), compiled(*args))
    theirs, ours = Counter(), Counter()
    for types, kind in re.findall(r"= (.*?) all-(reduce|gather|to-all)\(", compiled.as_text()):
        theirs[kind] += types.count("[")
    for name, count in lockstep.collectives(program, *args).items():
        # On a CPU, XLA runs a reduce-scatter as an all-reduce.
        ours[re.search("reduce|gather|to.all|permute", name)[0].replace("_", "-")] += count
    assert ours <= theirs
