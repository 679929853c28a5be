import json
from dataclasses import fields
from pathlib import Path

import pytest

from tpusim.fleet import goodput
from tpusim.fleet.faults.scenario import Scenario

JOB = "fleet goodput --chips 1024 --days 10 --runs 2"


def test_it_prints_the_report_or_json(cli):
    found = goodput(6, chips=1024, days=10, runs=2)
    assert cli(f"{JOB} --step 6").out.split() == repr(found).split()
    assert json.loads(cli(f"{JOB} --step 6 --json").out) == found.to_dict()


def test_the_help_and_the_docs_name_every_setting(cli):
    page = (Path(__file__).parents[2] / "docs/goodput.md").read_text("utf-8")
    shown = cli("fleet goodput --help").out
    for setting in fields(Scenario):
        assert f"--{setting.name.replace('_', '-')} " in shown
        assert f"`{setting.name}`" in page


def test_a_trace_replays(cli):
    Path("faults.csv").write_text("Node;Start (h);End (h)\na;1,5;2\nb;30;31\n")
    found = json.loads(cli(f"{JOB} --trace faults.csv --json").out)
    assert found["interruptions_per_day"] == 0.2


def test_a_sweep_is_printed_and_plotted(cli_json):
    line = f"{JOB} --sweep checkpoint-bytes=1e12,4e12 --sweep checkpoint=storage,memory"
    runs = cli_json(f"{line} --plot sweep.svg")["runs"]
    assert runs[1]["setting"] == dict(checkpoint_bytes=1e12, checkpoint="memory")
    assert "<svg" in Path("sweep.svg").read_text("utf-8")


@pytest.mark.slow
def test_processes_give_the_same_sweep(cli):
    assert cli(f"{JOB} --sweep seed=1,2 --jobs 2").out == cli(f"{JOB} --sweep seed=1,2").out != ""


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--step -1", "step must be"),
        ("--trace missing.csv", "cannot read missing.csv"),
        ("--plot goodput.txt", ".png"),
        ("--sweep sed=1,2", "did you mean 'seed'"),
        ("--sweep seed", "--sweep takes a name"),
        ("--jobs 2", "add --sweep"),
    ],
)
def test_bad_options_are_refused(refusal, options, cause):
    assert cause in refusal(f"{JOB} {options}")
