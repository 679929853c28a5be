import csv
import json
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import tpusim

TUNE = "tune matmul 256x512 512x256"


def test_the_table_the_files_and_the_progress(cli):
    code, out, err = cli(
        f"{TUNE} --space bm=64,100,256 --set bk=256 --top 1 --csv t.csv --plot t.png"
    )
    assert code == 0
    rows = list(csv.DictReader(Path("t.csv").read_text().splitlines()))
    assert f"{int(rows[0]['cycles']):,}" in out
    assert f"{int(rows[1]['cycles']):,}" not in out
    assert "2 of 3 choices" in out
    assert "bm=100 must be a multiple of 8" in out
    assert "3/3 trials" in err
    assert Path("t.png").read_bytes().startswith(b"\x89PNG")


def test_json_is_what_python_gives(cli):
    _, out, _ = cli(
        f"{TUNE} --shapes 128x128,128x128 --chip v4,v6e --dtype bf16,e4m3 --space bm=128 "
        "--chip-set vmem_bytes=8MiB --chip-set hbm_bandwidth=4e11,8e11 --json"
    )
    shapes = [[(256, 512), (512, 256)], [(128, 128), (128, 128)]]
    space = {"shapes": shapes, "chip": ["v4", "v6e"], "dtype": ["bf16", "e4m3"], "bm": 128}
    space |= {"vmem_bytes": 2**23, "hbm_bandwidth": [4e11, 8e11]}
    x = tpusim.Shape((8, 8), "f32")
    assert json.loads(out) == tpusim.tune(tpusim.kernels.matmul, x, x, space=space).to_dict()
    assert len(json.loads(out)["bests"]) == 16


def test_group_sizes_keep_their_values_and_their_dtype(cli):
    np.save("sizes.npy", [24, 40])
    line = "tune grouped_matmul 64x128 2x128x128 sizes.npy --dtype bf16,e4m3 --budget 2 --json"
    assert len(json.loads(cli(line).out)["bests"]) == 2


def test_nothing_fits(cli):
    code, out, err = cli(f"{TUNE} --space bm=256 --chip-set vmem_bytes=16KiB --plot t.png")
    assert (code, out) == (2, "")
    assert "error: no choice fits" in err
    assert "of VMEM" in err


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--space bm", "--space takes"),
        ("--space bm=128,", "empty value"),
        ("--space bz=128", "no parameter 'bz'"),
        ("--space bm=128 --set bm=8", "both --set and --space"),
        ("--set bm=8 --set bk=128 --set bn=128", "--space NAME"),
        ("--chip-set mxu=64", "did you mean 'mxus'"),
        ("--chip v4,v9", "unknown chip"),
        ("--shapes 8x8", "all of the inputs"),
        ("--plot t.jpg", ".png"),
        ("--csv no/t.csv", "no folder"),
        ("--csv t.csv --resume t.csv", "also the --resume file"),
        ("--space bm=8 --resume .", "a folder"),
        ("--scheduler nonsense://x", "give one like"),
        ("--budget 0", "--budget"),
        ("--jobs 2 --scheduler x", "leave one"),
    ],
)
def test_bad_input(refusal, options, cause):
    assert cause in refusal(f"{TUNE} {options}")


def test_without_dask_the_extra_is_named(refusal, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    assert "pip install 'dask[distributed]'" in refusal(f"{TUNE} --scheduler tcp://127.0.0.1:8786")


def test_a_scheduler_that_is_not_there(refusal, monkeypatch):
    monkeypatch.setattr("tpusim.cli.executors.CONNECT_SECONDS", 0.2)
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        assert "cannot reach" in refusal(f"{TUNE} --scheduler 127.0.0.1:{ours.getsockname()[1]}")


@pytest.mark.slow
def test_a_killed_sweep_resumes_with_nothing_lost(cli):
    line, record = "tune matmul 512x256 256x512 --json", Path("r.jsonl")
    command = [sys.executable, "-m", "tpusim", *line.split(), "--resume", str(record)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not (
            record.exists() and record.read_text().count("\n") > 5
        ):
            time.sleep(0.005)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    kept = record.read_text()
    code, out, err = cli(f"{line} --resume {record}")
    assert code == 0
    finished = kept.count("\n") - 1
    assert f"({finished} resumed)" in err
    assert record.read_text().startswith(kept)
    assert out == cli(line).out
    assert tpusim.Tuning.load(record).to_dict()["trials"] == json.loads(out)["trials"]
