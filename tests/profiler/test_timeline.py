"""The timeline adds up to the run's own totals, and keeps to its budget."""

from functools import partial
from itertools import pairwise, product

import numpy as np
import pytest
from ml_dtypes import bfloat16

import tpusim
from tpusim import Shape, kernels
from tpusim.runtime.result_views import timeline_of

X = Shape((512, 512), bfloat16)
TILED = partial(kernels.matmul, bm=128, bk=256, bn=256)
RUNS = {
    "one MXU": lambda: tpusim.run(TILED, X, X, chip="v2", cores=1),
    "shared HBM": lambda: tpusim.run(TILED, X, X, chip="v4"),
    "separate HBM": lambda: tpusim.run(TILED, X, X, chip="v3"),
    "signals": lambda: tpusim.run(partial(kernels.cmem_pipeline, bm=128), X, X, X, chip="v4"),
    "two kernels": lambda: tpusim.run(lambda x: kernels.softmax(TILED(x, x)), X),
    "several batches": lambda: tpusim.run(
        partial(kernels.softmax, bm=8), Shape((80_000, 128), bfloat16)
    ),
}


def busy_cycles(timeline, name, group="Core 0"):
    shares = [busy for track, busy in timeline.busy.items() if track[:2] == (group, name)]
    return sum(share @ np.diff(timeline.edges) for share in shares)


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.parametrize("most", [300, 20_000])
def test_bins_add_up_and_slices_keep_to_the_budget(name, most):
    result = RUNS[name]()
    timeline = timeline_of(result, most)
    core = f"Core {result._runs[0][1].last_core}"
    for track, total in (
        ("Grid steps", result.cycles),
        ("Stalls", result.breakdown["dma_wait"]),
        ("Signal waits", result.breakdown["sync_wait"]),
    ):
        assert busy_cycles(timeline, track, core) == pytest.approx(total)
    moved = result.traffic["hbm_read"] + result.traffic["hbm_write"]
    assert timeline.hbm_bytes.sum() == pytest.approx(moved)
    assert 0 < timeline.in_flight_bytes.max() <= result.cores * result.vmem_bytes

    assert 0 < sum(map(len, timeline.slices.values())) <= most
    assert sum(map(len, timeline.busy.values())) <= most
    for slices in timeline.slices.values():
        assert all(0 <= each.start <= each.end <= result.cycles for each in slices)
        assert all(first.end <= second.start for first, second in pairwise(slices))


@pytest.mark.parametrize("name", list(RUNS)[:-1])
def test_slices_and_bins_agree(name):
    result = RUNS[name]()
    timeline = timeline_of(result, 100_000)
    assert not timeline.omission
    for track, slices in timeline.slices.items():
        sliced = sum((each.end - each.start) * each.busy for each in slices)
        assert sliced == pytest.approx(busy_cycles(timeline, track.name, track.group))
    copied = sum(each.size_bytes for slices in timeline.slices.values() for each in slices)
    assert copied == sum(result.traffic.values())


def test_an_mxu_is_busy_for_the_rows_that_it_takes_and_never_in_a_stall():
    timeline = timeline_of(RUNS["one MXU"](), 100_000)
    assert busy_cycles(timeline, "MXU 0") == pytest.approx(512**3 / 128**2)
    busy = {track.name: share for track, share in timeline.busy.items()}
    assert (busy["Stalls"] == 1).any()
    for unit in ("MXU 0", "VPU", "Load/store", "Scalar"):
        assert (busy[unit] + busy["Stalls"]).max() <= 1 + 1e-9


def test_each_grid_step_appears_once_on_its_core():
    timeline = timeline_of(RUNS["shared HBM"](), 100_000)
    steps = [s.step for t, slices in timeline.slices.items() if t.kind == "step" for s in slices]
    assert [step for step in steps if step] == list(product(range(4), range(2), range(2)))


@pytest.mark.parametrize(
    ("name", "queues"),
    [
        ("shared HBM", {"HBM"}),
        ("separate HBM", {"HBM 0", "HBM 1"}),
        ("signals", {"HBM", "CMEM read", "CMEM write"}),
    ],
)
def test_each_queue_in_use_has_a_track(name, queues):
    timeline = timeline_of(RUNS[name](), 1000)
    assert {track.name for track in timeline.busy if track.group == "DMA queues"} == queues


def test_what_is_left_out_is_stated():
    timeline = timeline_of(RUNS["several batches"](), 1000)
    (stage,) = timeline.stages
    assert 0 < stage.sliced_until < stage.end
    assert f"{1 - stage.sliced_until / stage.end:.2%} of the run" in timeline.omission


def test_prefetches_behind_small_copies_stay_within_hbms_bandwidth():
    def program(table, ids, *weights):
        x = tpusim.nn.embedding(table, ids)
        for w in weights:
            x = (x @ w).astype(bfloat16)
        return x

    w = Shape((1024, 1024), bfloat16)
    result = tpusim.run(program, w, np.arange(256), w, w, w)
    timeline = timeline_of(result, 2000)
    assert result._prefetches
    rates = timeline.hbm_bytes / np.diff(timeline.edges) * result.chip.clock_hz
    assert rates.max() < 1.1 * result.chip.hbm_bandwidth
