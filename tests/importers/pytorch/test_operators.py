"""Each operator gives what PyTorch gives. A family shares one export, which is the slow part."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import tpusim
from tpusim.importers.pytorch.trees import flatten_tree
from tpusim.ir.evaluator import evaluate
from tpusim.runtime.options import check_options
from tpusim.trace.arguments import admit_arguments, flat_program
from tpusim.trace.graph_tracer import trace

torch.manual_seed(0)
X, Y = torch.randn(2, 4, 6, 8), torch.randn(2, 4, 6, 8)
X[0, 0, 0, :4] = torch.tensor([0.5, 0.5, -1.5, 2.5])  # ties, for sorts and for rounding
IDS = torch.randint(0, 6, (2, 4, 6, 8))
ROW = torch.tensor([3, 0, 3, 5])


def written(x, index, values, **options):
    return x.clone().index_put_(index, values, **options)


def rotated(x, angles):
    pairs = torch.view_as_complex(x.reshape(2, 4, 6, 4, 2))
    turns = torch.polar(torch.ones(6, 4), angles[0, 0, :, :4])
    return torch.view_as_real(pairs * turns[None, None]).flatten(3)


FAMILIES = {
    "arithmetic": lambda x, y, ids, row: [
        torch.add(x, ids, alpha=2.5),
        torch.div(ids - 3, 2, rounding_mode="floor"),
        torch.div(ids - 3, 2, rounding_mode="trunc"),
        ids / 4,
        (ids - 3) % 4,
        torch.fmod(x, 0.7),
        x**3,
        2**x,
        x.abs() ** -0.5,
        x.round(),
        x.clamp(y - 1, y + 1),
        ids.clamp(2, torch.iinfo(torch.int64).max),
        (x * 3).to(torch.int8),
        torch.logical_xor(ids, x > 0),
        (ids << 2) >> 1,
        (x / 0 * 0).sign(),
        F.gelu(x),
        F.gelu(x, approximate="tanh"),
        F.softplus(x) + F.elu(x) + F.hardswish(x) + F.leaky_relu(x, 0.2),
        x.masked_fill(ids > 2, -torch.inf),
    ],
    "movement": lambda x, y, ids, row: [
        x[:, 1:, ::2, -3:].transpose(1, 3),
        torch.cat([x[:, :0], x, ids], 1),
        x.split([1, 5], 2)[1].repeat(1, 2, 1, 1),
        F.pad(x, (1, -2, 0, 3), value=7),
        F.pad(x, (2, 1, 1, 0), "reflect"),
        x.roll(2, -1).flip(1).tril(1),
        x.unfold(3, 3, 2),
        x.diagonal(1, 2, 3),
        x.as_strided((3, 4), (5, 2), 1),
        x.view(torch.int32),
        F.pixel_shuffle(x, 2),
        rotated(x, y),
    ],
    "indexing": lambda x, y, ids, row: [
        F.embedding(ids, y[0, 0]),
        x[:, :, row - 2],
        x[row % 2, :, row],
        x.gather(2, ids[:, :2, :3]),
        x.scatter_add(3, ids, y),
        x.scatter_reduce(2, ids, y, "amax", include_self=False),
        x.scatter_reduce(2, ids, y, "mean"),
        written(x, (row % 2, row % 4), y[0], accumulate=True),
        written(x, (ids > 2,), torch.tensor(1.0)),
        x.index_copy(2, row[1:], y[:, :, :3]),
        x.masked_scatter(ids > 2, y),
        x.slice_scatter(y[:, :2], 1, 1, 3),
        F.one_hot(row, 6),
        F.embedding_bag(ids[0, 0], y[0, 0], mode="mean"),
        torch.bucketize(x, torch.tensor([-1, 0.5, 2]), right=True),
        torch.histc(x, 5, -1, 2),
        torch.repeat_interleave(y[0, 0, :3], torch.tensor([2, 0, 3]), 0, output_size=5),
    ],
    "reductions": lambda x, y, ids, row: [
        x.sum((0, 2)),
        (ids > 2).sum(),
        x.var(1),
        torch.var_mean(x, -1, correction=0),
        x.max(2),
        ids.argmin(),
        (ids > 4).any(1),
        x.norm(dim=-1),
        x.cumsum(2),
        ids.cummax(3),
        x.logsumexp(1),
        x.log_softmax(2),
        x.topk(3, 2, largest=False),
        ids[0, 0].sort(stable=True, descending=True),
        ids[0, 0].flatten().sort(stable=True),
        x[0, 0, 0].sort(stable=True, descending=True),
        y.median(2),
        torch.cdist(x[0], y[0]),
        F.cross_entropy(x[0, 0], ids[0, 0, :, 0], ignore_index=3),
    ],
    "normalisations": lambda x, y, ids, row: [
        F.layer_norm(x, (6, 8), y[0, 0], y[0, 1]),
        F.rms_norm(x, (8,), y[0, 0, 0]),
        F.group_norm(x, 2, y[0, :, 0, 0], y[1, :, 0, 0]),
        F.batch_norm(x, y[0, :, 0, 0], y[1, :, 0, 0].abs(), y[0, :, 1, 0]),
        F.batch_norm(x, None, None, training=True),
        F.instance_norm(x),
    ],
    "products": lambda x, y, ids, row: [
        F.linear(x, y[0, 0], y[0, 0, :, 0]),
        x @ y[0].mT,
        x[0, 0, 0] @ y.mT,
        torch.addmm(y[0, 0, :, :6], x[0, 0], y[0, 0].T, beta=0.5, alpha=2),
        torch.einsum("abcd,abed->ace", x, y),
        F.scaled_dot_product_attention(x, y, y, is_causal=True, scale=0.3),
        F.scaled_dot_product_attention(x, y[:, :2], y[:, 2:], enable_gqa=True),
        F.scaled_dot_product_attention(x, y, y, ids[..., :6] > 4),  # some queries see no key
        F.scaled_dot_product_attention(x, y, y, y[0, 0, :, :6]),
    ],
    "windows": lambda x, y, ids, row: [
        F.conv2d(x, y[:, :, :3, :2], y[:, 0, 0, 0], (2, 1), (1, 0), (1, 2)),
        F.conv1d(x[0], y[0, :, :3, :3], padding="same", groups=2),
        F.conv_transpose2d(x, y[0, :, :3, :6].reshape(4, 3, 2, 3), None, 2, 1, 1, groups=2),
        F.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True),
        F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
        F.adaptive_avg_pool2d(x, (3, 5)),
        F.adaptive_max_pool2d(x, (4, 2)),
        F.interpolate(x, scale_factor=2),
        F.interpolate(x, (5, 11), mode="nearest-exact"),
        F.interpolate(x, scale_factor=1.5, mode="bicubic", align_corners=True),
        F.interpolate(x, (4, 3), mode="bilinear", antialias=True),
    ],
}


def assert_close(found, wanted, tolerance=1e-5):
    pairs = zip(flatten_tree(found)[0], flatten_tree(wanted)[0], strict=True)
    for number, (ours, theirs) in enumerate(pairs):
        assert ours.shape == theirs.shape, number
        ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
        np.testing.assert_allclose(ours, theirs, tolerance, tolerance, err_msg=f"result {number}")


@pytest.mark.parametrize("family", FAMILIES)
def test_the_graph_computes_what_pytorch_does(family):
    program, args = flat_program(tpusim.from_torch(FAMILIES[family]), (X, Y, IDS, ROW))
    arrays = admit_arguments(args)
    region, rebuild = trace(program, arrays, check_options().target)
    assert_close(rebuild(evaluate(region, arrays)), FAMILIES[family](X, Y, IDS, ROW))


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_the_machine_computes_what_pytorch_does(family):
    found = tpusim.run(tpusim.from_torch(FAMILIES[family]), X, Y, IDS, ROW, precision="highest")
    assert_close(found.output, FAMILIES[family](X, Y, IDS, ROW), 2e-5)


def test_bf16_rounds_where_pytorch_rounds():
    def function(x, y):
        return [x * 0.1 + y, F.silu(x), x / 3, F.layer_norm(x, (8,)), x.sum(-1)]

    x, y = X.bfloat16(), Y.bfloat16()
    found = tpusim.run(tpusim.from_torch(function), x, y).output
    assert {str(array.dtype) for array in found} == {"bfloat16"}
    assert_close(found, function(x, y), 0)


@pytest.mark.parametrize("is_turned", [False, True])
def test_a_grouped_matmul_is_a_ragged_dot(is_turned):
    def experts(x, w, ends):
        return F.grouped_mm(x, w.mT if is_turned else w, offs=ends.int())

    x, w = X.reshape(-1, 8).bfloat16(), torch.randn(4, 8, 8).bfloat16()
    ends = torch.tensor([5, 5, 30, 48])
    result = tpusim.run(tpusim.from_torch(experts), x, w, ends)
    assert_close(result.output, experts(x, w, ends), 1e-2)
    assert result.flops == 2 * 48 * 8 * 8


@pytest.mark.slow
def test_branches_and_loops_follow_the_values():
    def function(x):
        side = torch.cond(x.sum() > 0, lambda x: x * 2, lambda x: x - 1, (x,))
        start = torch.tensor(0), side.abs()
        return torch.while_loop(lambda _, y: y.max() < 50, lambda n, y: (n + 1, y * 2), start)

    program = tpusim.from_torch(function)
    for x, steps, factor, shift in (
        (Y[0, 0].abs().clamp(max=1), 5, 2, 0),
        (-torch.ones(6, 8), 5, 1, -1),
    ):
        count, y = tpusim.run(program, x).output
        assert count == steps
        np.testing.assert_array_equal(y, (x * factor + shift).abs() * 2**steps)


def test_random_draws_have_their_distributions_and_a_warning():
    def function(x):
        return F.dropout(x, 0.25), torch.randn_like(x), torch.rand_like(x)

    with pytest.warns(UserWarning) as caught:
        kept, normal, uniform = tpusim.run(tpusim.from_torch(function), torch.ones(128, 128)).output
    assert any("call .eval()" in str(warning.message) for warning in caught)
    assert set(np.unique(kept)) == {0, np.float32(1 / 0.75)}
    found = (kept == 0).mean(), normal.mean(), normal.std(), uniform.mean(), uniform.var()
    np.testing.assert_allclose(found, [0.25, 0, 1, 0.5, 1 / 12], atol=0.02)
    assert abs(np.corrcoef(normal.ravel(), uniform.ravel())[0, 1]) < 0.03
