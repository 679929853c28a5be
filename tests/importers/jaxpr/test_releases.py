"""What differs between releases of JAX."""

import re
from pathlib import Path

import jax
import numpy as np
import pytest
from jax import lax

import tpusim
from tpusim.importers.jaxpr import releases

X = np.linspace(-0.96, 0.96, 256, dtype=np.float32).reshape(2, 128)


def test_the_releases_called_tested_are_those_that_are_installed_for_tests():
    root = Path(__file__).parents[3]
    texts = [(root / name).read_text() for name in ("pyproject.toml", "Makefile")]
    assert tuple(re.findall(r"jax==([\d.]+)", "".join(texts))) == releases.TESTED


def test_another_release_runs_with_a_warning(monkeypatch):
    monkeypatch.setattr(jax, "__version__", "0.99.0")
    releases.warn_if_untested.cache_clear()
    with pytest.warns(UserWarning, match="tested with JAX .* and this is 0.99.0"):
        result = tpusim.run(tpusim.from_jax(lambda x: x + 1), X)
    assert np.array_equal(result.output, X + 1)


LATER = {
    "sinpi": (lambda x: lax.sinpi(x * 4), lambda x: np.sin(np.pi * x * 4)),
    "cospi": (lambda x: lax.cospi(x * 4), lambda x: np.cos(np.pi * x * 4)),
    "tanpi": (lambda x: lax.tanpi(x / 4), lambda x: np.tan(np.pi * x / 4)),
    "acospi": (lambda x: lax.acospi(x), lambda x: np.arccos(x) / np.pi),
    "atan2pi": (lambda x: lax.atan2pi(x, -x * x), lambda x: np.arctan2(x, -x * x) / np.pi),
    "exp2m1": (lambda x: lax.exp2m1(x), lambda x: np.exp2(x) - 1),
    "log2p1": (lambda x: lax.log2p1(x), lambda x: np.log2(1 + x)),
    "fmuladd": (lambda x: lax.fmuladd(x, x, -x), lambda x: x * x - x),
    "polynomial": (lambda x: lax.polynomial(x, [1, 5, 2]), lambda x: 1 + 5 * x + 2 * x * x),
}


@pytest.mark.parametrize("name", LATER)
def test_a_later_releases_function(name):
    if not hasattr(lax, name):
        pytest.skip(f"JAX {jax.__version__} has no {name}")
    function, expected = LATER[name]
    found = tpusim.run(tpusim.from_jax(function), X).output
    np.testing.assert_allclose(found, expected(X.astype(np.float64)), rtol=1e-5, atol=1e-6)
