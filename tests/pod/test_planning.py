import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import tpusim
from tpusim import pod
from tpusim.pod.planner import segment_samples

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
    ends = ("embedding", "logits", "loss", "optimizer")
    seconds = lambda segment, chip: 1e-3 * (segment.ops[-1].source.scope not in ends)  # noqa: E731
    monkeypatch.setattr(segment_samples, "seconds", seconds)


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


def test_a_chip_may_wait_for_its_gradients_reduce_scatters(even_work):
    hidden, shown = (
        step(chip=tpusim.chip("v5e", ici_overlaps_reduce_scatter=x)) for x in (True, False)
    )
    scatters = [x.end - x.start for x in shown.spans() if "reduce_scatter" in x.name]
    assert shown.seconds - hidden.seconds == pytest.approx(sum(scatters[:-2]))


def test_recomputing_trades_time_for_memory(even_work):
    kept, again = (step(recompute=choice, microbatch=1) for choice in (False, True))
    assert again.seconds > kept.seconds
    assert again.memory["activations"] < kept.memory["activations"] / 2


def test_each_activation_can_be_kept_recomputed_or_offloaded(even_work):
    whole, kept, sent = (
        step(recompute=True, **named) for named in ({}, dict(keep="mlpwi"), dict(offload=["mlpwi"]))
    )
    mlpwi_bytes = 8 * 2 * 128 * 512 * 2
    assert (
        kept.memory["activations"] - whole.memory["activations"] == mlpwi_bytes == sent.host_bytes
    )
    assert sent.memory["activations"] == whole.memory["activations"]
    assert whole.breakdown["compute"] - kept.breakdown["compute"] == pytest.approx(8 * 2e-3)
    assert (sent.offload, kept.activations["mlpwi"], whole.offload) == (["mlpwi"], "keep", [])
    assert "offload   mlpwi" in repr(sent) and "recompute mlpwi" in repr(step(recompute="mlpwi"))


def test_keeping_all_leaves_out_only_what_is_named_elsewhere(even_work):
    assert set(step(keep="all").activations.values()) == {"keep"}
    places = step(keep=True, recompute="mlpwi", offload="context").activations
    assert places == dict.fromkeys(places, "keep") | dict(mlpwi="recompute", context="offload")


def test_offloading_waits_for_a_slow_host_and_needs_its_memory(even_work):
    chip = tpusim.chip("v5e", host_bandwidth=1e6, host_memory_bytes=2**20)
    found = step(chip=chip, recompute=False, offload=True)
    assert found.seconds == pytest.approx(2 * found.host_bytes / 1e6, rel=0.02)
    assert sum(found.breakdown.values()) == pytest.approx(found.seconds)
    assert found.breakdown["host"] > 0.9 * found.seconds and not found.fits
    assert step(chip=chip).breakdown["host"] == 0


@pytest.mark.parametrize(
    ("topology", "batch", "weight_dtype"),
    [("4x8", 64, "bf16"), ("8x8", 128, "f32"), ("8x16", 512, "f32")],
)
def test_the_published_runs_of_llama_70b_fit_on_v6e(even_work, topology, batch, weight_dtype):
    run = partial(pod.step, LLAMA_70B, chip="v6e", topology=topology, batch=batch, microbatch=batch)
    recipe = dict(recompute=True, weight_dtype=weight_dtype)
    assert run(**recipe, offload=["decoder_layer_input", "qkv_proj"]).fits
    assert not run(**recipe, offload=False).fits
    assert run().fits and ("optimizer" in run().offload) == (topology == "4x8")


def test_a_state_that_replicas_repeat_is_offloaded_only_if_asked(even_work):
    run = partial(pod.step, LLAMA_70B, chip="v5p", topology=256, data=32, sequence=128)
    assert not run().fits and run(offload="optimizer").fits


def test_a_window_lowers_the_flops_of_the_layers_that_have_it(even_work):
    full, half = (
        pod.step(SMALL | dict(model_type="gemma2", sliding_window=n), topology=1) for n in (128, 64)
    )
    assert full.flops - half.flops == 3 * 4 * (4 * 2 * 256 * (64 * 65 // 2))


def test_fp8_on_a_chip_that_widens_it_draws_a_warning(even_work):
    with pytest.warns(UserWarning, match="no faster in FP8"):
        assert step(dtype="fp8").seconds > step().seconds


@pytest.mark.parametrize("tensor", [2, 3])
def test_sizes_that_the_mesh_does_not_divide_are_padded(even_work, tensor):
    odd = dict(model_type="gpt2", n_layer=1, n_embd=42, n_head=6, n_positions=35, vocab_size=101)
    found = pod.step(odd, topology=f"{tensor}x5", tensor=tensor)
    assert found.fits and found.parameters == pod.step(odd, topology=1).parameters


def test_a_microbatch_is_no_larger_than_a_replicas_share(even_work):
    found = step(batch=8, microbatch=64)
    assert (found.microbatch, found.memory) == (2, step(batch=8, microbatch=2).memory)


def test_a_pipeline_of_short_sequences_is_not_left_with_one_microbatch(monkeypatch):
    seconds = lambda segment, chip: 1e-9 * sum(x.type.size for x in segment.results)  # noqa: E731
    monkeypatch.setattr(segment_samples, "seconds", seconds)
    run = partial(step, pipeline=4, batch=4, recompute=False)
    *small, whole = (run(microbatch=n).seconds for n in (1, 2, 4))
    assert run().seconds == min(small) < whole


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
        (partial(step, recompute="mlpw"), "mlpwi"),
        (partial(step, recompute=1), "True or False, or names"),
        (partial(step, recompute=["decoder_layer_input"]), "keep it or offload it"),
        (partial(step, keep="context", offload="context"), "name it once"),
        (partial(step, keep=True, recompute=True), "keep and recompute both take all"),
        (partial(step, dtype="int8"), "give bf16 or fp8"),
        (partial(step, dtype="fp8", chip=tpusim.chip("v5e", dtypes={"e5m2": "refused"})), "no FP8"),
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


@pytest.mark.slow
def test_fp8_and_a_window_each_shorten_a_large_step():
    config = dict(model_type="mistral", sliding_window=None)
    run = partial(pod.step, chip="v7", topology="2x2x2", recompute=True)
    usual, fp8, sliding = (
        run(config),
        run(config, dtype="fp8"),
        run(config | {"sliding_window": 1024}),
    )
    assert usual.seconds / 2 < fp8.seconds < usual.seconds / 1.15
    assert sliding.seconds < usual.seconds / 1.1 and fp8.utilization < usual.utilization


@pytest.mark.slow
@pytest.mark.parametrize(("chip", "dim"), [("v4", 128), ("v4", 256), ("v5e", 512)])
def test_attention_fits_in_vmem_whatever_the_size_of_a_head(chip, dim):
    config = SMALL | dict(model_type="gemma2", num_hidden_layers=2, head_dim=dim)
    assert pod.step(config, chip=chip, topology=1, sequence=4096, recompute=False).fits


@pytest.mark.slow
def test_a_step_is_timed_even_if_one_kernels_arrays_do_not_fit():
    cramped = tpusim.chip("v5e", hbm_bytes=2**20)
    found, roomy = (step(chip=x, batch=28, microbatch=7, recompute=False) for x in (cramped, "v5e"))
    assert not found.fits and found.seconds == pytest.approx(roomy.seconds, rel=0.05)
