"""`pytest --tpusim`, on the tests of a kernel's author."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tpusim import Error
from tpusim.emulator import baseline

pytest.importorskip("jax")

ROOT = Path(__file__).parents[2]
CONFTEST = "import jax\nassert jax.default_backend() == 'tpu'\n"
TESTS = """
import os
import jax, numpy as np, pytest
from absl.testing import parameterized
from jax.experimental import pallas as pl

pytestmark = pytest.mark.skipif("v6" not in jax.devices()[0].device_kind, reason="needs a v6e")


def double(rows):
    def twice(x_ref, out_ref):
        out_ref[...] = 2 * x_ref[...]

    x = np.ones((rows, 128), np.float32)
    assert (pl.pallas_call(twice, jax.ShapeDtypeStruct(x.shape, x.dtype))(x) == 2).all()


@pytest.fixture(scope="module")
def shared():
    double(8)


@pytest.fixture
def own():
    double(8)


def test_fixtures(shared, own):
    double(8)


def test_no_kernel():
    pass


def test_broken():
    double(8)
    assert "ROWS" in os.environ


class TestSizes(parameterized.TestCase):
    @parameterized.parameters(8, 256)
    def test_rows(self, rows):
        double(int(os.environ.get("ROWS", 256)) if rows == 256 else rows)
"""


@pytest.fixture
def run_pytest(tmp_path):
    (tmp_path / "test_mine.py").write_text(TESTS)

    def run(*arguments, **variables):
        command = [sys.executable, "-m", "pytest", "-p", "tpusim.emulator.pytest_plugin"]
        environment = os.environ | {"PYTHONPATH": str(ROOT)} | variables
        done = subprocess.run(
            [*command, *arguments], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        return done.returncode, done.stdout + done.stderr

    return run


@pytest.mark.slow
def test_a_test_that_slows_fails(run_pytest, tmp_path):
    (tmp_path / "conftest.py").write_text(CONFTEST)
    code, text = run_pytest("--tpusim=v6e", "--tpusim-save=cycles.json", "--numprocesses=1")
    assert code == 1 and "1 failed, 4 passed" in text
    saved = baseline.load(tmp_path / "cycles.json", "v6e")
    fixtures, small, large = (
        saved.pop(f"test_mine.py::{name}")
        for name in ("test_fixtures", "TestSizes::test_rows0", "TestSizes::test_rows1")
    )
    assert not saved and fixtures == 2 * small < 2 * large
    assert f"{large:,}         1  test_mine.py::TestSizes::test_rows1" in text

    compared = "--tpusim", "v6e", "--tpusim-baseline", "cycles.json"
    code, text = run_pytest(*compared, ROWS="512")
    assert code == 1 and "1 failed, 4 passed" in text
    assert "FAILED test_mine.py::TestSizes::test_rows1" in text
    assert f"against a baseline of {large:,}" in text and "new  test_mine.py::test_broken" in text
    assert run_pytest(*compared, "--tpusim-tolerance=50", ROWS="512")[0] == 0


ON_A_SLICE = """
import jax
from tests.distributed_pallas import blocks, sharded, shift

def test_ring():
    assert jax.device_count() == 6
    jax.jit(sharded(shift, x=6))(blocks(6))
"""


@pytest.mark.slow
def test_a_topology_gives_tests_their_devices(run_pytest, tmp_path):
    (tmp_path / "test_mine.py").write_text(ON_A_SLICE)
    options = "--tpusim=v6e", "--tpusim-topology=2x3", "--tpusim-save=cycles.json"
    assert run_pytest(*options, JAX_NUM_CPU_DEVICES="1")[0] == 0
    assert list(baseline.load(tmp_path / "cycles.json", "v6e 2x3")) == ["test_mine.py::test_ring"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--tpusim=v9", "v5e"),
        ("--tpusim-save=cycles.json", "need --tpusim=CHIP"),
        ("--tpusim=v5e --tpusim-baseline=missing.json", "cannot read missing.json"),
        ("--tpusim=v5e --tpusim-save=no/folder.json", "there is no folder"),
        ("--tpusim-topology=2x2", "needs --tpusim=CHIP"),
        ("--tpusim=v5e --tpusim-topology=2y2", "such as 8x16"),
        ("--tpusim=v5e --tpusim-tolerance=nan", "percentage"),
    ],
)
def test_bad_options_stop_it_before_any_test(run_pytest, arguments, message):
    code, text = run_pytest(*arguments.split())
    assert code == pytest.ExitCode.USAGE_ERROR and message in text and "Traceback" not in text


def test_loading_the_plugin_imports_nothing_heavy():
    script = (
        "import sys, tpusim.emulator.pytest_plugin;"
        "sys.exit(bool({'jax', 'numba', 'numpy'} & set(sys.modules)))"
    )
    subprocess.run([sys.executable, "-c", script], check=True, cwd=ROOT)


def test_saving_keeps_other_tests_and_chips(tmp_path):
    path = tmp_path / "cycles"
    baseline.save(path, "v5e", {"b": 2, "a": 1, "gone": 9})
    baseline.save(path, "v4", {"a": 5})
    baseline.save(path, "v5e", {"b": 3, "gone": 0})
    tests = {"v4": {"a": 5}, "v5e": {"a": 1, "b": 3}}
    assert path.read_text() == json.dumps({"format": 1, "tests": tests}, indent=2) + "\n"


@pytest.mark.parametrize("text", ['{"name": "my-package"}', "<<<<<<< HEAD", '{"format": 2}'])
def test_saving_never_replaces_another_file(tmp_path, text):
    (path := tmp_path / "cycles.json").write_text(text)
    with pytest.raises(Error, match=r"cycles\.json"):
        baseline.save(path, "v5e", {"a": 1})
    assert path.read_text() == text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not JSON"),
        ("[" * 100_000, "not JSON"),
        ("[]", "not a baseline"),
        ('{"format": 2}', "upgrade"),
        ('{"format": 1, "tests": {"v5e": {"a": "1"}}}', "not a baseline"),
        ('{"format": 1, "tests": {"v5e": {"a": 0}}}', "not a baseline"),
        ('{"format": 1, "tests": {"v4": {}}}', "no cycles for v5e, only for v4"),
    ],
    ids=range(7),
)
def test_a_bad_baseline_is_refused(tmp_path, text, message):
    (path := tmp_path / "cycles.json").write_text(text)
    with pytest.raises(Error, match=message):
        baseline.load(path, "v5e")
