from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings

import tpusim
from tests.graphs import assert_same_bits, graph_of, normal
from tests.random_graphs import function_of, programs, shapes
from tpusim import Shape, kernels, nn
from tpusim.compiler.graph.passes import optimize
from tpusim.ir.evaluator import evaluate

X, W = normal(64, 256), normal(256, 128)


def members(fn, *args, **options):
    return [op.members for op in tpusim.run(fn, *args, **options).ops]


def check_program(lines, shape, chip):
    fn, x = function_of(lines), normal(*shape)
    check = tpusim.validate(fn, x, chip=chip)  # which compares the bits with and without fusion
    assert check.ok, check.worst_op
    stepped = tpusim.run(fn, x, chip=chip, engine="stepped")
    assert_same_bits(stepped.output, check.result.output)
    assert (stepped.cycles, stepped.traffic) == (check.result.cycles, check.result.traffic)


@settings(max_examples=10)
@given(programs(3), shapes)
def test_random_programs_agree_on_both_engines_and_fusion_changes_no_bit(lines, shape):
    check_program(lines, shape, "v5e")


@pytest.mark.slow
@pytest.mark.parametrize("chip", ["v4", "v6e"])
@settings(max_examples=40)
@given(programs(), shapes)
def test_longer_random_programs(chip, lines, shape):
    check_program(lines, shape, chip)


@settings(max_examples=60)
@given(programs(), shapes)
def test_the_passes_keep_a_graphs_meaning(lines, shape):
    region, x = graph_of(function_of(lines), x := normal(*shape)), x
    for ours, theirs in zip(evaluate(optimize(region), [x]), evaluate(region, [x]), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-2, atol=1e-4 * (1 + abs(theirs).max()))


@pytest.mark.parametrize(
    ("fn", "inside"),
    [
        (lambda x, w: np.tanh(x * 2 + 1), "tanh"),
        (lambda x, w: np.exp(x).sum(axis=1), "reduce"),
        (lambda x, w: nn.relu((x * 2) @ w + 1), "dot_general"),
        (lambda x, w: (np.sin(x), np.cos(x)), "cos"),
        (lambda x, w: nn.softmax(x), "exp"),
    ],
    ids=["chain", "into a reduction", "prologue and epilogue", "two outputs", "softmax"],
)
def test_it_is_one_kernel(fn, inside):
    (ops,) = members(fn, X, W)
    assert inside in ops
    assert len(members(fn, X, W, fuse=False)) > 1


def test_a_memory_bound_conv_layer_is_one_kernel_and_twice_as_fast():
    def layer(x, w, *statistics):
        return nn.relu(nn.batch_norm(nn.conv(x, w), *statistics))

    args = Shape((4, 56, 56, 64), "bf16"), Shape((1, 1, 64, 256), "bf16"), *[Shape(256, "f32")] * 4
    fused, apart = (tpusim.run(layer, *args, fuse=fuse) for fuse in (True, False))
    assert (len(fused.kernels), fused.bound) == (1, "hbm_bandwidth")
    assert apart.cycles >= 2 * fused.cycles


@pytest.mark.slow
@pytest.mark.parametrize("chip", ["v4", "v5e", "v6e"])
@pytest.mark.parametrize(
    "sizes", [(1024, 1024, 1024), (8, 4096, 4096), (4096, 512, 2048), (1000, 3000, 700)], ids=str
)
def test_the_compilers_tiles_are_within_five_percent_of_the_tuners(chip, sizes):
    a, b = Shape(sizes[:2], "bf16"), Shape(sizes[1:], "bf16")
    best = tpusim.tune(kernels.matmul, a, b, chip=chip).best
    assert tpusim.run(np.matmul, a, b, chip=chip).cycles <= 1.05 * best.cycles


def test_the_report_has_a_row_for_each_op_and_says_why_two_stay_apart(tmp_path):
    fn = partial(lambda x, w, scale: (nn.relu(x @ w) @ w.T) * scale, scale=2)
    result = tpusim.run(fn, X, W)
    first, second = result.ops
    assert "another product" in first.not_fused
    assert (first.reads, second.reads, second.not_fused) == ((), (0,), "")
    assert first.cycles + second.cycles == result.cycles
    assert first.flops == second.flops == 2 * 64 * 256 * 128
    result.save_html(tmp_path / "run.html")
    assert (tmp_path / "run.html").read_text().count(first.not_fused) == 2  # table and picture
    assert first.not_fused in tpusim.compile(fn, X, W).picture


def test_a_name_stays_text_in_the_picture(tmp_path):
    path = tmp_path / "<script>.graph"
    path.write_text(tpusim.compile(lambda x, w: x @ w @ w.T, X, W).graph)
    picture = tpusim.compile(tpusim.load(path), X, W).picture
    assert "&lt;script&gt;" in picture
    assert "<script>" not in picture


def test_arguments_and_results_may_be_trees():
    def fn(weights, x):
        return {"y": x @ weights["w"] + weights["b"][0], "top": x.argmax(axis=1)}

    tree = {"w": W, "b": [normal(128)]}
    check = tpusim.validate(fn, tree, X, precision="highest")
    assert check.ok
    np.testing.assert_allclose(check.result.output["y"], fn(tree, X)["y"], atol=1e-4)
    assert np.array_equal(check.result.output["top"], X.argmax(axis=1))


def test_a_loop_runs_as_often_as_its_data_says():
    def halve(x):
        return nn.while_loop(lambda c: abs(c[1]).max() > 1, lambda c: (c[0] + 1, c[1] / 2), (0, x))

    turns, small = tpusim.run(halve, X * 10).output
    assert (turns, small.tolist()) == (halve(X * 10)[0], halve(X * 10)[1].tolist())
    with pytest.raises(tpusim.Error, match="only a shape"):
        tpusim.run(halve, Shape(X.shape, "f32"))
