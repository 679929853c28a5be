"""`diff`, on results, their dicts and their files."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import tpusim
from tpusim import Shape, kernels
from tpusim import lang as tl
from tpusim.cli.app import exit_code

STORED = Path(__file__).parents[1] / "released" / "result_1.json"
A, X, W = Shape((256, 256), "bf16"), Shape((16, 128), "bf16"), Shape((128, 128), "bf16")
TABLES = ("causes", "modules", "ops", "lines")


def network(x, weights, name="layer"):
    for number, w in enumerate(weights):
        with tl.named_scope(f"{name}.{number}"):
            y = x @ w
            x = np.tanh(y).astype(w.dtype)
    return x


@pytest.fixture(scope="module")
def fused():
    return tpusim.run(network, X, [W] * 3)


@pytest.fixture(scope="module")
def unfused():
    return tpusim.run(network, X, [W] * 3, fuse=False)


def sides(rows):
    return {row["name"]: (bool(row["before"]), bool(row["after"])) for row in rows}


@pytest.mark.parametrize("form", [lambda x: x, tpusim.Result.to_dict], ids=["result", "dict"])
def test_every_table_accounts_for_both_runs(unfused, fused, form):
    diff = tpusim.diff(form(unfused), form(fused))
    assert diff.speedup == pytest.approx(unfused.cycles / fused.cycles)
    data = json.loads(json.dumps(diff.to_dict()))
    for table in TABLES:
        for side, result in (("before", unfused), ("after", fused)):
            assert sum(row[side]["cycles"] for row in data[table] if row[side]) == result.cycles
        changes = [abs(row["saved_seconds"]) for row in data[table]]
        assert changes == sorted(changes, reverse=True)


def test_an_op_is_followed_into_its_fusion(unfused, fused):
    assert sides(tpusim.diff(unfused, fused).to_dict()["ops"]) == {
        "layer.*: dot_general+tanh": (True, True),
        "layer.*: tanh": (True, False),
        "layer.*: convert": (True, False),
    }


def test_lines_come_from_the_profile_only_if_both_runs_have_one(fused):
    exact, rough = (tpusim.diff(fused, other).to_dict() for other in (fused, fused.to_dict()))
    assert (exact["lines_from"], rough["lines_from"]) == ("profile", "ops")
    assert [row["detail"] for row in exact["lines"]] == [
        "y = x @ w",
        "x = np.tanh(y).astype(w.dtype)",
    ]
    assert [row["name"] for row in rough["lines"]] == [fused.ops[0].source]
    assert "the same time" in str(tpusim.diff(fused, fused))


@pytest.mark.parametrize("has_profile", [False, True])
def test_lines_that_an_edit_has_moved_are_still_paired(unfused, has_profile):
    before = unfused.to_dict() | ({"profile": unfused.profile.to_dict()} if has_profile else {})
    after = json.loads(json.dumps(before))
    for op in after["ops"]:
        file, number = op["source"].split(":")
        op["source"] = f"{file}:{int(number) + 1}"
    for line in after.get("profile", {}).get("lines", ()):
        line["number"] += 1
    data = tpusim.diff(before, after).to_dict()
    assert {row["saved_seconds"] for table in TABLES for row in data[table]} == {0}


def test_chips_are_compared_in_time(fused):
    slow = tpusim.run(network, X, [W] * 3, chip=tpusim.chip("v5e", clock_hz=0.5e9))
    diff = tpusim.diff(slow, fused)
    assert slow.cycles < fused.cycles
    assert diff.speedup == pytest.approx(slow.seconds / fused.seconds)
    assert f"{diff.speedup:.2f}x faster" in " ".join(str(diff).split())
    assert "in cycles" not in str(diff)
    assert "By op, in cycles" in str(tpusim.diff(fused, fused))


def test_a_file_of_the_first_release():
    now = tpusim.run(lambda a, b: np.tanh(a @ b) @ b, A, A)
    data = tpusim.diff(STORED, now).to_dict()
    assert (data["before"]["cycles"], data["after"]["cycles"]) == (4988, now.cycles)
    assert list(sides(data["ops"]).values()) == [(True, True)] * 2
    assert data["modules"] == []


def test_a_kernels_tiles():
    small, large = (tpusim.run(partial(kernels.matmul, bm=bm), A, A) for bm in (32, 256))
    data = tpusim.diff(small, large).to_dict()
    assert all(row["before"] and row["after"] for row in data["ops"] + data["lines"])
    assert any("BlockSpec" in row["detail"] for row in data["lines"])


def test_names_stay_text(fused):
    other = tpusim.run(partial(network, name="<script>\x1b[2J" + "x" * 99), X, [W] * 3)
    diff = tpusim.diff(fused, other)
    assert "<script>" not in diff._repr_html_()
    assert "&lt;script&gt;" in diff._repr_html_()
    assert "\x1b" not in str(diff)
    assert max(map(len, str(diff).splitlines())) <= 80


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_command_reads_what_run_prints(tmp_path, capsys, encoding):
    files = [tmp_path / "a.json", tmp_path / "b.json"]
    for file, bm in zip(files, (32, 256), strict=True):
        run = f"run matmul 256x256 256x256 --dtype bf16 --timing-only --set bm={bm} --json"
        assert exit_code(run.split()) == 0
        file.write_text(capsys.readouterr().out, encoding, newline="\r\n")
    assert exit_code(["diff", *map(str, files)]) == 0
    assert capsys.readouterr().out == f"{tpusim.diff(*files)}\n"
    assert exit_code(["diff", *map(str, files), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["speedup"] > 1


def stored(**changes):
    return json.dumps(json.loads(STORED.read_text()) | changes)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("", "is empty"),
        ("matmul on v5e: 1 core", "is not JSON .line 1"),
        ("[" * 100_000, "not the result of a run"),
        ("[1, 2]", "is a JSON object"),
        ('{"traceEvents": []}', "it has no chip"),
        (stored(format=2), "upgrade"),
        (stored(cycles="many"), "its cycles is not a number"),
        (stored(cycles=float("nan")), "its cycles is not a number"),
        (stored(clock_hz=0), "at least 1"),
        (stored(ops=[{"name": "add"}]), r"it has no ops\[0\].source"),
        (stored(breakdown=[]), "its breakdown is not an object"),
        (stored(profile={"lines": 3}), "its profile.lines is not a list"),
    ],
    ids=lambda text: text[:20],
)
def test_other_files_are_refused_by_name(tmp_path, text, problem):
    (tmp_path / "other.json").write_text(text)
    with pytest.raises(tpusim.Error, match=f"other.json .*{problem}"):
        tpusim.diff(STORED, tmp_path / "other.json")


@pytest.mark.parametrize(
    ("given", "problem"),
    [
        (3, "not int"),
        ({}, "dict given as after"),
        (stored(), "json.loads"),
        ("none", "cannot read"),
    ],
    ids=["number", "dict", "text", "missing"],
)
def test_other_things_are_refused(given, problem):
    with pytest.raises(tpusim.Error, match=problem):
        tpusim.diff(STORED, given)
