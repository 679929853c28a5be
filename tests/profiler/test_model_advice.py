"""Advice for programs that the compiler tiles names an op, and a change that a user can make."""

import numpy as np
import pytest

import tpusim
from tpusim import Shape, nn
from tpusim import lang as tl
from tpusim.profiler import advice as advice_module
from tpusim.runtime.rerun import Rerun

X, W = Shape((8, 1024), "bf16"), Shape((1024, 1024), "bf16")


def network(weights, x, *, block_mask=None):
    assert block_mask is None or block_mask > 0
    for number, w in enumerate(weights):
        with tl.named_scope(f"layer.{number}"):
            x = np.tanh(x @ w).astype(x.dtype)
    return x


def by_change(result):
    return {advice.change: advice for advice in result.advice}


@pytest.fixture(scope="module")
def decode():
    return tpusim.run(network, [W] * 3, X)


def test_quantising_the_weights_gives_the_cycles_that_it_promised(decode):
    advice = by_change(decode)['tpusim.quantize(fn, weights="int8")']
    assert tpusim.run(tpusim.quantize(network, weights="int8"), [W] * 3, X).cycles == advice.cycles


def test_a_larger_batch_is_judged_by_the_example(decode):
    advice = by_change(decode)["A batch of 32 in place of 8"]
    larger = tpusim.run(network, [W] * 3, Shape((32, 1024), "bf16"))
    assert (advice.cycles, advice.speedup) == (larger.cycles, 4 * decode.cycles / larger.cycles)
    assert advice.headline.endswith("for each example")
    assert "argument 1" in advice.note


def test_each_piece_names_an_op_and_nothing_that_the_user_lacks(decode):
    assert len(decode.advice) == 2
    for advice in decode.advice:
        assert advice.note.endswith("gain is in layer.*: dot_general+tanh.")


def test_a_large_program_has_few_trials(monkeypatch):
    calls, rerun = [], Rerun.__call__
    monkeypatch.setattr(Rerun, "__call__", lambda *args: calls.append(args) or rerun(*args))
    monkeypatch.setattr(advice_module, "_OPS_IN_ALL_TRIALS", 3)
    monkeypatch.setattr(advice_module, "_LEAST_TRIALS", 1)
    assert len(tpusim.run(network, [W] * 3, X).advice) == 1
    assert len(calls) == 2  # with the one that repeats the run


def test_a_cache_that_is_copied_should_be_donated():
    def step(token, cache):
        return nn.dynamic_update_slice(cache, token * 2, (8, 0))

    args = Shape((8, 128), "bf16"), Shape((4096, 128), "bf16")
    donated = tpusim.run(step, *args, donate=(1,))
    assert by_change(tpusim.run(step, *args))["donate=(1,)"].cycles == donated.cycles
    assert not any("donate" in change for change in by_change(donated))


def test_a_dimension_that_pads_badly():
    def run(depth):
        x, w = Shape((2048, depth), "bf16"), Shape((depth, depth), "bf16")
        return tpusim.run(lambda x, w: np.tanh(x @ w) @ w, x, w)

    advice = by_change(run(264))["A dimension of 256 in place of 264"]
    assert advice.cycles == run(256).cycles
    assert advice.speedup == pytest.approx((256 / 264) ** 2 * run(264).cycles / advice.cycles)


@pytest.mark.slow
def test_a_pytorch_module_is_told_to_use_bf16_and_is_left_as_it_was():
    torch = pytest.importorskip("torch")
    model = torch.nn.Sequential(torch.nn.Linear(1024, 1024), torch.nn.Linear(1024, 1024)).eval()
    found = by_change(tpusim.run(tpusim.from_torch(model), Shape((8, 1024), "f32")))
    assert model[0].weight.dtype == torch.float32
    narrow = tpusim.run(tpusim.from_torch(model.to(torch.bfloat16)), X)
    assert found["model.to(torch.bfloat16)"].cycles == narrow.cycles
