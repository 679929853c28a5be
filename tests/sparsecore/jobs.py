"""Random jobs and chips for the SparseCores, and the check that both engines agree."""

import numpy as np
from hypothesis import strategies as st

import tpusim
from tests.graphs import assert_same_bits
from tests.strategies import random_array
from tpusim import sparsecore
from tpusim.sparsecore import Job, Lookup, Options, Update


@st.composite
def chips(draw):
    """Every figure that the SparseCores' timing depends on is redrawn."""
    figures = {
        "cores": st.integers(1, 3),
        "cores_share_hbm": st.booleans(),
        "signal_cycles": st.sampled_from([1, 2, 20]),
        "hbm_bandwidth": st.sampled_from([5e10, 8.19e11, 1e14]),
        "hbm_channels": st.sampled_from([1, 3, 16]),
        "hbm_run_bytes": st.sampled_from([0, 300]),
        "hbm_write_cost": st.sampled_from([1, 1.3]),
        "dma_latency_seconds": st.sampled_from([0, 2e-9, 3e-8]),
        "dma_write_delay_seconds": st.sampled_from([0, 1e-8]),
        "sparse_cores": st.integers(1, 5),
        "sparse_tiles": st.sampled_from([1, 2, 3, 16]),
        "sparse_lanes": st.sampled_from([1, 8, 16]),
        "sparse_requests": st.sampled_from([1, 2, 3, 24]),
        "sparse_sort_cycles": st.integers(1, 2),
        "spmem_bytes": st.sampled_from([1024, 1100, 1 << 16]),
        "spmem_latency_cycles": st.sampled_from([1, 2, 30]),
    }
    return tpusim.chip("v5p", **draw(st.fixed_dictionaries(figures)))


def random_lookup(
    rows=50, width=12, bags=30, *, dtype="f32", combiner="sum", weighted=True, special=False, seed=0
):
    """Skewed ids in ragged bags, some of which are empty."""
    rng = np.random.default_rng(seed)
    offsets = np.cumsum([0, *rng.choice([0, 1, 2, 3, 9], bags)])
    ids = (rng.random(offsets[-1]) ** 3 * rows).astype(int)
    weights = rng.uniform(0.25, 2, len(ids)).astype(np.float32) if weighted else None
    table = random_array((rows, width), dtype, seed, special=special)
    return Lookup(table, ids, offsets, weights, combiner)


def random_update(lookup, optimizer="adagrad", seed=1):
    gradients = np.random.default_rng(seed).standard_normal(lookup.output_shape, np.float32)
    return Update(lookup, gradients, optimizer, 0.3)


lookups = st.builds(
    random_lookup,
    rows=st.sampled_from([300, 1, 7, 64]),
    width=st.sampled_from([33, 1, 8, 40]),
    bags=st.sampled_from([25, 0, 1, 4, 90]),
    dtype=st.sampled_from(["f32", "bf16"]),
    combiner=st.sampled_from(["sum", "mean", "sqrtn"]),
    weighted=st.booleans(),
    special=st.booleans(),
    seed=st.integers(0, 99),
)
updates = st.builds(random_update, lookups, st.sampled_from(["sgd", "adagrad"]))


@st.composite
def jobs(draw):
    is_update = draw(st.booleans())
    work = draw(st.lists(updates if is_update else lookups, min_size=1, max_size=3))
    options = {
        "sharding": st.sampled_from(["mod", "block", "hash", *["replicated"] * (not is_update)]),
        "deduplicate": st.booleans(),
        "hot_rows": st.sampled_from([0, 1, 4]),
        "max_ids_per_partition": st.sampled_from([None, 150]),
        "max_unique_ids_per_partition": st.sampled_from([None, 9]),
    }
    return Job(work, Options(**draw(st.fixed_dictionaries(options))))


def loads(chip):
    """What the TensorCores take of HBM: any stretches, which may overlap or begin early."""
    pipes = st.integers(0, 0 if chip.cores_share_hbm else chip.cores - 1)
    stretches = st.tuples(pipes, st.integers(-50, 1500), st.integers(0, 120))
    return st.lists(stretches.map(lambda x: (x[0], x[1], x[1] + x[2])), max_size=12)


def assert_engines_agree(job, chip="v5p", load=None):
    fast, stepped = (sparsecore.run(job, chip, e, load=load) for e in ("fast", "stepped"))
    assert fast.record.cycles == stepped.record.cycles, "the cycles differ"
    assert fast.record.to_dict() == stepped.record.to_dict()
    assert fast.record.intervals() == stepped.record.intervals()
    assert_same_bits(fast.outputs or (), stepped.outputs or ())
    return fast
