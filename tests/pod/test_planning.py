import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import tpusim
from tests.graphs import normal
from tpusim import pod
from tpusim.pod.planner import attention_backward, vector_programs, work

LLAMA_70B = Path(__file__).parents[2] / "examples" / "llama3_70b.json"
SMALL = json.loads(LLAMA_70B.read_text()) | dict(
    num_hidden_layers=8,
    hidden_size=256,
    intermediate_size=512,
    num_attention_heads=2,
    num_key_value_heads=2,
    vocab_size=512,
    max_position_embeddings=128,
)
MIXTRAL = SMALL | dict(model_type="mixtral", num_local_experts=4, num_experts_per_tok=2)
step = partial(pod.step, SMALL, topology="2x2")


@pytest.fixture
def even_work(monkeypatch):
    """Every program of a layer takes a millisecond, and nothing else any time."""
    ends = ("embedding", "logits", "loss", "adamw", "accumulate")
    monkeypatch.setattr(work, "seconds", lambda item, chip: 1e-3 * (not item.name.startswith(ends)))


def test_llama_has_its_published_parameters_and_six_flops_for_each(even_work):
    found = pod.step(LLAMA_70B, chip="v5p", topology=256, sequence=128)
    assert (found.topology, found.parameters) == ("4x8x8", 70_553_706_496)
    multiplied = found.parameters - 128_256 * 8192
    assert found.flops == pytest.approx(6 * multiplied * 256 * 128, rel=0.01)
    state = sum(found.memory[use] for use in ("weights", "gradients", "optimizer"))
    assert state == pytest.approx(16 * found.parameters / 256, rel=1e-3)


@pytest.mark.parametrize("microbatches", [1, 4, 32])
def test_the_bubble_is_about_the_closed_forms(even_work, microbatches):
    found = step(pipeline=4, batch=microbatches, microbatch=1)
    bubble = found.breakdown["bubble"] / found.seconds
    assert bubble == pytest.approx(3 / (microbatches + 3), abs=0.03)
    assert sum(found.breakdown.values()) == pytest.approx(found.seconds)


def test_overlap_hides_the_gathers_and_a_slow_link_shows(even_work):
    hidden, shown = (step(overlap=overlap).breakdown["communication"] for overlap in (True, False))
    assert hidden < shown / 2
    assert step(slow_links={"0,0+x": 1e-4}).seconds > 2 * step().seconds


def test_recomputing_trades_time_for_memory(even_work):
    kept, again = (step(recompute=choice, microbatch=1) for choice in (False, True))
    assert again.seconds > kept.seconds
    assert again.memory["activations"] < kept.memory["activations"] / 2


def test_a_microbatch_is_no_larger_than_a_replicas_share(even_work):
    found = step(batch=8, microbatch=64)
    assert (found.microbatch, found.memory) == (2, step(batch=8, microbatch=2).memory)


def test_numpys_count_of_chips_is_a_compact_slice_too(even_work):
    assert step(topology=np.int64(4)).topology == "2x2"


def test_a_plans_table_tells_small_sizes_apart(even_work):
    plan = pod.plan(SMALL, topology="2x2", tensor=1, pipeline=1)
    assert f"{plan.best.hbm_bytes / 2**20:.2f} MiB" in plan.table()


def test_experts_exchange_their_tokens(even_work):
    found = pod.step(MIXTRAL, topology="2x2", expert=4)
    assert sum("all_to_all" in span.name for span in found.spans()) == 8 * 4


def test_a_plan_is_ranked_and_the_same_on_any_executor(even_work):
    plan = pod.plan(SMALL, topology="2x2", batch=8)
    assert len({tuple(each.mesh.values()) for each in plan}) == len(plan.steps) > 5
    assert plan.best.seconds == min(each.seconds for each in plan)
    assert plan.ranked("hbm_bytes").best.hbm_bytes == min(each.hbm_bytes for each in plan)
    with ThreadPoolExecutor(2) as pool:
        assert pod.plan(SMALL, topology="2x2", batch=8, executor=pool).to_dict() == plan.to_dict()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (partial(step, tensor=3), "divides the 4 chips"),
        (partial(step, tensor=4), "divides the 2 heads"),
        (partial(step, expert=2), "has no experts"),
        (partial(step, data=2, fsdp=4), "make the sizes multiply"),
        (partial(pod.step, SMALL | {"model_type": "bert"}, topology=4), "bert"),
        (partial(pod.plan, LLAMA_70B, topology="2x2"), "no layout fits"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(tpusim.Error, match=message):
        call()


@pytest.mark.slow
@pytest.mark.parametrize("config", [SMALL, MIXTRAL], ids=["dense", "experts"])
def test_a_steps_programs_run_on_the_emulator(config):
    slow, fast = (
        pod.step(config, chip=tpusim.chip("v5e", hbm_bandwidth=rate), topology="2x2", tensor=2)
        for rate in (1e11, 1e12)
    )
    assert 0 < slow.utilization < fast.utilization < 1


def test_the_backward_programs_are_the_gradients_of_the_forward_ones():
    jax = pytest.importorskip("jax")
    x, up, d_out, scale = *(normal(8, 16, seed=seed) for seed in range(3)), normal(16)

    def check(ours, forward, *args):
        for found, expected in zip(ours, jax.vjp(forward, *args)[1](d_out), strict=True):
            np.testing.assert_allclose(found, expected, atol=1e-4)

    check(vector_programs.gate_gradients(x, up, d_out), lambda x, u: jax.nn.silu(x) * u, x, up)
    check([vector_programs.gelu_gradient(x, d_out)], jax.nn.gelu, x)
    ours = vector_programs.norm_gradients(x, d_out, 0 * x, scale, centred=True)
    check(ours, lambda x, scale: jax.nn.standardize(x) * scale, x, scale)


def test_the_attention_kernels_give_its_gradients():
    jax = pytest.importorskip("jax")
    q, d_out, k, v = (normal(1, heads, 384, 16, seed=n) for n, heads in enumerate((2, 2, 1, 1)))

    def scores(q, k):
        return jax.numpy.where(np.tri(384, dtype=bool), q @ k.mT / 4, -np.inf)

    out, backward = jax.vjp(lambda q, k, v: jax.nn.softmax(scores(q, k)) @ v, q, k, v)
    logs = np.asarray(jax.nn.logsumexp(scores(q, k), -1, keepdims=True))
    dots = vector_programs.row_dots(np.asarray(out), d_out)
    run = partial(tpusim.run, precision="highest")
    dq = run(attention_backward.query_gradients, q, k, v, d_out, logs, dots).output
    dk, dv = run(attention_backward.key_gradients, q, k, v, d_out, logs.mT, dots.mT).output
    for found, expected in zip((dq, dk, dv), backward(d_out), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4)
