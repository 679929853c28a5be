"""Published figures and closed forms, each reproduced by simulation."""

import json
import math
from collections import Counter

import numpy as np
import pytest
from pytest import approx

from tpusim.fleet import goodput
from tpusim.fleet.faults.fault_traces import read_trace
from tpusim.fleet.faults.host_events import FAULT, events_of
from tpusim.fleet.faults.scenario import Scenario

DAY = 86_400

# The gap between faults, a checkpoint and a restart; Young's interval and the best; its goodput.
EXPONENTIAL = [
    (185.585, 1, 5, 19.266, 18.605, 0.87583),
    (60, 5, 10, 24.495, 21.281, 0.54624),
    (18, 1, 10, 6.000, 5.353, 0.40314),
]


def exact(gap, checkpoint, restart, interval):
    return interval / (gap * math.exp(restart / gap) * math.expm1((interval + checkpoint) / gap))


def with_exponential_faults(gap, checkpoint, restart, faults, runs=8, **settings):
    """Times are in minutes."""
    return goodput(
        chips=400,
        faults_per_host_day=1440 / gap / 100,
        checkpoint_seconds=60 * checkpoint,
        restart_seconds=60 * restart,
        days=faults / runs * gap / 1440,
        runs=runs,
        **settings,
    )


@pytest.mark.parametrize(
    ("faults", "tolerance"), [(24_000, 0.01), pytest.param(400_000, 0.002, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize(("gap", "checkpoint", "restart", "young", "best", "most"), EXPONENTIAL)
def test_the_best_interval_and_its_goodput(
    gap, checkpoint, restart, young, best, most, faults, tolerance
):
    found = with_exponential_faults(gap, checkpoint, restart, faults, runs=16)
    assert exact(gap, checkpoint, restart, best) == approx(most, abs=1e-5)
    assert found.goodput == approx(most, abs=tolerance)
    assert found.best_interval_seconds / 60 == approx(best, rel=4 * tolerance)
    gap_minutes = 1440 / found.interruptions_per_day
    assert math.sqrt(2 * checkpoint * gap_minutes) == approx(young, tolerance)
    for seconds, share in found.curve:
        if seconds < 120 * gap:
            assert share == approx(exact(gap, checkpoint, restart, seconds / 60), abs=2 * tolerance)


@pytest.mark.slow
def test_the_confidence_interval_holds_the_truth_19_times_in_20():
    truth, held = exact(60, 5, 10, 20), 0
    for seed in range(200):
        found = with_exponential_faults(60, 5, 10, 800, 4, interval_seconds=1200, seed=seed)
        low, high = found.confidence_interval
        held += low <= truth <= high
    assert 182 <= held <= 197


def test_the_chance_of_a_fault_in_a_day_on_125_nodes():
    rate = -math.log(1 - 0.015)  # gives each node a chance of 1.5% a day
    found = goodput(chips=125, chips_per_host=1, faults_per_host_day=rate, days=3650, runs=4)
    assert found.interrupted_day_share == approx(0.848808, abs=0.007)


def test_12500_nodes_fail_every_8_minutes():
    found = goodput(chips=100_000, chips_per_host=8, faults_per_host_day=0.015, days=40, runs=4)
    assert found.faults_per_day == approx(187.5, rel=0.015)
    assert 1440 / found.interruptions_per_day == approx(7.68, rel=0.015)


@pytest.mark.parametrize("count", [419, 466])
def test_the_interruptions_of_llama_3(count):
    rate = count / 54 / 2048
    found = goodput(chips=16_384, chips_per_host=8, faults_per_host_day=rate, days=54, runs=16)
    assert 54 * found.interruptions_per_day == approx(count, rel=0.03)
    per_chip_hour = count / (16_384 * 54 * 24)
    assert found.interruptions_per_1000_chip_hours == approx(1000 * per_chip_hour, rel=0.03)


@pytest.mark.parametrize(("recovery", "expected"), [("all", 0.4444), ("replica", 0.8009)])
def test_ft_hsdp(recovery, expected):
    every_18_minutes = [(n % 12, n * 1080) for n in range(80)]
    found = goodput(
        chips=48,
        replicas=12,
        trace=every_18_minutes,
        days=1,
        checkpoint_seconds=0,
        restart_seconds=600,
        stall_seconds=180,
        recovery=recovery,
    )
    assert found.goodput == approx(expected, abs=5e-5)


def test_dlrovers_gain_is_within_reach():
    """Its report gives no set-up. This one is assumed, with the fault rate fitted to the 69%."""
    job = dict(chips=2048, chips_per_host=8, faults_per_host_day=0.021, days=365)
    job |= dict(checkpoint_bytes=65e9 * 14, storage_bytes_per_second=3e9)
    before = goodput(**job, detection_seconds=600, restart_seconds=1800)
    after = goodput(**job, checkpoint="memory", detection_seconds=300, restart_seconds=600)
    assert before.goodput == approx(0.69, abs=0.01)
    assert after.goodput == approx(0.95, abs=0.015)


@pytest.mark.parametrize(
    ("days", "tolerance"), [(2, 0.012), pytest.param(20, 0.003, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize(
    ("wiring", "size", "expected"),
    [
        ("optical", 1024, 0.747),
        ("optical", 2048, 0.500),
        ("optical", 3072, 0.742),
        ("fixed", 1024, 0.076),
        ("fixed", 2048, 0.006),
        ("fixed", 3072, 0.000),
    ],
)
def test_the_usable_share_of_a_pod(wiring, size, expected, days, tolerance):
    repair = 120  # short, so that the healthy start is soon forgotten
    found = goodput(
        chips=size,
        spare_chips=4096 - size,
        wiring=wiring,
        repair_seconds=repair,
        faults_per_host_day=-math.log(0.99) * DAY / repair,  # each host is up 99% of the time
        days=days,
        runs=1,
        restart_seconds=0,
    )
    assert found.usable_share == approx(expected, abs=tolerance)


def test_3_of_63_nodes_cause_over_half_of_the_faults():
    def share_of_the_worst_three(**offenders):
        settings = dict(chips=63, chips_per_host=1, faults_per_host_day=0.1, days=365)
        events = events_of(Scenario.of(settings | offenders), None, 0)
        counts = Counter(host for _, kind, host in events if kind == FAULT)
        assert counts.total() == approx(63 * 36.5, rel=0.07)  # the mean rate stays
        return sum(count for _, count in counts.most_common(3)) / counts.total()

    assert share_of_the_worst_three() < 0.08
    assert share_of_the_worst_three(offender_share=3 / 63) == approx(0.5, abs=0.03)
    assert share_of_the_worst_three(offender_share=3 / 63, offender_factor=25) > 0.5


@pytest.fixture
def public_trace(public_data):
    return public_data("infinitehbd") / "fault_trace.json"


def test_the_public_trace_reads_as_described(public_trace):
    trace = read_trace(public_trace)
    assert (len(trace.hosts), len(set(trace.hosts)), trace.last_seconds // DAY) == (584, 231, 348)
    assert np.count_nonzero(trace.length_seconds == 0) == 14
    down_until, overlaps = {}, 0
    for host, start, end in zip(trace.hosts, trace.start_seconds, trace.end_seconds, strict=True):
        overlaps += start < down_until.get(host, 0)
        down_until[host] = max(end, down_until.get(host, 0))
    assert overlaps == 2


def test_the_public_trace_replays(public_trace):
    events = json.loads(public_trace.read_text())
    starts = sorted({x["event_time"] * DAY for x in events if x["event_type"] == "fault_start"})
    found = goodput(chips=3200, chips_per_host=8, trace=public_trace, interval_seconds=3600, runs=2)
    days = found.settings["days"]
    assert found.faults_per_day * days == approx(584)
    assert 584 / 400 / int(days) == approx(0.00420, abs=5e-6)
    assert found.interruptions_per_day * days == approx(len(starts))

    *spans, last = np.diff([-300, *starts, days * DAY]) - 300
    saved = sum(max(span, 0) // 3660 * 3600 for span in spans)
    at_the_end = last // 3660 * 3600 + min(last % 3660, 3600)
    assert found.goodput == approx((saved + at_the_end) / (days * DAY))


@pytest.mark.parametrize("spares", [0, 8, 24])
def test_a_job_waits_while_the_public_trace_has_more_hosts_down_than_spares(public_trace, spares):
    events = json.loads(public_trace.read_text())
    open_faults, waited, before = Counter(), 0, 0
    for event in events:
        waited += (event["event_time"] - before) * (len(+open_faults) > spares)
        before = event["event_time"]
        open_faults[event["node_id"]] += 1 if event["event_type"] == "fault_start" else -1
    found = goodput(chips=400 - spares, spare_chips=spares, chips_per_host=1, trace=public_trace)
    assert found.lost["repair"] == approx(waited / before)
    assert waited > 0
