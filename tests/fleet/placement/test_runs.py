"""Queues, shared storage, stranding and its cost."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from io import BytesIO

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tpusim import Error
from tpusim.fleet import sweep
from tpusim.fleet.placement import Job, Node, place
from tpusim.fleet.placement.policies import NAMES
from tpusim.fleet.placement.resources import FIELDS, RESOURCES

NODE = Node(cpu_cores=8, accelerators=4, storage_bandwidth=10)


def job(arrival=0, duration=100, accelerators=1, **asks):
    return Job(
        accelerators=accelerators, arrival_seconds=arrival, duration_seconds=duration, **asks
    )


def times(result):
    return [(each.start_seconds, each.finish_seconds) for each in result.assignments]


def causes(result):
    return {cause: amount for cause, amount in result.stranded_accelerators.items() if amount}


def test_a_job_waits_for_room_and_a_smaller_one_passes_it():
    result = place([NODE], [job(1000, 100, 3), job(1010, 50, 4), job(1020, 30, 1)])
    assert times(result) == [(0, 100), (100, 150), (20, 50)]
    assert result.waiting_seconds == pytest.approx({"mean": 30, "median": 0, "p95": 81, "max": 90})
    assert result.completion_seconds["mean"] == pytest.approx(90)
    assert result.allocation == pytest.approx((300 + 200 + 30) / (4 * 150))
    assert causes(result) == pytest.approx({"accelerators": (10 + 50) / 150})


def test_speedup_brings_arrivals_closer():
    assert times(place([NODE], [job(40), job(0)], speedup=4)) == [(0, 100), (10, 110)]


def test_waiting_matches_erlangs_formula():
    rng, count = np.random.default_rng(0), 10_000
    arrivals, durations = rng.exponential(1, (2, count))
    jobs = list(map(job, arrivals.cumsum(), durations))
    result = place([Node(accelerators=2)], jobs, "first_fit")
    assert result.waiting_seconds["mean"] == pytest.approx(1 / 3, rel=0.15)  # M/M/2, half loaded


def test_jobs_that_share_saturated_storage_stretch_until_one_leaves():
    jobs = [job(storage_bandwidth=2, duration=300), job(storage_bandwidth=16), job()]
    result = place([NODE], [*jobs, job(storage_bandwidth=8, duration=50)])
    # The two greedy jobs get 4 each for 100 s. Then the one that is left gets 8.
    assert [finish for _, finish in times(result)] == pytest.approx([300, 250, 100, 100])
    assert result.stretch["max"] == pytest.approx(2.5)
    assert result.stalled_accelerators == pytest.approx((150 + 50) / 300)
    assert result.waste_dollars == pytest.approx(200 / 3600 * 3)


def test_a_job_that_reserves_storage_waits_instead():
    jobs = [job(storage_bandwidth=10)] * 2
    assert times(place([NODE], jobs, "ragp")) == [(0, 200)] * 2
    result = place([NODE], jobs, "ragp_io")
    assert times(result) == [(0, 100), (100, 200)]
    assert causes(result) == pytest.approx({"storage": 0.5})  # of three idle, one is wanted


@pytest.mark.parametrize("row", [0, 1, 3, 4, 5, 6])
def test_the_resource_that_runs_out_takes_the_blame(row):
    plenty = dict.fromkeys(FIELDS, 8)
    greedy = Job(**dict.fromkeys(FIELDS, 1) | {FIELDS[row]: 4})
    assert causes(place([Node(**plenty)], [greedy] * 9, reserve_io=True)) == {RESOURCES[row]: 6}


def test_fragments_and_models_take_blame_too():
    assert causes(place([NODE], [Job(accelerators=0.75)] * 6)) == {"accelerators": 1}
    nodes = [replace(NODE, model=model) for model in ("v4", "v5e")]
    assert causes(place(nodes, [Job(accelerators=4, models=("v4",))] * 2)) == {"model": 4}


def test_ten_tenths_fill_an_accelerator():
    result = place([Node(accelerators=1)], [Job(accelerators=0.1)] * 11)
    assert (result.allocation, result.unplaced_jobs, causes(result)) == (1, 1, {})


def test_a_job_that_could_never_run_strands_nothing():
    result = place([NODE], [job(), job(accelerators=8)])
    assert (result.unplaced_jobs, result.oversized_jobs, causes(result)) == (1, 1, {})
    assert "1 would fit no node" in repr(result)


def test_a_tenth_of_a_thousand_accelerators_costs_2_6_million_a_year():
    nodes = [Node(cpu_cores=9, accelerators=10)] * 100
    result = place(nodes, [Job(cpu_cores=1, accelerators=1)], fill=1.3)
    assert (result.jobs, result.allocation) == (1300, 0.9)
    assert result.waste_dollars_per_year == pytest.approx(2_628_000)


JOBS = st.builds(
    job,
    st.integers(0, 20),
    st.integers(0, 30),
    st.sampled_from([0, 0.3, 0.5, 1, 2, 4]),
    cpu_cores=st.integers(0, 8),
    storage_bandwidth=st.integers(0, 15),
)


@settings(max_examples=100)
@given(st.lists(JOBS, min_size=1, max_size=12), st.sampled_from(NAMES))
def test_every_job_runs_and_no_node_gives_more_than_it_has(jobs, policy):
    nodes = [NODE, replace(NODE, accelerators=2)]
    result = place(nodes, jobs, policy)
    first = min(each.arrival_seconds for each in jobs)
    for asks, node, start, finish in result.assignments:
        assert start >= asks.arrival_seconds - first
        assert finish - start >= asks.duration_seconds - 1e-9
        beside = [x for x, at, a, b in result.assignments if at == node and a <= start < b]
        assert sum(each.cpu_cores for each in beside) <= 8
        assert sum(each.accelerators for each in beside) <= nodes[node].accelerators + 1e-9
    span = result.makespan_seconds
    work = sum(each.accelerators * each.duration_seconds for each in jobs)
    assert (6 * result.allocation - result.stalled_accelerators) * span == pytest.approx(work)
    assert sum(each.storage_bandwidth * each.duration_seconds for each in jobs) <= 20 * span + 1e-6
    assert sum(result.stranded_accelerators.values()) <= 6 * (1 - result.allocation) + 1e-9
    json.dumps(result.to_dict(), allow_nan=False)


def test_on_the_io_heavy_load_ragp_io_finishes_sooner_and_waits_longer():
    blind, aware = place(policy="ragp"), place(policy="ragp_io")
    assert aware.completion_seconds["mean"] < 0.97 * blind.completion_seconds["mean"]
    assert aware.stalled_accelerators < blind.stalled_accelerators / 4
    assert aware.waiting_seconds["mean"] > 2 * blind.waiting_seconds["mean"]


def test_a_seed_repeats_here_and_on_an_executor():
    jobs = [Job(cpu_cores=cores, accelerators=cores / 8) for cores in range(1, 9)]
    fixed = {"nodes": [NODE] * 9, "jobs": jobs, "policy": "random", "fill": 1}
    with ThreadPoolExecutor(2) as executor:
        found = sweep(place, {"seed": [0, 1]}, executor=executor, **fixed)
    records = [result.to_dict() for result in found.results]
    assert records == [place(seed=seed, **fixed).to_dict() for seed in (0, 1)]
    assert records[0]["timeline"] != records[1]["timeline"]


@pytest.mark.parametrize(
    ("jobs", "bars"), [([job(duration=0)], []), ([Job(accelerators=3)] * 2, [1])]
)
def test_the_plot_has_a_bar_for_each_cause(jobs, bars):
    figure = place([NODE], jobs).plot()
    figure.savefig(BytesIO(), dpi=20)
    assert [bar.get_width() for axes in figure.axes for bar in axes.patches] == bars


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: Node(accelerators=1.5), "whole number of accelerators"),
        (lambda: Node(cpu_cores="8"), "cpu_cores must be"),
        (lambda: Job(accelerators=1.5), "whole accelerators or a share"),
        (lambda: Job(duration_seconds=float("nan")), "duration_seconds must be"),
        (lambda: place([NODE]), "give the jobs as a file"),
        (lambda: place([job()], [NODE]), "give the nodes as a file"),
        (lambda: place([Node(cpu_cores=1)], [job()]), "no node has accelerators"),
        (lambda: place([NODE], [job(ram_bytes=1)]), "ram_bytes, but no node has any"),
        (lambda: place([NODE], [job(cpu_cores=8000)]), "no job fits any node"),
        (lambda: place([NODE], [job(), Job()]), "job 1 has no duration"),
        (lambda: place([NODE], [job()], fill=1e9), "more than 500,000 jobs"),
        (lambda: place([NODE], [job()], fill=0), "fill must be"),
        (lambda: place([NODE], [job()], fill=1, speedup=2), "speedup is for"),
        (lambda: place(seed=1.5), "seed must be"),
        (lambda: place(reserve_io="no"), "reserve_io is True"),
    ],
)
def test_refusals(call, cause):
    with pytest.raises(Error, match=cause):
        call()
