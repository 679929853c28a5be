"""`--topology`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = """
from functools import partial

import tpusim
from tpusim import pod

def dense(x, w):
    return pod.constrain(x, "x,y") @ pod.constrain(w, "y,_")

def tiled(x, w, bm=128):
    matmul = partial(tpusim.kernels.matmul, bm=bm)
    return pod.per_chip(matmul, ["x,y", "y,_"], ["x,_"], summed="y")(x, w)
"""

JAX_PROGRAM = """
import jax

mesh = jax.make_mesh((4,), ("i",), axis_types=(jax.sharding.AxisType.Auto,))

@jax.shard_map(mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P())
def total(x):
    return jax.lax.psum(x, "i")
"""


@pytest.fixture(autouse=True)
def program(tmp_path):
    (tmp_path / "mine.py").write_text(PROGRAM)


def test_run_checks_a_program_on_a_slice(cli_json):
    run = cli_json("run mine.py:dense 32x256 256x128 --topology 2x2 --check")
    assert run["check"]["ok"] and run["topology"] == "2x2"
    assert [each["name"] for each in run["collectives"]] == ["all_reduce"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--topology 2y2", "the topology is '2y2'"),
        ("--topology 64x64", "the largest v5e pod"),
        ("--topology 3x2", "do not divide"),
        ("--topology 4 --vcd a.vcd", "--vcd is for one chip"),
        ("--topology 4 --compare-dtypes", "--compare-dtypes is for one chip"),
    ],
)
def test_what_cannot_run_on_a_slice_is_refused(refusal, options, cause):
    assert cause in refusal(f"run mine.py:dense 32x256 256x128 {options}")


def test_a_scalesim_topology_takes_no_slice(refusal):
    Path("layers.csv").write_text("Layer,M,N,K,\nfirst,8,8,8,\n")
    assert "leave out --topology" in refusal("run layers.csv --topology 2x2")


def test_tune_times_its_trials_on_the_slice(cli, cli_json, refusal):
    line = "mine.py:tiled 512x256 256x128"
    tune = f"tune {line} --space bm=128,256 --resume trials.jsonl"
    tuned = json.loads(cli(f"{tune} --topology 2x2 --json").out)
    for trial in tuned["trials"]:
        run = cli_json(f"run {line} --set bm={trial['params']['bm']} --topology 2x2 --timing-only")
        assert (trial["cycles"], trial["bound"]) == (run["cycles"], "interconnect")
    assert len(tuned["trials"]) == 2 and "several chips" in str(tuned["accuracy"])
    assert "topology was 2x2, and is None" in refusal(tune)


@pytest.mark.slow
def test_jax_gets_a_device_for_each_chip(tmp_path):
    pytest.importorskip("jax")
    (tmp_path / "sums.py").write_text(JAX_PROGRAM)
    command = f"-m tpusim run {tmp_path}/sums.py:total 32x128 --topology 4 --check --json"
    environment = {k: v for k, v in os.environ.items() if k != "JAX_NUM_CPU_DEVICES"}
    done = subprocess.run([sys.executable, *command.split()], capture_output=True, env=environment)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["mesh"] == {"i": 4}
