"""A budget bounds the traces too, and is spent only on choices that run."""

import numpy as np
import pytest

import tpusim
from tpusim import PortabilityWarning, Shape, tune
from tpusim import lang as tl

X = Shape((4096, 4096), "f32")


@pytest.fixture
def traced():
    return []


@pytest.fixture
def program(traced):
    def double(x, block_rows=128, block_columns=128, block_inner=128):
        """Like splash attention, it has one size that must divide another."""
        traced.append((block_rows, block_columns, block_inner))
        assert block_columns % block_inner == 0

        def body(x_ref, out_ref):
            for start in range(0, block_columns, block_inner):
                out_ref[:, start : start + block_inner] = x_ref[:, start : start + block_inner] * 2

        spec = tl.BlockSpec((block_rows, block_columns), lambda i, j: (i, j))
        grid = x.shape[0] // block_rows, x.shape[1] // block_columns
        return tl.kernel(body, x, grid=grid, in_specs=[spec], out_specs=spec)(x)

    return double


@pytest.mark.parametrize("budget", [1, 4, 12])
def test_a_small_budget_traces_little_and_every_trial_runs(program, traced, budget):
    found = tune(program, X, budget=budget)
    assert [trial.error for trial in found.trials] == [None] * budget
    assert len(traced) <= 12 + 4 * budget
    assert min(map(min, traced)) >= 32
    assert found.best.cycles <= found.untuned[0].cycles


def test_in_a_given_space_a_refusal_is_free_and_an_overflow_rules_out_larger_tiles(program, traced):
    sizes = [128, 256, 512, 1024, 2048, 4096]
    space = dict.fromkeys(("block_rows", "block_columns", "block_inner"), sizes)
    found = tune(program, X, space=space, budget=8, chip=tpusim.chip("v5e", vmem_limit_bytes=2**22))
    assert [trial.error for trial in found.trials] == [None] * 8
    overflows = [x for x in traced if x[1] >= x[2] and 16 * x[0] * x[1] > 2**22]
    first_batch = traced[:5]
    assert overflows and not any(
        np.greater_equal(x, earlier).all()
        for earlier in set(overflows) & set(first_batch)
        for x in traced[5:]
    )


def test_a_search_gives_up_if_nothing_runs(program, traced):
    space = {"block_columns": [128], "block_inner": range(129, 1000)}
    found = tune(program, X, space=space, budget=3)
    assert len(found.trials) == 3 and len(traced) <= 12
    with pytest.raises(tpusim.Error, match="no choice fits"):
        _ = found.best


def buffered(x, depth):
    def body(x_ref, out_ref):
        out_ref[...] = x_ref[...]

    spec = tl.BlockSpec((8, 128), lambda i: (i, 0), pipeline_mode=tl.Buffered(depth))
    return tl.kernel(body, x, grid=32, in_specs=[spec], out_specs=spec)(x)


def test_the_winners_warnings_are_given_and_strict_rules_it_out(tmp_path):
    x, record = Shape((256, 128), "f32"), tmp_path / "record.jsonl"
    with pytest.warns(PortabilityWarning, match="at most 2 buffers") as shown:
        found = tune(buffered, x, space={"depth": [2, 3, 4]}, resume=record)
    assert found.best.warnings == (str(shown[0].message),) and len(shown) == 1
    assert "Warning for #1" in found.table()
    assert tpusim.Tuning.load(record).trials == found.trials

    found = tune(buffered, x, space={"depth": [2, 3, 4]}, strict=True)
    assert [trial.params["depth"] for trial in found.trials if trial.error is None] == [2]
    with pytest.raises(tpusim.Error, match="at most 2 buffers"):
        tune(buffered, x, space={"depth": [3]}, strict=True)
