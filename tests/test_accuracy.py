"""The accuracy benchmark: its reader, its fit, and our error against real TPUs."""

import json
import re
import tomllib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from benchmarks.accuracy import calibration, publish
from benchmarks.accuracy.__main__ import fit_folds, main
from benchmarks.accuracy.kinds import KINDS
from benchmarks.accuracy.measurements import csv_files, holds_ulps, read
from benchmarks.accuracy.predictions import Timer, predict, without_transposes
from benchmarks.accuracy.tables import errors
from benchmarks.accuracy.targets import groups
from tpusim import Error, chip
from tpusim.chips import measured_errors

PAGE = Path(__file__).parents[1] / "docs" / "accuracy.md"
CLEAN = "chip,cores,bytes,seconds,source\nv7,1,2097152,3.5e-06,mine\n"
LAYER = "model,mode,seq,width,hidden,heads,kv_heads,dim,activation,qk_norm"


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
    assert found == ("copy", "v7", 1, {"bytes": 2097152, "dtype": "bf16"}, 3.5e-6, "mine")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "needs a header"),
        ("chip,seconds,m,k,n,dtype\nv5e,1,8,8,8,int8\n", "only bf16"),
        ("chip,seconds,m,k,n,bm\nv5e,1,8,8,8,8\n", "fit no kind"),
        ("chip,seconds,op,shape\nv5e,1,exp,8x-1\n", "column 'shape': '8x-1' is not whole numbers"),
        (f"chip,seconds,{LAYER}\nv6e,1,a,train,{'8,' * 6}silu,0\n", "use decode or prefill"),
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
    least = predict(row).baseline_seconds - chip("v7").launch_seconds
    assert least == pytest.approx(2 * 2097152 / 3700e9)


def test_a_fit_finds_the_figures_that_made_the_timings(tmp_path):
    true, header = {"hbm_write_cost": 1.5, "launch_seconds": 2e-6}, "chip,bytes,seconds\n"
    blank = rows_of(tmp_path, header + "".join(f"v7,{1 << n},1\n" for n in range(16, 26, 2)))
    lines = (f"v7,{row.fields['bytes']},{predict(row, true).seconds}\n" for row in blank)
    weights = calibration.weighed(rows_of(tmp_path, header + "".join(lines)))
    assert calibration.fit(weights, list(true)) == pytest.approx(true, rel=0.02)


def test_timing_again_gives_what_a_run_gives(tmp_path):
    (row,) = rows_of(tmp_path, "chip,op,m,n,bm,bn,seconds\nv6e,softmax,64,256,16,256,1e-6\n")
    timer = Timer(row, {})
    for figures in ({}, {"dma_latency_seconds": 1e-6, "launch_seconds": 0}):
        assert timer.error(figures) == pytest.approx(predict(row, figures).seconds / 1e-6 - 1)


def test_the_command(tmp_path, capsys):
    rows_of(tmp_path, CLEAN + "v7,1,4194304,4e-06,mine\n")
    (tmp_path / "ulps.csv").write_text("chip,dtype,function,max_ulp\nv7,bf16,exp2,75\n")
    assert main([str(tmp_path), "--rows", "--cross-validate"]) == 0
    printed = re.sub(" +", " ", capsys.readouterr().out)
    assert "| copy | v7 | mine | 2 " in printed and "| exp2 | bf16 | 0.5 | 75 |" in printed
    rows_of(tmp_path, CLEAN.replace("v7", "v9"))
    assert main([str(tmp_path)]) == 2
    assert capsys.readouterr().err.startswith("error: timings.csv:2: unknown chip")


def test_flash_attention_pays_for_its_transposes(tmp_path):
    header = "chip,batch,heads,seq,dim,causal,bq,bk,bk_inner,seconds\n"
    (row,) = rows_of(tmp_path, header + "v6e,1,8,128,128,0,128,128,128,1\n")
    assert predict(row).seconds > predict(without_transposes(row)).seconds


def held_out(rows, folds, wanted=None):
    figures = calibration.held_out_figures(rows, folds, wanted or rows)
    return {row: predict(row, own) for row, own in zip(wanted or rows, figures, strict=True)}


def test_a_held_out_prediction_has_not_seen_its_own_measurement(tmp_path):
    lines = (f"v7,{1 << n},{2e-6 + 2**n / 1.4e12}\n" for n in range(18, 22))
    first, *rest = rows_of(tmp_path, "chip,bytes,seconds\n" + "".join(lines))
    slower = replace(first, seconds=3 * first.seconds)
    before, after = (held_out(rows, fit_folds(rows)) for rows in ([first, *rest], [slower, *rest]))
    assert after[slower] == before[first] != predict(first)
    assert after[rest[0]] != before[rest[0]]


def gathers(tmp_path, launches):
    """On two chips of v7, each of which sends half of the array over its link."""
    header = "chip,topology,op,group,concurrent,bytes,seconds\n"
    lines = (
        f"v7,2x1x1,all_gather,2,1,{1 << n},{launch + 2**n / 2 / 90e9}\n"
        for n, launch in enumerate(launches, 20)
    )
    return rows_of(tmp_path, header + "".join(lines))


def test_a_collective_is_predicted_from_the_other_collectives_alone(tmp_path):
    rows = [*gathers(tmp_path, [50e-6, 20e-6, 20e-6, 20e-6]), *rows_of(tmp_path, CLEAN)]
    (figures,) = calibration.held_out_figures(rows, {}, rows[:1])
    assert figures == pytest.approx({"ici_launch_seconds": 20e-6}, rel=0.01)
    assert list(calibration.weighed(rows)) == list(calibration.fold_numbers(rows)) == rows[-1:]


def test_publishing_a_pods_rows_keeps_the_other_errors(tmp_path, monkeypatch):
    earlier = tomllib.loads(measured_errors.PATH.read_text("utf-8"))
    (path := tmp_path / "errors.toml").write_text(publish.errors_text({}, earlier))
    monkeypatch.setattr(measured_errors, "PATH", path)
    monkeypatch.setattr(publish, "FOLDS_FILE", tmp_path / "folds.json")
    monkeypatch.setattr(publish, "_PLOT", tmp_path / "plot.png")
    gathers(tmp_path, [20e-6] * 3)
    assert main([str(tmp_path), "--publish"]) == 0
    earlier["v7"]["collectives"] = {"measurements": 3, "mean": 0, "worst": 0, "cores": 2}
    assert tomllib.loads(path.read_text()) == earlier
    assert {x.name for x in tmp_path.iterdir()} == {"errors.toml", "timings.csv"}


def test_what_is_published(tmp_path):
    rows = rows_of(tmp_path, CLEAN + "v7,1,4194304,4e-06,mine\n")
    found = {
        row: predict(row)._replace(seconds=row.seconds * x)
        for row, x in zip(rows, (0.9, 1.3), strict=True)
    }
    error = {"measurements": 2, "mean": 0.2, "worst": 0.3, "cores": 1}
    assert tomllib.loads(publish.errors_text(found)) == {"v7": {"copies": error}}
    points, bars = publish.plot(found).axes
    assert points.lines[1].get_xydata().tolist() == [[x.seconds, found[x].seconds] for x in rows]
    assert bars.patches[0].get_width() == pytest.approx(0.2)


@pytest.fixture
def measured(public_data):
    files = csv_files([public_data("silicon"), public_data("workloads")])
    return [row for file in files if not holds_ulps(file) for row in read(file)]


def test_every_kind_has_measurements_and_a_line_on_the_page(measured):
    assert {row.kind for row in measured} == set(KINDS)
    for group in groups(measured):
        assert f"\n| {group.name} |" in PAGE.read_text("utf-8")


def test_each_collective_meets_the_target_and_the_preset_is_the_fit(measured):
    rows = [row for row in measured if row.kind.name == "collective"]
    assert np.abs(errors(rows, held_out(rows, {}))).max() <= rows[0].kind.target
    fitted = calibration.fit_pod(rows, rows[0])
    assert fitted == pytest.approx({"ici_launch_seconds": chip("v7").ici_launch_seconds}, rel=0.01)


QUICK = ("tiled matmul", "tiled vector kernel", "copy", "collective")
BEAT_THE_ROOFLINE = (*QUICK[:3], "flash attention", "compiled matmul")


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(kind, id=kind.name, marks=[pytest.mark.slow] * (kind.name not in QUICK))
        for kind in KINDS
        if kind.target
    ],
)
def test_held_out_errors_against_real_tpus_are_those_published(measured, kind):
    """A target that the page shows as missed may stay so, but its error may not grow.

    The folds' figures take minutes to fit, so they are kept. Stale ones are still held out.
    """
    folds = json.loads(publish.FOLDS_FILE.read_text("utf-8"))
    found = held_out(measured, folds, [row for row in measured if row.kind is kind])
    for name, rows, target, is_sweep in groups(list(found)):
        error = np.abs(errors(rows, found)).mean()
        line = rf"^\| {name} \|.*? \| {len(rows)} \| ([\d.]+)% .*: (met|MISSED) \|$"
        published = re.search(line, PAGE.read_text("utf-8"), re.MULTILINE)
        assert published, name
        assert 100 * error == pytest.approx(float(published[1]), abs=0.5), name
        assert error <= target or published[2] == "MISSED", name
        if is_sweep:
            assert np.abs(errors(rows, found)).max() <= 0.1
            picked = min(rows, key=lambda row: found[row].seconds)
            assert picked.seconds <= 1.02 * min(row.seconds for row in rows)
    if kind.name in BEAT_THE_ROOFLINE:
        gaps = np.abs(
            [
                [x.seconds - row.seconds, x.baseline_seconds - row.seconds]
                for row, x in found.items()
            ]
        )
        assert np.mean(gaps[:, 0] < gaps[:, 1]) > 0.7
