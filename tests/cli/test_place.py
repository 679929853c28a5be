"""`tpusim fleet place`."""

import json
from pathlib import Path

import pytest

PLACE = "fleet place nodes.csv jobs.csv"


@pytest.fixture(autouse=True)
def files(cli):
    Path("nodes.csv").write_text("count,cpu_cores,accelerators\n2,8,4\n")
    Path("jobs.csv").write_text("count,cpu_cores,accelerators,duration_hours\n8,4,1,1\n")
    Path("mine.py").write_text(
        "def spread(job, free, capacity):\n    return free.accelerators\n"
        "def broken(job, free, capacity):\n    return free.gpus\n"
    )


def test_the_report(cli):
    code, out, err = cli(f"{PLACE} --dollars-per-hour 2 --plot run.png")
    assert (code, err) == (0, "")
    rows = [" ".join(line.split()) for line in out.splitlines()]
    assert rows[0] == "best_fit: 8 jobs on 2 nodes with 8 accelerators"
    assert {"Allocated 50.00% 4.0", "for CPU 25.00% 2.0"} <= set(rows)
    assert "$8 in this run" in out
    assert Path("run.png").read_bytes().startswith(b"\x89PNG")


def test_json(cli):
    record = json.loads(cli(f"{PLACE} --fill 2 --json").out)
    assert (record["format"], record["jobs"], record["stranded_accelerators"]["cpu"]) == (1, 16, 4)


def test_policies_are_compared(cli):
    lines = cli(f"{PLACE} --policy all,mine.py:spread").out.splitlines()
    assert [line.split()[1] for line in lines] == ["completion_s", *["5,400"] * 8]
    assert "spread" in lines[-1]


@pytest.mark.slow
def test_a_users_policy_is_swept_in_processes(cli):
    line = f"{PLACE} --policy fgd,mine.py:spread --sweep seed=0,1 --json"
    here = cli(line)
    assert len(json.loads(here.out)["runs"]) == 4
    assert cli(f"{line} --jobs 2") == here


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("fleet place nodes.csv", "name the file of jobs after it"),
        ("fleet place jobs.csv nodes.csv", "give the file of nodes first"),
        ("fleet place nodes.csv none.csv", "cannot read none.csv"),
        (f"{PLACE} --policy fdg", "unknown policy 'fdg'"),
        (f"{PLACE} --policy mine.py:broken", "mine.py:4: AttributeError"),
        (f"{PLACE} --policy fgd,mine.py:broken", "no attribute 'gpus'"),
        (f"{PLACE} --fill nan", "fill"),
        (f"{PLACE} --sweep fil=1,2", "did you mean 'fill'"),
    ],
)
def test_refusals(refusal, line, cause):
    assert cause in refusal(line)
