"""Sharded programs on the emulator itself."""

import json
from functools import partial

import numpy as np
import pytest

import tpusim
from tests.graphs import normal
from tpusim import Shape, kernels, nn, pod, sparsecore
from tpusim import lang as tl
from tpusim.ir import ops
from tpusim.ir.builder import emit
from tpusim.trace.tracer import Array

X, W1, W2 = normal(64, 128), normal(128, 256), normal(256, 128)
MESH = {"data": 2, "model": 2}
MEGATRON = [("data", None), (None, "model"), ("model", None)]


def mlp(x, w1, w2):
    return nn.gelu(x @ w1) @ w2


def test_the_shards_compute_what_one_chip_does(tmp_path):
    check = pod.validate(mlp, X, W1, W2, mesh=MESH, specs=MEGATRON)
    assert check.ok
    assert [each["op"] for each in check.result.collectives] == ["all_reduce"]
    check.result.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert {"compute", "communication"} <= {event.get("cat") for event in events}


def test_a_chips_time_is_the_emulators():
    shapes = [Shape(x.shape, x.dtype) for x in (X, W1, W2)]
    sharded = pod.run(mlp, *shapes, mesh={"data": 4}, specs=["data", None, None])
    assert sharded.output is None
    assert sharded.seconds == pytest.approx(tpusim.run(mlp, X[:16], W1, W2).seconds)


@pytest.mark.parametrize("summed", ["model", None])
def test_a_kernels_claim_about_its_shards_is_checked(summed):
    product = pod.per_chip(kernels.matmul, [(None, "model"), "model"], [None], summed=summed)
    assert pod.validate(product, X, W1, mesh={"model": 2}).ok == bool(summed)


@pytest.mark.parametrize(
    ("combiner", "spec", "sent"),
    [("sum", "model", ["all_reduce"]), ("mean", (None, "model"), [])],
    ids=["rows", "columns"],
)
def test_a_table_of_bags_is_sharded(combiner, spec, sent):
    ids, offsets = np.random.default_rng(0).integers(0, 256, 90), np.array([0, 0, 7, 50, 90])
    fn = partial(sparsecore.lookup, combiner=combiner)
    check = pod.validate(
        fn, W2, ids, offsets, mesh={"model": 2}, specs=[spec, None, None], chip="v5p"
    )
    assert check.ok
    assert [each["op"] for each in check.result.collectives] == sent


def test_an_output_that_is_one_per_cent_off_fails(monkeypatch):
    def spoiled(fn, *args, **options):
        return pod.run(lambda *xs: fn(*xs) * 1.01, *args, **options)

    monkeypatch.setattr("tpusim.pod.sharded.sharded_validation.run", spoiled)
    check = pod.validate(mlp, X, W1, W2, mesh=MESH, specs=MEGATRON)
    assert check.relative_error < check.tolerance and not check.ok
    assert check.bias == pytest.approx(0.01, abs=0.001)


def _signals(x):
    def body(x_ref, out_ref, sem):
        tl.semaphore_signal(sem, device_id=1 - tl.axis_index("model"))
        tl.semaphore_wait(sem)
        out_ref[...] = x_ref[...]

    return tl.kernel(body, x, scratch_shapes=[tl.SemaphoreType.REGULAR])(x)


def _adds_its_index(x):
    def body(x_ref, out_ref):
        out_ref[...] = x_ref[...] + tl.axis_index("model")

    return tl.kernel(body, x)(x)


def _sums_in_a_loop(x):
    def add_up(_, total):
        return Array(emit(ops.AllReduce((total.value,), axes=("model",), members=2, fold="add")))

    return nn.fori_loop(0, 3, add_up, x)


@pytest.mark.parametrize(
    ("fn", "cause"),
    [
        (_signals, "reaches other chips"),
        (_adds_its_index, "asks which chip"),
        (_sums_in_a_loop, "all_reduce inside a loop"),
    ],
)
def test_what_needs_one_clock_is_sent_to_a_slice(fn, cause):
    with pytest.raises(tpusim.Error, match=rf"{cause}.*tpusim.run\(..., topology=\)"):
        pod.run(pod.per_chip(fn, ["model"], ["model"]), X, mesh={"model": 2})
