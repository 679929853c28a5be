import json
from functools import partial

import numpy as np
import pytest

import tpusim
from examples import dlrm
from tests.graphs import assert_same_bits, normal
from tpusim import Shape, nn, sparsecore
from tpusim.sparsecore import Job, Lookup, Options, lookup

TABLE, WEIGHTS = normal(300, 24), np.abs(normal(700))
IDS = np.random.default_rng(0).integers(0, 300, 700, np.int32)
OFFSETS = np.int32([0, 0, 1, 1, 600, *range(610, 700, 3), 700, 700])
BAGS = TABLE, IDS, OFFSETS


def model(table, ids, offsets, x):
    return lookup(table, ids, offsets) + 1, np.tanh(x @ x)


@pytest.mark.parametrize("combiner", ["sum", "mean", "sqrtn"])
@pytest.mark.parametrize("weights", [(), (WEIGHTS,)], ids=["plain", "weighted"])
@pytest.mark.parametrize("chip", ["v5p", "v5e"], ids=["SparseCores", "TensorCore"])
def test_values_and_engine_equivalence(chip, combiner, weights):
    fn, table = partial(lookup, combiner=combiner), tpusim.cast(TABLE, "bf16" if weights else "f32")
    args = table, IDS, OFFSETS, *weights
    check = tpusim.validate(fn, *args, chip=chip)
    assert check.ok
    np.testing.assert_allclose(check.result.output, fn(*args), rtol=1e-4, atol=1e-5)
    if chip == "v5p" or combiner == "sum":
        assert_same_bits(check.result.output, fn(*args))
    assert bool(check.result.sparsecore) == (chip == "v5p")
    stepped = tpusim.run(fn, *args, chip=chip, engine="stepped")
    assert stepped.cycles == check.result.cycles
    assert_same_bits(stepped.output, check.result.output)


@pytest.mark.parametrize("chip", ["v5p", "v5e"], ids=["SparseCores", "TensorCore"])
def test_a_mean_validates_when_its_weights_nearly_cancel(chip):
    weights = normal(10, 4)
    weights[:, 3] = 1e-4 - weights[:, :3].sum(axis=1)
    bags = TABLE, IDS[:40], np.arange(0, 41, 4, dtype=np.int32), weights.ravel()
    check = tpusim.validate(partial(lookup, combiner="mean"), *bags, chip=chip)
    assert check.ok
    assert not check.unchecked


def test_a_wrong_weighted_mean_fails_validation(monkeypatch):
    gains = Lookup.gains
    monkeypatch.setattr(Lookup, "gains", lambda self: gains(self) * np.float32(1.001))
    assert not tpusim.validate(partial(lookup, combiner="mean"), *BAGS, WEIGHTS, chip="v5p").ok


def test_a_lookup_alone_costs_what_its_job_does():
    result = tpusim.run(partial(lookup, sharding="hash", hot_rows=4), *BAGS, chip="v5p")
    job = sparsecore.run(Job([Lookup(*BAGS)], Options(sharding="hash", hot_rows=4))).record
    assert result.cycles == pytest.approx(job.cycles, rel=0.01)
    assert result.sparsecore[0].record.spmem_hit_rate == job.spmem_hit_rate > 0
    assert (result.bound, sum(result.breakdown.values())) == ("sparsecore", result.cycles)


def test_on_request_it_runs_on_the_tensorcores():
    result = tpusim.run(partial(lookup, sparse_cores=0), *BAGS, chip="v5p")
    assert ([kernel.name for kernel in result.kernels], result.sparsecore) == (["lookup"], ())


@pytest.mark.parametrize("chip", ["v5p", "v5e"])
def test_a_bad_id_is_named(chip):
    with pytest.raises(tpusim.Error, match=r"test_in_graphs.py:\d+: ids\[5\] is 300"):
        ids = np.where(np.arange(700) == 5, 300, IDS)
        tpusim.run(model, TABLE, ids, OFFSETS, normal(8, 8), chip=chip)


def test_the_next_batchs_lookups_overlap_this_batchs_layers():
    one, three = (
        tpusim.run(dlrm.forward, *dlrm.inputs(3, 10_000, 256, count), chip="v5p")
        for count in (1, 3)
    )
    assert [job.record.ids for job in three.sparsecore] == [3 * 256 * dlrm.BAG] * 3
    in_turn = sum(x.cycles for x in (*three.kernels, *(job.record for job in three.sparsecore)))
    assert three.cycles < in_turn - one.sparsecore[0].record.cycles
    assert three.cycles < 3 * one.cycles


def test_a_loop_carries_a_lookup_that_is_still_running():
    def pipelined(table, ids, offsets, x):
        def step(i, carried):
            rows, x = carried
            return lookup(table, (ids + i) % 300, offsets), np.tanh(x @ x + rows[3, 0])

        return nn.fori_loop(0, 3, step, (lookup(table, ids, offsets), x))[1]

    result = tpusim.run(pipelined, *BAGS, Shape((2048, 2048), "f32"), chip="v5p")
    assert len(result.sparsecore) == 4
    assert result.breakdown["sync_wait"] <= result.sparsecore[0].record.cycles


def test_the_tensorcores_dmas_slow_the_lookup():
    def beside(table, ids, offsets, x):
        return lookup(table, ids, offsets), x + 1

    bags = Shape((10**6, 128), "f32"), Shape(50_000, "int32"), Shape(1000, "int32")
    quiet, busy = (
        tpusim.run(beside, *bags, Shape((rows, 4096), "f32"), chip="v5p").sparsecore[0].record
        for rows in (8, 8192)
    )
    assert busy.cycles > 1.1 * quiet.cycles


def test_the_trace_and_the_debugger_show_the_tiles(tmp_path):
    args = *BAGS, normal(8, 8)
    result = tpusim.run(model, *args, chip="v5p")
    result.save_trace(tmp_path / "trace.json")
    result.save_html(tmp_path / "run.html")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    names = {event["args"].get("name") for event in events if event["ph"] == "M"}
    assert {"SparseCore 3", "Tile 15", "SparseCore waits"} <= names
    debugger, end = tpusim.debug(model, *args, chip="v5p"), result.sparsecore[0].record.cycles
    for cycle in (end - 5, 3, end + 7, end - 1):
        assert debugger.seek(cycle).cycle == cycle
        assert (debugger.stall or "").startswith("waiting for a lookup") == (cycle < end)
        assert getattr(debugger.sparsecore, "cycle", None) == (cycle if cycle < end else None)
    assert debugger.step(10**6).cycle == result.cycles
    assert_same_bits(debugger.result.output, result.output)


def test_the_debugger_waits_for_a_lookup_that_ends_the_program():
    debugger = tpusim.debug(lookup, *BAGS, chip="v5p")
    cycles = debugger.result.cycles
    assert (debugger.seek(cycles - 2).cycle, debugger.done) == (cycles - 2, False)
    assert (debugger.step(9).cycle, debugger.done) == (cycles, True)
    assert (debugger.seek(cycles - 9).cycle, debugger.seek(4).step().cycle) == (cycles - 9, 5)


def test_it_survives_as_text(tmp_path):
    fn = partial(lookup, combiner="mean", deduplicate=False, hot_rows=3)
    (path := tmp_path / "bag.graph").write_text(tpusim.compile(fn, *BAGS).graph)
    ours, theirs = (tpusim.run(f, *BAGS, chip="v5p") for f in (fn, tpusim.load(path)))
    assert ours.sparsecore[0].record.to_dict() == theirs.sparsecore[0].record.to_dict()


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda t, i, o: lookup(t, i.reshape(7, 100), o), "flat arrays of integers"),
        (lambda t, i, o: lookup(t, i, o, t[0]), "one f32 weight for each"),
        (lambda t, i, o: lookup(t, i, o, shard="mod"), "did you mean 'sharding'"),
        (lambda t, i, o: lookup(t, [], [0, 4]), "offsets"),  # checked even with no ids
        (lambda t, i, o: lookup(t, [], [0, 0], combiner="max"), "combiner"),
        (partial(lookup, max_ids_per_partition=8, minibatching=False), "max_ids_per_partition"),
    ],
)
def test_misuse(fn, message):
    with pytest.raises(tpusim.Error, match=message):
        tpusim.run(fn, *BAGS, chip="v5p")
