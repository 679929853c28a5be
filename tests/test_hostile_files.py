"""Every reader, from the command line: a damaged file gives a result or one line, and soon."""

import io
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import chdir, redirect_stderr, redirect_stdout
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tpusim
from tests.pod.test_planning import SMALL
from tpusim.cli.app import exit_code
from tpusim.io.inputs import find_input
from tpusim.ir.parser import parse_graph
from tpusim.ir.printer import graph_text
from tpusim.pod.planner.transformer import read_model

RELEASED = Path(__file__).parent / "released"
WORDS = (
    "-1",
    "0",
    "1e999",
    "nan",
    "9" * 30,
    "true",
    '"',
    "[",
    "]",
    "{",
    "}",
    ",",
    "\n",
    "\0",
    "²",
    "%0",
    "=",
)
MEMORY_CAP_BYTES = 2 << 30


@st.composite
def damaged(draw, text):
    for _ in range(draw(st.integers(1, 2))):
        at, other = (draw(st.integers(0, len(text))) for _ in range(2))
        new = draw(st.sampled_from(("", *WORDS, *"1248", text[other : other + 12])))
        text = text[:at] + new + text[at + draw(st.integers(0, 4)) :]
    return text


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("hostile")


@settings(max_examples=200)
@given(damaged((RELEASED / "chip_1.toml").read_text()))
def test_a_chip_file(folder, text):
    (folder / "chip.toml").write_text(text, "utf-8")
    with chdir(folder), redirect_stdout(io.StringIO()), redirect_stderr(said := io.StringIO()):
        code = exit_code(["chips", "chip.toml", "--json"])
    assert (code, said.getvalue().count("\n")) in ((0, 0), (2, 1))


@settings(max_examples=400)
@given(damaged((RELEASED / "graph_1.graph").read_text()))
def test_graph_text_is_refused_or_prints_as_a_graph_that_reads_the_same(text):
    try:
        printed = graph_text(parse_graph(text))
    except tpusim.Error as error:
        assert "\n" not in str(error)
    else:
        assert graph_text(parse_graph(printed)) == printed


@settings(max_examples=200)
@given(damaged("16x128:bf16"))
def test_an_input_spec(spec):
    try:
        found = find_input(spec)
    except tpusim.Error:
        return
    assert "x".join(map(str, found.shape)) == "x".join(
        str(int(n)) for n in spec.split(":")[0].lower().split("x")
    )


@settings(max_examples=200)
@given(damaged(json.dumps(SMALL)))
def test_a_models_config(folder, text):
    (folder / "config.json").write_text(text, "utf-8")
    try:
        model = read_model(folder)
    except tpusim.Error:
        return
    config = {"hidden_size": 4096, "num_hidden_layers": 32} | json.loads(text)  # Llama's defaults
    assert (model.hidden, model.layers) == (config["hidden_size"], config["num_hidden_layers"])


@settings(max_examples=20)
@given(damaged((RELEASED / "tuning_1.jsonl").read_text()[-700:]))
def test_a_tuning_record(folder, ending):
    (folder / "t.jsonl").write_text(
        (RELEASED / "tuning_1.jsonl").read_text()[:-700] + ending, "utf-8"
    )
    a, space = tpusim.Shape((256, 256), "bf16"), {"bm": [100, 128, 256]}
    try:
        found = tpusim.tune(tpusim.kernels.matmul, a, a, space=space, resume=folder / "t.jsonl")
    except tpusim.Error:
        return
    assert sorted(trial.params["bm"] for trial in found.trials) == space["bm"]


def started(folder, line):
    def cap():
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_CAP_BYTES,) * 2)
        signal.signal(signal.SIGINT, signal.default_int_handler)

    command = [sys.executable, "-m", "tpusim", *line.split()]
    threads = dict.fromkeys(("TPUSIM_THREADS", "OPENBLAS_NUM_THREADS"), "2")  # each reserves memory
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    return subprocess.Popen(command, cwd=folder, env=os.environ | threads, preexec_fn=cap, **pipes)


linux = pytest.mark.skipif(sys.platform != "linux", reason="needs a cap on memory, and signals")
NESTED = "tpusim graph 1\nmain() {\n" + '%a: f32[] = call name="f"\nbody() {\n' * 5000


@linux
@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "content"),
    [
        ("chips file.toml", None),
        ("chips file.toml", "a = " + "[" * 100_000),
        ("run file.graph", None),
        ("run file.graph", NESTED),
        ("run file.mlir", None),
        ("run file.csv", None),
        ("embed file.csv", None),
        ("fleet goodput --trace file.csv", None),
        ("fleet place file.csv file.csv", None),
        ("pod step file.json --topology 4", None),
        ("pod step file.json --topology 4", "[" * 100_000),
        ("run softmax file.npy", None),
        ("run matmul 100000x100000 100000x8", ""),
        ("run matmul 1000000x1000000 1000000x1000000 --timing-only --set bm=8", ""),
    ],
    ids=lambda x: (x or "huge")[:32],
)
def test_what_is_past_a_limit_is_refused_within_two_gigabytes(tmp_path, line, content):
    for name in (word for word in line.split() if word.startswith("file.")):
        with (tmp_path / name).open("w") as file:
            file.write(content) if content else file.truncate(8 << 30)
    process = started(tmp_path, line)
    _, err = process.communicate(timeout=120)
    assert (process.returncode, err.count("\n")) == (2, 1), err
    assert "ran out of memory" not in err
    assert "--help" not in err


@linux
@pytest.mark.slow
@pytest.mark.parametrize("flags", ["", "--engine stepped"])
def test_ctrl_c_stops_a_run_and_leaves_the_earlier_output_whole(tmp_path, flags):
    assert started(tmp_path, f"run matmul 8x8 8x8 --out y.npy {flags}").wait(300) == 0
    earlier = (tmp_path / "y.npy").read_bytes()
    process = started(
        tmp_path, f"run matmul 8192x8192 8192x8192 --precision highest --out y.npy {flags}"
    )
    time.sleep(6)
    process.send_signal(signal.SIGINT)
    _, err = process.communicate(timeout=60)
    assert (process.returncode, "Traceback" in err) == (130, False)
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("y.npy", earlier)]
