import numpy as np
import pytest

from tpusim.sparsecore.random_ids import zipf_ids


@pytest.mark.parametrize("exponent", [0, 0.5, 1, 1.2, 5])
def test_the_ids_follow_zipfs_law(exponent):
    count = 200_000
    found = np.bincount(zipf_ids(count, 20, exponent, np.random.default_rng(0)), minlength=20)
    chances = np.arange(1.0, 21) ** -exponent
    expected = count * chances / chances.sum()
    assert found.sum() == count
    assert (abs(found - expected) <= 4 * np.sqrt(expected) + 1).all()


def test_the_tail_of_a_huge_table():
    ids = zipf_ids(100_000, 10**12, 1, np.random.default_rng(0))
    share = np.log(1000) / (np.log(1e12) + np.euler_gamma)  # of the harmonic series
    assert np.mean(ids >= 10**9) == pytest.approx(share, rel=0.02)
    assert not zipf_ids(9, 1, 1, np.random.default_rng(0)).any()
