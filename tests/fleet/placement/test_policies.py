"""Which node each policy picks, and the published allocations."""

from collections import Counter
from statistics import mean

import numpy as np
import pytest

from benchmarks.placement import FILES, FILL, PUBLISHED
from tpusim import Error
from tpusim.fleet.placement import Job, Node, place
from tpusim.fleet.placement.cluster import Cluster
from tpusim.fleet.placement.fgd import FragmentationGradient
from tpusim.fleet.placement.policies import FORMULAS, NAMES

NODES = [Node(cpu_cores=cores, accelerators=n) for cores, n in ((1, 8), (64, 8), (8, 2), (16, 4))]
JOB = Job(cpu_cores=4, accelerators=1)


def chosen(*args, **settings):
    return [each.node for each in place(*args, **settings).assignments]


@pytest.mark.parametrize(("policy", "node"), [("first_fit", 1), ("Best-Fit", 2), ("DotProd", 2)])
def test_the_node_that_a_policy_picks(policy, node):
    assert chosen(NODES, [JOB], policy) == [node]


def test_random_picks_any_node_that_fits():
    assert {chosen(NODES, [JOB], "random", seed=seed)[0] for seed in range(30)} == {1, 2, 3}


def test_dot_product_weighs_what_the_job_asks_for_and_best_fit_does_not():
    nodes = [Node(cpu_cores=100, accelerators=2), Node(cpu_cores=10, accelerators=8)]
    jobs = [Job(cpu_cores=1, accelerators=2)]
    assert (chosen(nodes, jobs, "dot_product"), chosen(nodes, jobs, "best_fit")) == ([0], [1])


def test_the_cosines_of_a_worked_example():
    demand = np.array([0.2, 0, 0.1, 0.1, 0, 0.2, 0])
    left = np.array([[0.2, 0, 0.35, 0.3, 0, 0.25, 0], [0.1, 0, 0.4, 0.3, 0, 0.02, 0]])
    cosines = FORMULAS["ragp_io"](demand, (left + demand).T)
    assert cosines == pytest.approx([0.9470, 0.8284], abs=5e-5)


def test_only_ragp_io_sees_storage():
    nodes = [
        Node(cpu_cores=8, accelerators=8, storage_bandwidth=1),
        Node(cpu_cores=7, accelerators=8, storage_bandwidth=8),
    ]
    jobs = [Job(cpu_cores=1, accelerators=1, storage_bandwidth=1)]
    assert (chosen(nodes, jobs, "ragp"), chosen(nodes, jobs, "ragp_io")) == ([0], [1])


def fragmentation(cores, free, load):
    """The paper's definition, a job at a time."""
    total = 0
    for job in load:
        usable = [share for share in free if share >= min(job.accelerators, 1)]
        runs = job.accelerators and job.cpu_cores <= cores and sum(usable) >= job.accelerators
        total += sum(free) - (sum(usable) if runs else 0)
    return total / len(load)


def test_fgd_scores_as_its_definition_says():
    rng = np.random.default_rng(0)
    nodes = [Node(cpu_cores=cores, accelerators=4) for cores in (16, 24, 32, 40)]
    sizes = zip(rng.integers(1, 9, 30), rng.choice([0, 0.25, 0.5, 0.75, 1, 2], 30), strict=True)
    load = [Job(cpu_cores=cores, accelerators=size) for cores, size in sizes]
    cluster = Cluster(nodes, load, reserve_io=False)
    policy, cores, seen = FragmentationGradient(cluster, rng), [16, 24, 32, 40], Counter()
    for number, job in enumerate(load):
        kind = cluster.kind_of[number]
        if not len(able := np.flatnonzero(cluster.fits(kind, slice(None)))):
            continue
        scores = policy.scores(number, able)
        for node, score in zip(able, scores, strict=True):
            after = cluster.devices[node].copy()
            after[policy.devices(kind, node)] -= min(job.accelerators, 1)
            growth = fragmentation(cores[node] - job.cpu_cores, after, load)
            growth -= fragmentation(cores[node], cluster.devices[node], load)
            assert score == int(100 / (1 + np.exp(growth)) + 1e-6)
            seen[score] += 1
        node = able[scores.argmax()]
        cluster.take(kind, node, policy.devices(kind, node))
        cores[node] -= job.cpu_cores
    assert len(seen) > 10


@pytest.mark.parametrize("policy", NAMES)
def test_jobs_without_accelerators_and_jobs_that_name_models(policy):
    nodes = [Node(cpu_cores=2, accelerators=1, model=model) for model in ("v4", "V5e")]
    assert chosen(nodes, [Job(cpu_cores=1, models=("v5e", "v6e"))] * 3, policy) == [1, 1, None]


def test_a_users_policy_sees_the_nodes_that_fit_in_their_own_units():
    offers = []

    def emptiest(job, free, capacity):
        offers.append(sorted(zip(free.cpu_cores, capacity.cpu_cores, strict=True)))
        return free.accelerators

    assert chosen(NODES, [JOB, JOB], emptiest) == [1, 1]
    assert offers[1] == [(8, 8), (16, 16), (60, 64)]


def test_a_users_policy_may_refuse_every_node():
    result = place(NODES, [JOB], lambda job, free, _: free.cpu_cores - np.inf)
    assert (result.unplaced_jobs, result.stranded_accelerators["policy"] > 0) == (1, True)


@pytest.mark.parametrize(
    ("policy", "cause"),
    [
        ("bestft", "did you mean 'best_fit'"),
        (None, "unknown policy None"),
        (lambda *_: 0, "a score for each of the 3 nodes"),
        (lambda *_: "first", "a score for each"),
        (lambda *_: [np.nan] * 3, "gave NaN"),
    ],
)
def test_a_bad_policy_is_refused(policy, cause):
    with pytest.raises(Error, match=cause):
        place(NODES, [JOB], policy)


@pytest.mark.slow
@pytest.mark.parametrize("policy", PUBLISHED)
def test_the_published_allocations(public_data, policy):
    files = [public_data("openb") / name for name in FILES]
    runs = [place(*files, policy, fill=FILL, seed=seed) for seed in range(5)]
    assert (runs[0].nodes, runs[0].accelerators) == (1213, 6212)
    assert mean(run.allocation for run in runs) == pytest.approx(PUBLISHED[policy], abs=0.005)
