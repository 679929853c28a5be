"""Cycles against closed forms, HBM shared with the TensorCore, and the gather measured on v7."""

import numpy as np
import pytest

import tpusim
from tests.sparsecore.jobs import assert_engines_agree, random_lookup
from tpusim import Shape, kernels, sparsecore
from tpusim.sparsecore import Job, Lookup, Options

READ, WRITE, SPMEM, BARRIER = 100, 150, 30, 20
# One tile at 1 GHz, and one channel that moves 64 bytes a cycle.
CHIP = tpusim.chip(
    "v5p",
    clock_hz=1e9,
    sparse_cores=1,
    sparse_tiles=1,
    sparse_lanes=8,
    sparse_requests=4,
    sparse_sort_cycles=3,
    spmem_latency_cycles=SPMEM,
    signal_cycles=BARRIER,
    hbm_bandwidth=64e9,
    hbm_efficiency=1,
    hbm_channels=1,
    hbm_run_bytes=0,
    hbm_write_cost=1,
    dma_latency_seconds=READ * 1e-9,
    dma_write_delay_seconds=(WRITE - READ) * 1e-9,
)


def one_bag(ids, width=32, dtype="f32", **options):
    return Job([Lookup(Shape((ids, width), dtype), np.arange(ids), [0, ids])], Options(**options))


def timed(job, load=None, **figures):
    return assert_engines_agree(job, tpusim.chip(CHIP, **figures), load).record


def test_one_row_takes_each_stage_in_turn():
    channel, simd = 2, 4  # 128 bytes, and 32 floats
    assert timed(one_bag(1)).phase_cycles == {
        "sort": READ + 512 // 64 + 128 // 8 * 3 + BARRIER,
        "gather": READ + channel + simd + SPMEM + BARRIER,
        "combine": SPMEM + simd + WRITE + channel + BARRIER,
    }


@pytest.mark.parametrize(
    ("figures", "cycles_a_row", "bound"),
    [
        ({"sparse_requests": 1}, READ + 2 + 4, "hbm_latency"),
        ({"sparse_requests": 4}, (READ + 2 + 4) / 4, "hbm_latency"),  # Little's law
        ({"sparse_requests": 64}, 4, "simd"),
        ({"sparse_requests": 64, "sparse_lanes": 2}, 16, "simd"),
        ({"sparse_requests": 64, "hbm_bandwidth": 4e9}, 32, "hbm_bandwidth"),
    ],
)
def test_the_slowest_stage_sets_the_pace(figures, cycles_a_row, bound):
    short, long = (timed(one_bag(rows), **figures) for rows in (256, 512))
    assert long.phase_cycles["gather"] - short.phase_cycles["gather"] == 256 * cycles_a_row
    assert long.bound == bound


def test_bf16_halves_the_bytes_and_the_time_of_a_copy():
    f32, bf16 = (timed(one_bag(1, 64, dtype)) for dtype in ("f32", "bf16"))
    assert f32.phase_cycles["gather"] - bf16.phase_cycles["gather"] == (4 + 8) // 2


def test_one_row_without_deduplication_makes_a_hot_channel():
    bags = Lookup(Shape((10, 128), "f32"), np.zeros(2**14, int), np.arange(0, 2**14 + 1, 64))
    plain = sparsecore.run(Job([bags], Options(sharding="replicated"))).record
    assert plain.bound == "hot_channel"
    assert plain.imbalance["channel"] > 10


@pytest.mark.parametrize(
    ("load", "delay"),
    [
        ([(0, 0, READ)], 0),  # over just as the ids reach the channel
        ([(0, 0, READ + 1)], 1),
        ([(0, READ + 7, READ + 57)], 50),  # it interrupts their last cycle
        ([(0, READ + 8, READ + 58)], 0),
        ([(0, READ, READ + 10)] * 3, 30),  # DMAs that overlap queue
        ([(0, -500, READ + 5)], 5),
    ],
)
def test_the_tensorcore_has_priority(load, delay):
    assert timed(one_bag(1), load).cycles == timed(one_bag(1)).cycles + delay


def test_a_core_of_v7_loads_only_its_own_half_of_hbm():
    job = Job([random_lookup()], Options(sparse_cores=2))
    alone, near, far = (
        sparsecore.run(job, "v7", load=load).record.cycles
        for load in (None, [(0, 0, 9000)], [(1, 0, 9000)])
    )
    assert far == alone < 9000 < near


@pytest.mark.parametrize("chip", ["v5p", "v7"])
def test_the_dmas_of_a_real_kernel_slow_a_lookup(chip):
    chip, batches = tpusim.chip(chip), []
    operands = Shape((8, 8192), "bf16"), Shape((8192, 8192), "bf16")
    result = tpusim.run(kernels.matmul, *operands, chip=chip)
    ((replay, _),) = result._runs
    replay.play(lambda events: batches.append(events.copy()))
    events = np.concatenate(batches)
    load = sparsecore.hbm_load(events, chip, chip.cores)
    taken = (load[:, 2] - load[:, 1]).sum() * chip.hbm_channels
    assert taken == pytest.approx(events["pipe_cycles"].sum(), abs=2 * chip.hbm_channels)

    ids = np.random.default_rng(0).integers(0, 10**6, 2**13)
    job = Job([Lookup(Shape((10**6, 128), "f32"), ids, np.arange(0, 2**13 + 1, 32))])
    alone, shared = (sparsecore.run(job, chip, load=x).record for x in (None, load))
    assert 1.5 * alone.cycles < shared.cycles < alone.cycles + result.cycles
    assert shared.bound == "hbm_bandwidth"
