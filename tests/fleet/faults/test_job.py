"""What faults do to the job: cases worked by hand, and a model that counts each second."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

from tpusim.fleet import goodput
from tpusim.fleet.faults.checkpoints import margin
from tpusim.fleet.faults.host_events import FAULT, RECOVERY, REPAIR, SLOWING
from tpusim.fleet.faults.job_timeline import simulate
from tpusim.fleet.faults.scenario import Scenario

SECONDS = 675  # 1/128 of a day, which a float holds exactly
DAYS = SECONDS / 86_400


def second_by_second(hurt_hosts, interval, pause, detection, restart, copy, in_memory):
    """The steps that are kept, of a second each. A copy to memory takes 1 s."""
    done = saved = stored = phase = noticed = resumes = 0
    copying, wiped = None, False
    for now in range(SECONDS):
        wiped &= now < resumes
        if hosts := hurt_hosts.get(now):
            wiped |= hosts > 1
            done = saved = stored if wiped else saved
            noticed = now + detection if now >= noticed else noticed
            resumes = noticed + restart + (1 if in_memory and not wiped else copy)
            phase, copying = 0, None
        if now < resumes:
            continue
        done, phase = done + (phase < interval), phase + 1
        if copying and copying[0] == now:
            stored, copying = copying[1], None
        if phase == interval + pause + (1 if in_memory else copy):
            saved, phase = done, 0
            if not in_memory:
                stored = saved
            elif not copying:
                copying = (now + copy, saved)
    return done


@settings(max_examples=80)
@given(
    st.dictionaries(st.integers(0, SECONDS - 1), st.integers(1, 2), min_size=1, max_size=12),
    st.integers(1, 40),
    *[st.integers(0, 12)] * 3,
    st.sampled_from([1, 4, 16, 64]),
    st.booleans(),
)
def test_it_agrees_with_counting_each_second(
    hurt_hosts, interval, pause, detection, restart, copy, in_memory
):
    found = goodput(
        chips=8,
        days=DAYS,
        runs=1,
        trace=[(host, now) for now, hosts in hurt_hosts.items() for host in range(hosts)],
        interval_seconds=interval,
        checkpoint="memory" if in_memory else "storage",
        checkpoint_seconds=pause,
        checkpoint_bytes=64,
        storage_bytes_per_second=64 / copy,
        memory_bytes_per_second=32,
        detection_seconds=detection,
        restart_seconds=restart,
    )
    kept = second_by_second(hurt_hosts, interval, pause, detection, restart, copy, in_memory)
    assert found.goodput * SECONDS == approx(kept, abs=1e-6)


def test_each_second_goes_to_its_cause():
    found = goodput(
        chips=4,
        spare_chips=0,
        days=DAYS,
        trace=[("a", 250, 300)],
        interval_seconds=100,
        checkpoint_seconds=10,
        detection_seconds=20,
        restart_seconds=40,
    )
    lost = {cause: share * SECONDS for cause, share in found.lost.items()}
    expected = dict(checkpoints=50, rework=30, detection=20, repair=30, restart=40, stragglers=0)
    assert lost == approx(expected)
    assert found.goodput * SECONDS == approx(505)


def history_of(faults=(), slow=(), **given):
    """Spells are (host, start, end)."""
    scenario = Scenario.of(dict(chips_per_host=1, days=DAYS, restart_seconds=10) | given)
    events = [
        event
        for spells, opens, closes in ((faults, FAULT, REPAIR), (slow, SLOWING, RECOVERY))
        for host, start, end in spells
        for event in ((start, opens, host), (end, closes, host))
    ]
    return simulate(scenario, sorted(events))


def test_a_spare_that_is_down_is_not_used():
    history = history_of([(2, 0, 150), (0, 100, 500)], chips=2, spare_chips=1)
    assert (history.lost_seconds["repair"], list(history.interruption_seconds)) == (50, [100])


def test_a_host_is_down_until_its_last_fault_ends():
    history = history_of([(0, 100, 200), (0, 150, 300)], chips=1, spare_chips=0)
    assert (history.lost_seconds["repair"], len(history.interruption_seconds)) == (200, 1)


@pytest.mark.parametrize(("wiring", "waited"), [("any", 0), ("optical", 100), ("fixed", 200)])
def test_a_spare_replaces_a_host_a_cube_or_a_slice(wiring, waited):
    history = history_of([(0, 100, 300), (64, 200, 300)], chips=128, spare_chips=64, wiring=wiring)
    assert history.lost_seconds["repair"] == waited


@pytest.mark.parametrize(("after", "struck"), [(None, [100, 200, 300]), (2, [100, 200])])
def test_an_isolated_host_is_the_last_spare_to_be_used(after, struck):
    faults = [(0, 100, 101), (0, 110, 111), (2, 120, 121), (1, 200, 201), (0, 300, 301)]
    history = history_of(faults, chips=1, spare_chips=2, isolate_after=after)
    assert list(history.interruption_seconds) == struck


def test_isolating_offenders_spares_the_job_their_faults():
    job = dict(chips=512, spare_chips=64, offender_share=0.05, faults_per_host_day=0.02, days=200)
    plain, isolating = goodput(**job, runs=2), goodput(**job, runs=2, isolate_after=4)
    assert isolating.faults_per_day == plain.faults_per_day
    with_no_offender = 128 * 0.02 / (0.95 + 0.05 * 20)
    assert with_no_offender < isolating.interruptions_per_day < 0.9 * plain.interruptions_per_day


REPLICAS = dict(chips=4, replicas=2, recovery="replica", spare_chips=0, stall_seconds=4)


def test_the_other_replicas_work_on_while_one_waits():
    history = history_of([(0, 100, 200)], **REPLICAS, detection_seconds=6)
    assert history.work_seconds[-1] == SECONDS - 6 - 4 - (210 - 110) / 2
    assert not history.rollback_seconds


def test_losing_the_last_replica_rolls_back_and_survivors_pool_their_hosts():
    history = history_of([(0, 100, 500), (2, 200, 500)], **REPLICAS)
    assert list(history.rollback_seconds) == [196]
    assert history.work_seconds[-1] == 100 + 96 / 2 + (510 - 210) / 2 + SECONDS - 510


def test_the_slowest_host_sets_the_pace_unless_it_is_a_spare():
    slow = [(0, 100, 200), (1, 150, 250), (2, 400, 600)]
    history = history_of(slow=slow, chips=2, spare_chips=1, straggler_slowdown=3)
    assert history.lost_seconds["stragglers"] == approx(100)


def test_stragglers_cost_the_time_in_which_any_host_is_slow():
    found = goodput(chips=400, faults_per_host_day=0, stragglers_per_host_day=0.12, days=200)
    any_slow = 1 - math.exp(-100 * 0.12 / 24)
    assert found.goodput == approx(1 - any_slow * (1 - 1 / 1.5), abs=0.004)


def test_a_rack_fails_as_one_interruption():
    found = goodput(chips=640, faults_per_host_day=0, faults_per_rack_day=0.1, days=200)
    assert found.interruptions_per_day == approx(1, rel=0.08)
    assert found.faults_per_day == approx(16 * found.interruptions_per_day)


@pytest.mark.parametrize(("hosts", "faults"), [(400, 400), (1200, 1200), (100, 100)])
def test_a_trace_keeps_its_rate_on_another_number_of_hosts(hosts, faults):
    trace = [(host, 1000 * host + 7) for host in range(400)]
    found = goodput(chips=4 * hosts, trace=trace, trace_hosts=400, runs=2)
    assert found.faults_per_day * found.settings["days"] == approx(faults)


def test_the_last_fault_of_a_trace_is_in_the_run():
    for seconds in [x for x in range(1000, 2000) if x / 86_400 * 86_400 < x][:3]:
        assert goodput(chips=4, trace=[(0, seconds)], runs=1).faults_per_day > 0


@settings(max_examples=40)
@given(
    wiring=st.sampled_from(["any", "optical", "fixed"]),
    recovery=st.sampled_from(["all", "replica"]),
    checkpoint=st.sampled_from(["storage", "memory"]),
    spare_chips=st.sampled_from([0, 64, 256]),
    isolate_after=st.sampled_from([None, 1]),
    detection_seconds=st.floats(0, 2000),
    repair_seconds=st.floats(0, 9000),
    faults_per_rack_day=st.floats(0, 2),
    stragglers_per_host_day=st.floats(0, 0.5),
    seed=st.integers(0, 99),
)
def test_goodput_and_the_losses_are_all_of_the_time(**given):
    job = dict(chips=256, replicas=2, faults_per_host_day=0.2, checkpoint_bytes=1e12)
    found = goodput(days=2, runs=1, **job, **given)
    assert found.goodput + sum(found.lost.values()) == approx(1)
    assert min(found.goodput, *found.lost.values()) >= -1e-12


@pytest.mark.parametrize(("count", "t"), [(2, 12.706), (3, 4.303), (8, 2.365), (1000, 1.962)])
def test_the_margin_follows_students_table(count, t):
    samples = np.arange(float(count))
    assert margin(samples) == approx(t * samples.std(ddof=1) / math.sqrt(count), rel=5e-4)
