"""The partitioner on its own: NumPy runs each chip's segments, and the whole graph beside them."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tpusim
from tests.graphs import evaluated, listed
from tpusim import nn, pod
from tpusim.ir.evaluator import evaluate
from tpusim.pod.sharded import sharded_run
from tpusim.pod.sharded.shard_executor import Cost

MESH = {"a": 2, "b": 2, "c": 2}
DOT_SECONDS = 5e-6  # about what a small collective takes


@pytest.fixture(autouse=True, scope="module")
def numpy_for_a_chip():
    def runner(options, region, args):
        dots = sum(op.opcode == "dot_general" for op in region.ops)
        return evaluate(region, args), Cost(DOT_SECONDS * dots)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sharded_run, "_run_segment", runner)
        yield


def whole_numbers(*shape, low=-3, high=4, dtype=np.float32):
    """Their sums are exact in any order."""
    return np.random.default_rng(shape).integers(low, high, shape).astype(dtype)


def checked(fn, *args, mesh=MESH, **options):
    result = pod.run(fn, *args, mesh=mesh, **options)
    for ours, theirs in zip(listed(result.output), listed(evaluated(fn, *args)), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        np.testing.assert_allclose(ours.astype(float), theirs.astype(float), 1e-4, 1e-4)
    return result


def sent(result):
    return [(each["op"], "+".join(each["axes"])) for each in result.collectives]


def specs_for(*shape):
    def spec(order, dims):
        axes = [() for _ in shape]
        for axis, dim in zip(order, dims, strict=True):
            if dim >= 0 and shape[dim] % 2 ** (len(axes[dim]) + 1) == 0:
                axes[dim] += (axis,)
        return axes

    dims = st.lists(st.integers(-1, len(shape) - 1), min_size=3, max_size=3)
    return st.builds(spec, st.permutations("abc"), dims)


X, W, CUBE = whole_numbers(8, 8), whole_numbers(8, 8, low=-2, high=3), whole_numbers(4, 8, 4)
IDS = whole_numbers(8, low=-2, high=11, dtype=np.int32)
PROGRAMS = {
    "reshard": (lambda x: x, CUBE),
    "einsum": (lambda x, y: np.einsum("bik,bjk->jbi", x, y), CUBE, CUBE[::-1]),
    "reshape": (lambda x: x.reshape(2, 4, 1, 16).reshape(16, 8).T.reshape(-1), CUBE),
    "ragged reshape": (lambda x: x.reshape(4, 6) + 1, whole_numbers(6, 4)),
    "reductions": (
        lambda x: (x.max(0), x.min((1, 2)), x.prod(2), x.argmax(1), (x > 2).any()),
        CUBE,
    ),
    "slices": (lambda x, w: np.pad(np.concatenate([x[::-1], w[1:5]]), ((0, 0), (1, 3))), X, W),
    "dynamic": (lambda x, w, i: nn.dynamic_update_slice(x, w[i[0]][None], [i[1], 5]), X, W, IDS),
    "one element": (lambda x, i: nn.dynamic_slice(x > 0, [i[0], i[1]], (1, 1)), X, IDS),
    "attention": (lambda q, k: nn.attention(q, k[:2], k[2:], causal=True), CUBE, CUBE[::-1]),
    "norm": (lambda x, w: nn.layer_norm(x, w[0]) * np.arange(8.0), X, W),
    "embedding": (lambda x, ids: (nn.embedding(x, ids), nn.embedding(x > 0, ids)), X, IDS),
    "labels": (lambda x, ids: np.take_along_axis(x, ids[:, None], 1), X, IDS),
    "scatter": (nn.scatter_add, X, IDS, W),
    "conv": (
        lambda x, w: nn.max_pool(nn.conv(x, w), 2),
        whole_numbers(4, 4, 4, 4),
        whole_numbers(2, 2, 4, 8),
    ),
    "branch": (lambda x, w: nn.cond(x.sum() > 0, lambda: x @ w, lambda: x - w), X, W),
    "loop": (lambda x, w: nn.fori_loop(0, 2, lambda i, h: h @ w + i, x), X, W),
    "while": (lambda x, w: nn.while_loop(lambda h: h.sum() < 99, lambda h: h + abs(w), x), X, W),
}


@pytest.mark.parametrize("name", PROGRAMS)
@settings(max_examples=12)
@given(data=st.data())
def test_every_sharding_gives_the_unsharded_result(name, data):
    fn, *args = PROGRAMS[name]
    specs = [data.draw(specs_for(*x.shape)) for x in args]
    outs = [data.draw(st.none() | specs_for(*x.shape)) for x in listed(evaluated(fn, *args))]
    checked(fn, *args, specs=specs, out_specs=outs)


STATEMENTS = [
    lambda x, y: x @ y,
    lambda x, y: x.T @ y * 2,
    lambda x, y: x @ y - y @ x,
    lambda x, y: 1 / 4 * (x @ y) / 2 + y,
    lambda x, y: (x @ y) * (y @ x),
    lambda x, y: np.maximum(x, y.T),
    lambda x, y: (x @ y).max(0) + y,
    lambda x, y: (x @ y).sum(1, keepdims=True) - y,
    lambda x, y: x.max(0) * 3 + y.max(1) - x,
    lambda x, y: x.reshape(2, 32).T.reshape(8, 8) + y,
    lambda x, y: np.where(x > y, x, np.roll(y, 1, 0)),
]
PICKS = st.integers(0, 9)
LINES = st.tuples(st.sampled_from(STATEMENTS), PICKS, PICKS, st.none() | specs_for(8, 8))


@settings(max_examples=60)
@given(st.lists(LINES, max_size=5), specs_for(8, 8), specs_for(8, 8))
def test_random_programs_give_the_unsharded_result(lines, first, second):
    def program(*values):
        for statement, left, right, spec in lines:
            result = statement(values[left % len(values)], values[right % len(values)])
            result = result if spec is None else pod.constrain(result, spec)
            values += (np.floor(np.clip(result, -4, 4)),)
        return values[-2:]

    checked(program, X, W, specs=[first, second])


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ("a,_", "_,_", [("all_gather", "a")]),
        ("a+b,_", "a,_", [("all_gather", "b")]),
        ("a+b,_", "_,a+b", [("all_to_all", "a+b")]),
        ("a,_", "a+b,c", []),
    ],
)
def test_resharding_takes_the_one_collective_that_it_needs(before, after, expected):
    assert sent(checked(lambda x: x, X, specs=[before], out_specs=[after])) == expected


def mlp(x, up, down):
    return np.maximum(x @ up, 0) @ down


def train(x, *weights):
    inputs = [x]
    for w in weights:
        inputs.append(inputs[-1] @ w)
    gradient, updated = inputs.pop(), []
    for w in reversed(weights):
        updated.insert(0, w - 0.5 * (inputs.pop().T @ gradient))
        gradient = gradient @ w.T
    return updated


def test_tensor_parallelism_needs_one_sum():
    result = checked(mlp, X, W, W, specs=["a", "_,b", "b"])
    assert (sent(result), result.out_specs) == ([("all_reduce", "b")], ["a,_"])
    assert result.collectives[0]["bytes"] == X.nbytes // 2
    assert result.collectives[0]["source"].startswith("test_partitioning.py:")


def test_data_parallelism_sums_each_gradient_behind_the_backward_pass():
    result = checked(train, X, W, W, W, specs=["a", None, None, None])
    assert sent(result) == [("all_reduce", "a")] * 3
    links = sum(each["seconds"] for each in result.collectives)
    assert result.breakdown["communication"] == pytest.approx(links / 3)  # the last one


def test_fully_sharded_weights_are_gathered_ahead_and_their_gradients_scattered():
    run = {"mesh": {"a": 2}, "specs": ["a"] * 4, "out_specs": ["a"] * 3}
    result, serial = (checked(train, X, W, W, W, overlap=on, **run) for on in (True, False))
    assert sorted(sent(result)) == [("all_gather", "a")] * 5 + [("reduce_scatter", "a")] * 3
    links = sum(each["seconds"] for each in serial.collectives)
    assert serial.breakdown["communication"] == pytest.approx(links)
    assert result.breakdown["communication"] < links / 2


def test_experts_get_their_tokens_by_all_to_all():
    def experts(routed, w):
        return pod.constrain(np.einsum("gec,ecd->ged", routed, w), "a")

    result = checked(experts, CUBE, whole_numbers(8, 4, 4), specs=["a", "a"])
    assert sent(result) == [("all_to_all", "a")] * 2


@pytest.mark.parametrize(
    ("table", "expected"),
    [("a", ["all_gather", "reduce_scatter"]), ("_,a", ["all_gather", "all_to_all"]), (None, [])],
)
def test_a_table_stays_where_it_is(table, expected):
    run = {"specs": [table, "a"], "out_specs": ["a"]}
    result = checked(nn.embedding, whole_numbers(4096, 4), IDS * 400, **run)
    assert [op for op, _ in sent(result)] == expected
    assert all(each["bytes"] <= 8 * 4 * 4 for each in result.collectives)


def test_a_sum_that_ends_in_bf16_is_sent_in_bf16():
    result = checked(lambda x, w: (x @ w).astype("bf16"), X, W, specs=["_,a", "a"])
    assert [each["bytes"] for each in result.collectives] == [X.size * 2]


def test_an_op_with_no_rule_is_reported():
    assert "loop at" in checked(*PROGRAMS["while"], specs=["a", None]).unsharded[0]
    assert not checked(*PROGRAMS["loop"], specs=["a", None]).collectives


def piped(microbatches, axis="a"):
    def program(x, ws, bias):
        def layer(h, w):
            return np.clip(h @ w + bias, -3, 3)

        return pod.pipeline(layer, x, ws, axis=axis, microbatches=microbatches)

    return program


@settings(max_examples=15)
@given(specs_for(16, 8), specs_for(4, 8, 8), specs_for(8), st.sampled_from([1, 2, 4]))
def test_a_pipeline_composes_with_any_sharding(x, ws, bias, microbatches):
    args = whole_numbers(16, 8), whole_numbers(4, 8, 8), whole_numbers(8)
    checked(piped(microbatches), *args, specs=[x, ws, bias])


@pytest.mark.parametrize("microbatches", [1, 2, 8])
def test_the_bubble_is_what_filling_the_pipeline_costs(microbatches):
    args = X, whole_numbers(4, 8, 8), W[0]
    result = checked(piped(microbatches), *args, mesh={"a": 4}, specs=[None, "a", None])
    share = result.breakdown["bubble"] / (result.breakdown["bubble"] + result.breakdown["compute"])
    assert share == pytest.approx(3 / (microbatches + 3))
    for stage in range(4):
        own = [s for s in result.spans() if s.group == f"stage {stage}" and s.end > s.start]
        kinds = [span.kind for span in own if span.track == "compute"]
        assert kinds == ["idle"] * stage + ["compute"] * microbatches + ["idle"] * (3 - stage)


def test_annotations_keep_their_unsharded_meaning_on_arrays():
    program = pod.per_chip(piped(2), ["a", None, None], ["a"])
    expected = np.clip(np.clip(X @ W + 1, -3, 3) @ W + 1, -3, 3)
    np.testing.assert_array_equal(pod.constrain(program(X, np.stack([W, W]), 1), "a"), expected)


@pytest.mark.parametrize(
    ("fn", "options", "cause"),
    [
        (np.add, {"mesh": 4}, "names to their chips"),
        (np.add, {"mesh": {"a": 0}}, "whole number"),
        (np.add, {"mesh": {"a": 3}, "specs": ["a", None]}, "3 chips of a do not divide"),
        (np.add, {"specs": ["a"]}, "one spec for each input, 2 in all"),
        (np.add, {"specs": ["aa", None]}, "did you mean 'a'"),
        (np.add, {"specs": ["a,a", None]}, "repeats an axis"),
        (np.add, {"specs": ["_,_,a", None]}, "too long"),
        (np.add, {"specs": [3, None]}, "such as"),
        (np.add, {"topology": "4x4"}, "multiply to that"),
        (np.add, {"mesh": {"a": 512}, "chip": "v4"}, "at most 256 chips"),
        (lambda x, w: None, {}, "must return arrays"),
        (lambda x, w: pod.constrain(x, "d"), {}, r"test_partitioning.py:\d+: .* not there"),
        (lambda x, w: pod.pipeline(np.add, x, w, axis="a", microbatches=3), {}, "divides the"),
        (
            lambda x, w: pod.pipeline(np.add, x, w, axis="a", microbatches=8),
            {"specs": ["b", None]},
            "4 rows",
        ),
        (lambda x, w: pod.pipeline(np.matmul, x, w, axis="a"), {}, "must keep its type"),
        (pod.per_chip(np.add, ["a", "a"], ["a"], summed="a"), {}, "both summed"),
    ],
)
def test_bad_input_is_named(fn, options, cause):
    with pytest.raises(tpusim.Error, match=cause):
        pod.run(fn, X, W, **{"mesh": MESH} | options)
