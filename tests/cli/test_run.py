import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16
from PIL import Image

import tpusim
from tpusim.cli.program_loader import parse_settings

SMALL = "run matmul 16x128 128x128"
EXAMPLES = Path(__file__).parents[2] / "examples"
PROGRAMS = """\
from tpusim import kernels, lang as tl

def chatty(a, b, *, rows, note="hello"):
    print(note)
    return kernels.matmul(a, b, bm=rows)

def broken(a):
    return a.no_such_thing

def mismatched(a):
    return kernels.matmul(a, a)

def hungry():
    raise MemoryError

def quits():
    raise SystemExit(1)
"""


@pytest.fixture
def operands(cli):
    generator = np.random.default_rng(0)
    a, b = generator.standard_normal((24, 200)), generator.standard_normal((200, 130))
    np.save("a.npy", np.asfortranarray(a))
    np.savez("b.npz", w=b.astype(">f8"), other=a)
    return a, b


def test_the_command_gives_what_the_api_gives(cli_json, operands):
    options = "--chip v4 --cores 1 --dtype bf16 --set bm=8 --set bk=128 --out y.npy"
    found = cli_json(f"run matmul a.npy b.npz:w {options}")
    a, b = (x.astype(np.float32).astype(bfloat16) for x in operands)
    result = tpusim.run(partial(tpusim.kernels.matmul, bm=8, bk=128), a, b, chip="v4", cores=1)
    assert found == json.loads(json.dumps(result.to_dict()))
    assert np.load("y.npy").tobytes() == result.output.tobytes()


def test_the_report_fits_one_screen(cli):
    cycles = json.loads(cli(f"{SMALL} --json").out)["cycles"]
    code, out, err = cli(f"{SMALL} --check")
    assert (code, err) == (0, "")
    assert f"Cycles {cycles:,} " in " ".join(out.split())
    assert "passed" in out
    assert len(out.splitlines()) <= 30
    assert "v5e is checked against silicon" in out
    assert max(map(len, out.splitlines())) <= 80


def test_the_check_reports_what_the_cast_cost(cli, operands):
    line = "run matmul a.npy b.npz:w --dtype e4m3 --check"
    check = json.loads(cli(f"{line} --out y.npy --json").out)["check"]
    a, b = operands
    assert check["ok"]
    assert check["rounding_error"] == pytest.approx(abs(np.load("y.npy") - a @ b).max(), rel=1e-3)
    assert "casting the inputs" in cli(line).out


def test_a_failed_check_exits_with_1(cli, monkeypatch):
    wrong = partial(tpusim.validate, reference=lambda a, b: a @ b + 1)
    monkeypatch.setattr(tpusim, "validate", wrong)
    code, out, _ = cli(f"{SMALL} --check")
    assert code == 1
    assert "FAILED" in out


def test_overflow_warns_and_the_json_stays_strict(cli):
    np.save("a.npy", np.full((8, 128), 1000.0))
    _, out, err = cli("run matmul a.npy 128x128 --dtype e4m3 --check --json")
    assert err.startswith("warning: a.npy: the cast to e4m3 turns 1,024 of 1,024")
    assert "check" in json.loads(out, parse_constant=pytest.fail)


def test_timing_only_and_the_stepped_engine_count_the_same_cycles(cli):
    flags = ["", "--timing-only", "--engine stepped"]
    runs = [json.loads(cli(f"{SMALL} --json {flag}").out) for flag in flags]
    assert len({run["cycles"] for run in runs}) == 1
    assert runs[2]["engine"] == "stepped"


def test_more_passes_take_longer(cli):
    line = f"{SMALL} --dtype f32 --timing-only --json --precision"
    default, highest = (json.loads(cli(f"{line} {name}").out) for name in ("default", "highest"))
    assert default["cycles"] < highest["cycles"]


@pytest.mark.parametrize("dtype", ["bf16", "e4m3", "e5m2"])
def test_an_output_is_an_input(cli, dtype):
    assert cli(f"{SMALL} --set out_dtype={dtype} --out y.npy").code == 0
    assert cli("run matmul y.npy 128x8 --check").code == 0


@pytest.mark.parametrize("option", ["--dtype bf16", "--timing-only"])
def test_a_file_of_indices_stays_as_it_is(cli_json, option):
    np.save("sizes.npy", [5, 0, 15])
    line = "run grouped_matmul 20x130 3x130x7 sizes.npy"
    assert cli_json(line)["cycles"] == cli_json(f"{line} {option}")["cycles"]


def test_a_matrix_of_integers_is_still_cast(cli):
    np.save("a.npy", np.eye(8, dtype=np.int64))
    assert cli("run matmul a.npy a.npy --dtype int8 --check").code == 0


def test_a_trace_and_a_page(cli_json):
    cycles = cli_json("run matmul 128x128 128x128 --check --trace t.json --html r.html")["cycles"]
    assert json.loads(Path("t.json").read_bytes())["otherData"]["cycles"] == cycles
    assert "× faster" in Path("r.html").read_text("utf-8")


def test_the_check_counts_and_names_what_went_out_of_range(cli):
    x = np.zeros((8, 128), np.float32)
    x[0, :3] = -500
    np.save("x.npy", x)
    words = " ".join(cli("run softmax x.npy --check").out.split())
    assert "Error, ULPs median 0" in words
    assert "Underflows 3; the first is from exp at softmax.py:" in words
    check = json.loads(cli("run softmax x.npy --dtype e4m3 --check --json").out)["check"]
    assert check["overflows"]["first"]["op"] == "the cast of input 1 to e4m3"
    assert sum(each["count"] for each in check["ulps"]["histogram"]) == x.size


def test_formats_are_compared_on_the_arrays_before_any_cast(cli):
    np.save("a.npy", np.random.default_rng(0).standard_normal((16, 128)))
    line = "run matmul a.npy 128x128:f32 --compare-dtypes"
    assert "int8 scaled" in cli(line).out
    plain, cast = (json.loads(cli(f"{line} --json {x}").out) for x in ("", "--dtype e5m2"))
    assert plain["dtypes"] == cast["dtypes"]
    assert 50 < plain["dtypes"]["rows"][0]["snr_db"] < 55  # 8 bits in each of two factors


def test_a_waveform_and_an_animation(cli):
    Path("small.toml").write_text((EXAMPLES / "teaching.toml").read_text())
    code, out, _ = cli("run matmul 8x8 8x8 --chip small.toml --vcd w.vcd --animation w.gif --json")
    assert (code, json.loads(out)["format"]) == (0, 1)
    assert Path("w.vcd").read_text().count(" partial_sum $end") == 64
    with Image.open("w.gif") as image:
        assert image.n_frames > 15


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("run matmull 8x8 8x8", "did you mean 'matmul'"),
        ("run matmul 8x8", "takes 2 inputs (a, b), but got 1"),
        ("run matmul 8x8 8x8 8x8 8x8", "takes 2 inputs (a, b), but got 4"),
        ("run matmul 8x8 9x8", "(8, 8) and (9, 8)"),
        ("run matmul 0x8 8x8", "empty"),
        ("run matmul gone.npy 8x8", "gone.npy: no such file"),
        ("run matmul 9999999x9999999 9999999x8", "of memory"),
        (f"{SMALL} --chip v9", "v9"),
        (f"{SMALL} --dtype bf61", "did you mean 'bf16'"),
        (f"{SMALL} --engine slow", "slow"),
        (f"{SMALL} --precision low", "low"),
        (f"{SMALL} --cores 0", "core"),
        (f"{SMALL} --set bm", "NAME=VALUE"),
        (f"{SMALL} --set bmm=8", "did you mean 'bm'"),
        (f"{SMALL} --set bm=big", "bm"),
        (f"{SMALL} --set a=1", "a is an input"),
        (f"{SMALL} --timing-only --check", "--check needs the values"),
        (f"{SMALL} --timing-only --out y.npy", "--out needs the values"),
        ("run matmul 8x8 9x8 --out gone/y.npy", "no folder"),  # before the shapes are judged
        (f"{SMALL} --timing-only --compare-dtypes", "--compare-dtypes needs the values"),
        (f"{SMALL} --timing-only --vcd w.vcd", "--vcd needs the values"),
        (f"{SMALL} --vcd w.vcd --animation w.mp4", "end its name with .gif"),
        ("run softmax 8x128 --vcd w.vcd", "does not use the MXUs"),
        # A bad destination is refused before the inputs are read.
        ("run matmul a.npy b.npy --trace no/t.json", "error: cannot write"),
        ("run matmul a.npy b.npy --html r.npy", "error: cannot write"),
        ("run matmul a.npy b.npy --html .", "error: cannot write"),
    ],
)
def test_bad_input_takes_one_line_and_leaves_no_file(refusal, line, cause):
    assert cause in refusal(line)
    assert not list(Path().iterdir())


def test_tiles_past_vmem_list_the_buffers(cli):
    tiles = "--set bm=4096 --set bk=4096 --set bn=4096"
    code, _, err = cli(f"run matmul 8192x8192 8192x8192 --timing-only {tiles}")
    assert code == 2
    assert "VMEM" in err
    assert err.count("\n") > 3


def test_values_of_settings():
    settings = parse_settings(["a=1", "b = 1e-3", "c=True", "d=false", "e=bf16", "f=x=y"])
    assert repr(list(settings.values())) == "[1, 0.001, True, False, 'bf16', 'x=y']"


def test_a_users_file_runs_and_its_prints_stay_out_of_the_json(cli):
    Path("My.PY").write_text(PROGRAMS, encoding="utf-8-sig", newline="\r\n")
    code, out, err = cli("run My.PY:chatty 16x128 128x128 --set rows=8 --set note=hi --json")
    assert (code, err.split()[0]) == (0, "hi")
    assert json.loads(out)["kernels"][0]["grid"][0] == 2


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("mine.py:broken 8x8", "mine.py:8: "),
        ("mine.py:mismatched 8x9", "mine.py:11: "),
        ("mine.py:hungry", "out of memory"),
        ("mine.py:quits", "mine.py:17: SystemExit"),
        ("mine.py:chatty 8x8 8x8", "add --set rows=VALUE"),
        ("mine.py:chaty", "did you mean 'chatty'"),
        ("mine.py", "needs :FUNCTION"),
        ("gone.py:f", "cannot read gone.py"),
        ("syntax.py:f", "syntax.py:2: SyntaxError"),
        ("imports.py:f", "imports.py:1: ModuleNotFoundError"),
    ],
)
def test_faults_in_a_users_file_cite_it(refusal, line, cause):
    Path("mine.py").write_text(PROGRAMS)
    Path("syntax.py").write_text("\ndef f(:\n")
    Path("imports.py").write_text("import no_such_module\n")
    assert cause in refusal(f"run {line}")


@pytest.mark.slow
def test_a_layer_of_distilgpt2(cli_json):
    subprocess.run([sys.executable, EXAMPLES / "distilgpt2_inputs.py", "."], check=True)
    x = np.load("x.npy")
    assert (x.dtype, x.shape) == (np.float32, (512, 768))
    weight = "model.safetensors:transformer.h.0.mlp.c_fc.weight"
    run = cli_json(f"run matmul x.npy {weight} --chip v5e --dtype bf16 --set bm=256 --check")
    assert run["flops"] == 2 * 512 * 768 * 3072
    assert 0 < run["check"]["max_abs_error"] < run["check"]["rounding_error"] < 0.5
