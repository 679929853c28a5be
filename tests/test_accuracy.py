"""The accuracy benchmark: its reader, its fit, and our error against real TPUs."""

import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from benchmarks.accuracy import calibration
from benchmarks.accuracy.__main__ import against_targets, main
from benchmarks.accuracy.measurements import read, read_all
from benchmarks.accuracy.predictions import baseline, roofline, simulated, without_copies
from tpusim import Error, chip

PAGE = Path(__file__).parents[1] / "docs" / "accuracy.md"
# As `--cross-validate` prints them, which takes minutes. Stale ones are still held out.
FOLDS = Path(__file__).with_name("held_out_figures.json")
CLEAN = "chip,cores,bytes,seconds,source\nv7,1,2097152,3.5e-06,mine\n"


def rows_of(tmp_path, text, encoding="utf-8"):
    path = tmp_path / "timings.csv"
    path.write_bytes(text.encode(encoding))
    return read(path)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN, "utf-8-sig"),
        (CLEAN.replace(",", "\t"), "utf-16"),
        ("My timings\r\n\r\n" + CLEAN.replace("\n", "\r\n,,,\r\n"), "utf-8"),
        ("Seconds; Bytes; CHIP; Source\n3,5E-06; 2.097.152; V7; mine\n", "utf-8"),
    ],
)
def test_files_as_people_save_them(tmp_path, text, encoding):
    (row,) = rows_of(tmp_path, text, encoding)
    found = row.kind.name, row.chip, row.cores, row.fields, row.seconds, row.source
    assert found == ("copy", "v7", 1, {"bytes": 2097152}, 3.5e-6, "mine")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "needs a header"),
        ("chip,seconds,m,k,n,dtype\nv5e,1,8,8,8,int8\n", "only bf16"),
        ("chip,seconds,m,k,n,bm\nv5e,1,8,8,8,8\n", "fit no kind"),
        (CLEAN + "v7,1,many,1,\n", "timings.csv, line 3, column 'bytes': 'many' is not a number"),
        (CLEAN + "v7,1,8,-1,\n", "timings.csv, line 3, column 'seconds': -1 is too small"),
        (CLEAN + "v7,1,8,3,5e-06,mine\n", "timings.csv, line 3: it has 6 cells"),
    ],
)
def test_a_bad_file_names_its_line(tmp_path, text, message):
    with pytest.raises(Error, match=message):
        rows_of(tmp_path, text)


def test_the_roofline_counts_only_the_cores_used(tmp_path):
    (row,) = rows_of(tmp_path, CLEAN)
    assert roofline(row) == pytest.approx(2 * 2097152 / 3700e9)


def test_a_fit_finds_the_figures_that_made_the_timings(tmp_path):
    sizes, true = (
        [1 << n for n in range(16, 26, 2)],
        {"hbm_write_cost": 1.5, "launch_seconds": 2e-6},
    )
    header = "chip,bytes,seconds\n"
    blank = rows_of(tmp_path, header + "".join(f"v7,{size},1\n" for size in sizes))
    lines = (f"v7,{row.fields['bytes']},{simulated(row, true)}\n" for row in blank)
    assert calibration.fit(rows_of(tmp_path, header + "".join(lines)), list(true)) == pytest.approx(
        true, rel=0.02
    )


def test_the_command(tmp_path, capsys):
    rows_of(tmp_path, CLEAN + "v7,1,4194304,4e-06,mine\n")
    assert main([str(tmp_path), "--rows", "--cross-validate"]) == 0
    assert "| copy | v7   | mine   | 2 " in capsys.readouterr().out
    rows_of(tmp_path, CLEAN.replace("v7", "v9"))
    assert main([str(tmp_path)]) == 2
    assert capsys.readouterr().err.startswith("error: timings.csv:2: unknown chip")


def test_the_roofline_gets_the_copies_that_we_do(tmp_path):
    header = "chip,batch,heads,seq,dim,causal,bq,bk,bk_inner,seconds\n"
    (row,) = rows_of(tmp_path, header + "v6e,1,2,128,128,0,128,128,128,1\n")
    moved, bare = 4 * 2 * (2 * 128 * 128 * 2), without_copies(row)
    assert roofline(row) - roofline(bare) == pytest.approx(moved / chip("v6e").hbm_bandwidth)
    assert simulated(row) - simulated(bare) > roofline(row) - roofline(bare)


def test_a_held_out_prediction_has_not_seen_its_own_measurement(tmp_path):
    lines = (f"v7,{1 << n},{2e-6 + 2**n / 1.4e12}\n" for n in range(18, 26))
    first, *rest = rows_of(tmp_path, "chip,bytes,seconds\n" + "".join(lines))
    slower = replace(first, seconds=3 * first.seconds)
    both = [first, *rest], [slower, *rest]
    before, after = (calibration.held_out(rows, calibration.fit_folds(rows)) for rows in both)
    assert after[slower] == before[first] != simulated(first)
    assert after[rest[0]] != before[rest[0]]


@pytest.mark.parametrize(
    "kind",
    [
        *("tiled matmul", "vector", "copy"),
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("attention", "compiled matmul")),
    ],
)
def test_held_out_errors_against_real_tpus_are_those_published(silicon, kind):
    """A target that the page shows as missed may stay so, but its error may not grow."""
    rows, folds = read_all([silicon]), json.loads(FOLDS.read_text("utf-8"))
    ours = calibration.held_out(rows, folds, [row for row in rows if row.kind.name == kind])
    _, *results = against_targets(ours, ours)
    for name, error, target, verdict in results:
        line = rf"^\| {name} \| ([\d.]+)% \| {target} \| {verdict} \|"
        published = re.search(line, PAGE.read_text("utf-8"), re.MULTILINE)
        assert published, f"{name} is {error}: {verdict}"
        assert float(error[:-1]) == pytest.approx(float(published[1]), abs=0.5), name
    nearer = [abs(ours[row] - row.seconds) < abs(baseline(row) - row.seconds) for row in ours]
    assert np.mean(nearer) > 0.7
