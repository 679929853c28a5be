import json
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("jax")

PROGRAMS = """import jax, tpusim
halved = tpusim.from_jax(lambda x: x >> 1)
draw = tpusim.from_jax(lambda key, size=4: jax.random.bits(key, (size,)))
from jax.experimental import pallas as pl
def body(x, out): out[0, 0] = x[...].sum()
total = tpusim.from_jax(pl.pallas_call(body, jax.ShapeDtypeStruct((1, 1), "float32")))
"""
WORDS = np.uint32([2**32 - 1, 2**31])


@pytest.fixture(autouse=True)
def _files(cli):
    Path("p.py").write_text(PROGRAMS)
    np.save("words.npy", WORDS)


def test_a_file_of_uint32_stays_unsigned(cli):
    assert cli("run p.py:halved words.npy --out y.npy").code == 0
    assert np.load("y.npy").dtype == np.uint32
    assert np.array_equal(np.load("y.npy"), WORDS >> 1)


@pytest.mark.slow
def test_a_file_may_hold_a_raw_key(cli):
    ran = json.loads(cli("run p.py:draw words.npy --set size=8 --timing-only --json").out)
    tuned = json.loads(cli("tune p.py:draw words.npy --space size=8 --json").out)
    assert ran["cycles"] == tuned["best"]["cycles"]
    assert cli("run p.py:draw words.npy --check").code == 0


@pytest.mark.filterwarnings("default")
def test_a_warning_is_one_line(cli):
    code, _, err = cli("run p.py:total 8x128:f32")
    assert (code, err.count("\n")) == (0, 1)
    assert err.startswith("warning: p.py:5: JAX's TPU lowering refuses")


@pytest.mark.filterwarnings("ignore::tpusim.PortabilityWarning")
def test_a_pallas_kernel_is_checked_against_the_interpreter(cli):
    code, out, _ = cli("run p.py:total 8x128:f32 --check")
    assert code == 0 and "passed" in out
