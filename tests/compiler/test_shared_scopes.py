"""Layers that differ only in scope share a program, and are still told apart."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tpusim
from tpusim import Shape, kernels
from tpusim import lang as tl
from tpusim.runtime.result_views import timeline_of

X, W = Shape((16, 128), "bf16"), Shape((128, 128), "bf16")


def stack(product, prefix):
    def model(x, *weights):
        for number, w in enumerate(weights):
            with tl.named_scope(f"{prefix}{number}"):
                y = product(x, w)
                with tl.named_scope("act"):
                    x = np.tanh(y).astype(w.dtype)
        return x

    return model


@pytest.mark.parametrize("product", [np.matmul, kernels.matmul])
def test_each_layer_has_its_own_scope_in_one_program(product):
    few, many = (tpusim.compile(stack(product, "h"), X, *[W] * n) for n in (3, 9))
    codes = [{id(program.code) for program in x._programs.values()} for x in (few, many)]
    assert codes[0] == codes[1]

    result = pickle.loads(pickle.dumps(tpusim.run(stack(product, "other"), X, *[W] * 4)))
    scopes = result.profile.scopes
    assert list(scopes) == [f"other{n}{part}" for n in range(4) for part in ("", "/act")]
    for number in range(4):
        own = sum(op.cycles for op in result.ops if op.scope.startswith(f"other{number}"))
        assert scopes[f"other{number}"]["cycles"] + scopes[f"other{number}"]["stalls"] == own

    timeline = timeline_of(result, 10_000)
    rows = [x for track, found in timeline.slices.items() if track.name == "MXU 0" for x in found]
    assert [x.name[:7] for x in rows] == [f"[other{n}" for n in range(4)]


def test_a_debugger_can_be_given_each_layers_scopes():
    debugger = tpusim.debug(stack(np.matmul, "step"), X, W, W, W)
    debugger.seek(debugger.result.cycles - debugger.result.kernels[-1].cycles)
    assert {instruction.scope for instruction in debugger.bundle} == {"step2"}


def test_low_passes_are_no_useful_work_in_any_layer():
    def model(x, *weights):
        for number, w in enumerate(weights):
            with jax.named_scope(f"h{number}"):
                x = jnp.dot(x, w, precision="highest")
        return x

    x, w = Shape((16, 128), "f32"), Shape((128, 128), "f32")
    result = tpusim.run(tpusim.from_jax(model), x, w, w, w)
    assert result.flops == 3 * 2 * 16 * 128 * 128
    assert {op.scope for op in result.ops} == {"h0", "h1", "h2"}
