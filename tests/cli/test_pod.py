import json
from pathlib import Path

import pytest

from tests.pod.test_planning import SMALL, even_work  # noqa: F401
from tpusim import pod

STEP = "pod step config.json --topology 2x2"


@pytest.fixture(autouse=True)
def config(cli, even_work):  # noqa: F811
    Path("config.json").write_text(json.dumps(SMALL))


def test_a_collective_with_faults_is_the_librarys(cli):
    line = "pod collective all_reduce 1MiB --topology 4x4 --dead-link 0,0+x --slow-link 1,1+y=0.5"
    expected = pod.collective(
        "all_reduce", 2**20, "v5e", "4x4", dead_links=["0,0+x"], slow_links={"1,1+y": 0.5}
    )
    assert json.loads(cli(f"{line} --json").out) == expected.to_dict()


def test_a_sweep_says_in_words_whether_a_step_fits(cli):
    rows = cli(f"{STEP} --sweep batch=4,400000 --microbatch 100000").out.splitlines()
    assert [row.split()[-1] for row in rows] == ["fits", "True", "False"]


def test_a_steps_choices_are_the_librarys(cli_json):
    flags = "--recompute-only mlpwi,context --offload qkv_proj,optimizer --weight-dtype bf16"
    choices = dict(recompute=["mlpwi", "context"], offload=["qkv_proj", "optimizer"])
    expected = pod.step(SMALL, topology="2x2", weight_dtype="bf16", **choices)
    assert cli_json(f"{STEP} {flags}") == expected.to_dict()
    assert cli_json(f"{STEP} --recompute --keep context")["activations"]["context"] == "keep"


def test_sweeps_plots_and_traces(cli, cli_json):
    gather = "pod collective all_gather 1 --topology 4x4"
    assert cli(f"{gather} --sweep size=1MiB,2MB --plot a.png").code == 0
    assert "bubble" in cli(f"{STEP} --pipeline 2 --trace t.json --plot b.svg").out
    assert len(cli(f"{STEP} --sweep tensor=1,2").out.splitlines()) >= 3
    steps = cli_json("pod plan . --topology 4 --tensor 1,2 --by hbm_bytes --plot c.png")["steps"]
    assert [each["hbm_bytes"] for each in steps] == sorted(each["hbm_bytes"] for each in steps)
    assert all(Path(name).stat().st_size for name in ("a.png", "b.svg", "c.png", "t.json"))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("pod collective allgathr 1 --topology 4", "all_gather"),
        ("pod collective all_gather lots --topology 4", "64MiB"),
        ("pod collective all_gather nan --topology 4", "nan"),
        ("pod collective all_gather 8", "the topology is missing"),
        (f"{STEP} --slow-link 0.5", "a link and a share"),
        (f"{STEP} --slow-link 0,0+x", "a link and a share"),
        (f"{STEP} --trace t.json --sweep tensor=1,2", "one step"),
        (f"{STEP} --offload contxt", "context"),
        (f"{STEP} --no-recompute --recompute-only mlpwi", "contradicts"),
        ("pod step gone.json --topology 4", "gone.json"),
        ("pod plan config.json --topology 4 --by speed", "cannot rank"),
        ("pod plan config.json --topology 4 --tensor a", "whole numbers"),
    ],
)
def test_bad_input_takes_one_line(refusal, line, cause):
    assert cause in refusal(line)
