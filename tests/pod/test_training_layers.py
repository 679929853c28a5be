"""The traced layers, with values: their gradients are right, and sharding does not change them."""

from collections import Counter
from functools import partial

import numpy as np
import pytest

import tpusim
from tests.graphs import normal
from tpusim import pod
from tpusim.ir.builder import inline
from tpusim.pod.planner import segment_samples
from tpusim.pod.planner.attention_gradients import Attention
from tpusim.pod.planner.layer_patterns import Block
from tpusim.pod.planner.layer_phases import phases_of
from tpusim.pod.planner.layer_tracer import Setting
from tpusim.pod.planner.remat_policies import policies
from tpusim.pod.planner.sharded_layers import both_passes, sharded_layer, traced
from tpusim.pod.planner.transformer import read_model
from tpusim.pod.sharded.segments import Segment
from tpusim.pod.sharded.shard_executor import run_segment
from tpusim.runtime.options import check_options
from tpusim.spmd.partition_specs import Mesh
from tpusim.trace.tracer import Array

SIZES = dict(num_hidden_layers=1, hidden_size=32, num_attention_heads=4, vocab_size=48)
SIZES |= dict(num_key_value_heads=2, head_dim=8, intermediate_size=64)
EXPERTS = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16)
SEQUENCE, SEQUENCES = 8, 4
ALONE = dict(data=1, fsdp=1, expert=1, tensor=1)
CASES = {
    "head": ("gemma2", "head", dict(fsdp=2, tensor=2), "bf16"),
    "embedding": ("gpt2", "embedding", dict(fsdp=2, tensor=2), "bf16"),
    "llama": ("llama", Block(), dict(data=2, fsdp=2, tensor=2), "bf16"),
    "gemma3": ("gemma3_text", Block(window=3), dict(fsdp=2, tensor=2), "bf16"),
    "gpt2": ("gpt2", Block(), dict(fsdp=2, tensor=2), "bf16"),
    "experts": ("qwen2_moe", Block(has_experts=True), dict(fsdp=2, expert=2, tensor=2), "bf16"),
    "fp8": ("llama", Block(), dict(fsdp=2, tensor=2), "fp8"),
}
QUICK_OR_SLOW = [x if x == "head" else pytest.param(x, marks=pytest.mark.slow) for x in CASES]


def setting(family, sizes, dtype="bf16"):
    config = SIZES | dict(model_type=family, shared_expert_intermediate_size=16)
    model = read_model(config | (EXPERTS if "moe" in family else {}))
    mesh, chip = Mesh(ALONE | sizes), tpusim.chip("v7" if dtype == "fp8" else "v5e")
    replicas = mesh.chips // mesh.sizes["tensor"]
    return Setting(model, chip, mesh, SEQUENCE, SEQUENCES // replicas, dtype)


def routing(given):
    """Choice `j` of token `i` goes to expert `i + j`, however the tokens are sharded."""
    chips, experts = given.mesh.chips, given.model.experts
    tokens = SEQUENCE * SEQUENCES // chips
    order = np.argsort((np.arange(2)[:, None] + np.arange(tokens)).ravel() % experts, stable=True)
    slots = np.tile(np.argsort(order).reshape(2, -1), chips)
    replicas = chips // given.mesh.sizes["tensor"]
    return np.tile(order.reshape(experts, -1), chips).reshape(experts, replicas, -1), slots


def inputs(layer, given):
    routes, found = iter(routing(given) if given.model.experts > 1 else ()), []
    for seed, kind in enumerate(x.type for x in layer.graph.parameters):
        if kind.format.is_float:
            scale = kind.shape[-2] ** -0.5 if seed and kind.ndim in (2, 3) else 1
            array = scale * normal(*kind.shape, seed=seed)
            if kind.ndim == 4:  # cosines, and then sines whose first half is negated
                angles = np.tile(normal(SEQUENCE, kind.shape[-1] // 2), 2).reshape(kind.shape)
                signs = np.repeat([-1, 1], kind.shape[-1] // 2)
                array = np.sin(angles) * signs if found[-1].ndim == 4 else np.cos(angles)
        else:
            array = np.arange(kind.size) * 7 % 48 if kind.ndim == 1 else next(routes)
        found.append(array.astype(kind.dtype))
    return found


def both_ways(kind, given):
    """The layer's inputs and its result's cotangent, and the run that gives the gradients."""
    layer = traced(kind, given)
    forward, backward, _ = both_passes(layer, given)

    def program(*arrays):
        *args, cotangent = (x.value for x in arrays)
        out, *saved = inline(forward, args)
        return [Array(x) for x in (out, *inline(backward, [*args, *saved, cotangent]))]

    out = layer.graph.results[0].type
    args = [*inputs(layer, given), normal(*out.shape, seed=99).astype(out.dtype)]
    tokens = ("data", "fsdp", "expert", *["tensor"] * (kind != "head"))
    options = dict(mesh=given.mesh.sizes, specs=[*layer.specs, [tokens]], chip=given.chip)
    return layer, args, partial(pod.run, program, **options)


def wide(x):
    return np.asarray(x).astype(np.float64)


@pytest.mark.parametrize("case", QUICK_OR_SLOW)
def test_sharding_a_layer_leaves_its_gradients_as_they_were(case):
    family, kind, sizes, dtype = CASES[case]
    whole, sharded = (
        run(*args)
        for _, args, run in (both_ways(kind, setting(family, x, dtype)) for x in ({}, sizes))
    )
    assert {"all_gather", "reduce_scatter"} <= {each["op"] for each in sharded.collectives}
    assert not sharded.unsharded and not whole.collectives
    largest = max(np.linalg.norm(wide(x)) for x in whole.output)
    for ours, expected in zip(map(wide, sharded.output), map(wide, whole.output), strict=True):
        scale = max(np.linalg.norm(expected), largest / 20)  # a key's bias has no gradient
        assert np.linalg.norm(ours - expected) < (0.2 if dtype == "fp8" else 0.03) * scale


@pytest.mark.slow
@pytest.mark.parametrize("case", ["head", "embedding", "gemma3", "experts"])
def test_a_step_along_each_gradient_changes_the_result_as_it_says(case):
    family, kind, _, dtype = CASES[case]
    layer, args, run = both_ways(kind, setting(family, {}, dtype))
    moved = [x.value for x in layer.weights] + [x for x in [layer.stream] if x]
    gradients = list(map(wide, run(*args).output[1:]))
    for value, gradient in zip(moved, gradients, strict=True):
        if np.linalg.norm(gradient) < max(map(np.linalg.norm, gradients)) / 20:
            continue  # rounding would drown it
        at = layer.graph.parameters.index(value)
        x = args[at]
        nudge = 0.03 * gradient * np.linalg.norm(wide(x)) / np.linalg.norm(gradient)
        ends = [(wide(x) + sign * nudge).astype(x.dtype) for sign in (1, -1)]
        up, down = (wide(run(*args[:at], end, *args[at + 1 :]).output[0]) for end in ends)
        expected = np.vdot(gradient, wide(ends[0]) - wide(ends[1]))
        assert np.vdot(up - down, wide(args[-1])) == pytest.approx(expected, rel=0.15)


@pytest.mark.slow
def test_fp8_gives_nearly_the_gradients_of_bf16():
    runs = (both_ways(Block(), setting("llama", {}, dtype)) for dtype in ("fp8", "bf16"))
    narrow, usual = (map(wide, run(*args).output) for _, args, run in runs)
    for ours, expected in zip(narrow, usual, strict=True):
        assert 0.01 < np.linalg.norm(ours - expected) / np.linalg.norm(expected) < 0.25


@pytest.mark.parametrize(
    ("window", "soft_cap", "vmem_bytes"),
    [(None, None, 2**21), pytest.param(130, 2.0, 2**21 - 2**16, marks=pytest.mark.slow)],
)
def test_the_attention_kernel_gives_its_gradients(window, soft_cap, vmem_bytes):
    """With little VMEM, the queries' gradients add up in HBM."""
    jax = pytest.importorskip("jax")
    q, d_out, k, v = (normal(1, heads, 500, 16, seed=n) for n, heads in enumerate((2, 2, 1, 1)))
    behind, kernel = np.subtract(*np.ogrid[:500, :500]), Attention(window, soft_cap)

    def reference(q, k, v):
        scores = q @ k.mT / 4
        scores = soft_cap * jax.numpy.tanh(scores / soft_cap) if soft_cap else scores
        return jax.nn.softmax(scores, where=(behind >= 0) & (behind < (window or 500))) @ v

    def gradients(d_out, *qkv):
        return kernel.backward(d_out, *qkv, *kernel.forward(*qkv))

    chip = tpusim.chip("v5e", vmem_bytes=vmem_bytes, vmem_limit_bytes=2**20 - 2**12)
    found = tpusim.run(gradients, d_out, q, k, v, chip=chip, precision="highest").output
    for ours, expected in zip(found, jax.vjp(reference, q, k, v)[1](d_out), strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-4)


@pytest.mark.parametrize("case", ["llama", "experts"])
def test_under_each_policy_a_backward_step_has_all_that_it_reads(case):
    family, kind, sizes, _ = CASES[case]
    layer = sharded_layer(kind, setting(family, sizes))
    made = {*layer.names, *(x for step in (*layer.forward, *layer.backward) for x in step.results)}
    for policy in policies(None, None, None)[0]:
        _, backward, kept = phases_of(layer, policy)
        assert not {layer.names[x] for x in kept} & (policy.recomputed | policy.offloaded)
        at_hand = {*kept, *backward.reloaded, *(op.result for op in backward.gathers)}
        for step in backward.steps:
            assert made.intersection(step.operands) <= at_hand
            at_hand.update(step.results)


@pytest.mark.parametrize("case", ["llama", "gemma3", "fp8"])
@pytest.mark.parametrize(
    ("kept", "dots", "kernels"),
    [("", 6, 1), ("qkv_proj", 3, 1), ("context", 6, 0), ("qkv_proj,context,out_proj,mlpwi", 0, 0)],
)
def test_what_is_kept_is_not_computed_again(case, kept, dots, kernels):
    """The last product runs again only for the sake of a norm after it."""
    family, kind, sizes, dtype = CASES[case]
    layer = sharded_layer(kind, setting(family, sizes, dtype))
    backward = phases_of(layer, policies(kept, True, False)[0][0]).backward
    segments = (x for x in backward.steps[: backward.again] if isinstance(x, Segment))
    again = Counter(op.opcode for segment in segments for op in segment.region.ops)
    assert (again["dot_general"], again["kernel"]) == (dots + (case == "gemma3"), kernels)


@pytest.mark.slow
def test_samples_give_a_layer_the_time_of_its_whole_segments():
    model = read_model(dict(model_type="llama", intermediate_size=14336, num_key_value_heads=8))
    chip = tpusim.chip("v6e")
    layer = sharded_layer(Block(), Setting(model, chip, Mesh(ALONE), 8192, 2))
    regions = [x.region for x in (*layer.forward, *layer.backward) if isinstance(x, Segment)]
    runs = (run_segment(check_options(chip), x, [y.type for y in x.parameters]) for x in regions)
    whole = sum(cost.seconds for _, cost in runs)
    sampled = sum(segment_samples.seconds(x, chip) for x in regions)
    assert sampled == pytest.approx(whole, rel=0.04)
