"""The two gathers measured on v7. Both matches are fitted; these tests only keep them."""

import pytest

import tpusim
from benchmarks import embedding
from benchmarks.embedding import MEASURED_IDS, SPARSECORE_SECONDS, TENSORCORE_SECONDS


@pytest.mark.parametrize("count", [1 << 16, pytest.param(MEASURED_IDS, marks=pytest.mark.slow)])
def test_the_gathers_are_within_15_percent(count):
    scale = MEASURED_IDS / count
    ours = embedding.sparsecore_gather_seconds(count), embedding.tensorcore_gather_seconds(count)
    assert scale * ours[0] == pytest.approx(SPARSECORE_SECONDS, rel=0.15)
    assert scale * ours[1] == pytest.approx(TENSORCORE_SECONDS, rel=0.15)


def test_the_match_depends_on_the_fitted_figure():
    seconds = embedding.sparsecore_gather_seconds(1 << 16, tpusim.chip("v7", sparse_requests=16))
    assert 64 * seconds > 1.15 * SPARSECORE_SECONDS


def test_the_benchmark_runs_at_a_tiny_size():
    rows = list(embedding.measure(**embedding.TINY))
    assert all(row.ours > 0 for row in rows)
    assert sum(row.target is not None for row in rows) == 4
    assert not any(row.target for row in rows if "fitted" in row.name)
