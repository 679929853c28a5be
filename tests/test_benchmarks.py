"""The benchmarks run at a tiny size, and judge what they measure. No time is asserted."""

import sys
from functools import partial
from importlib import import_module

import pytest

from benchmarks import FAMILIES, cycle_counts, embedding, memory, stepped_engine, topology
from benchmarks.__main__ import main
from benchmarks.matmul import Case
from benchmarks.rows import MILLISECONDS, Row, at_least, at_most, beside, table

SLOW = {"startup", "models", "pod", "scaling", "placement", "attention", "memory", "torch"}
SLOW |= {"collective"}


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in FAMILIES]
)
def test_a_tiny_size_runs(family, monkeypatch):
    monkeypatch.delenv("SCALESIM_PYTHON", raising=False)
    module = import_module(f"benchmarks.{FAMILIES[family]}")
    rows = list(module.measure(**module.TINY))
    assert any(row.target or row.skipped for row in rows)
    assert all(row.skipped or row.ours >= 0 for row in rows)
    assert len(table(rows).splitlines()) == 2 + len(rows)


@pytest.mark.skipif(not memory.STATUS.exists(), reason="needs Linux")
@pytest.mark.slow
def test_peak_memory_counts_the_operands_and_the_result():
    (row,) = memory.measure(1024, [Case("bf16")])
    assert row.ours >= row.peer == 3 * 4 * 1024**2


@pytest.mark.parametrize(
    ("python", "reason"),
    [("", "not set"), ("no/such/python", "cannot run"), (sys.executable, "scalesim")],
    ids=["unset", "missing", "without-scalesim"],
)
def test_a_missing_peer_is_skipped_with_the_reason(monkeypatch, python, reason):
    monkeypatch.setenv("SCALESIM_PYTHON", python)
    *_, row = cycle_counts.measure(**cycle_counts.TINY)
    assert row.verdict.startswith("skipped: ")
    assert reason in row.verdict


@pytest.mark.parametrize(
    ("ours", "target", "cells"),
    [
        (3, at_most(1.5), ("3,000 ms", "2,000 ms", "1.5", "<= 1.5", "met")),
        (3.2, at_most(1.5), ("3,200 ms", "2,000 ms", "1.6", "<= 1.5", "MISSED")),
        (5, at_least(3), ("5,000 ms", "2,000 ms", "2.5", ">= 3", "MISSED")),
        (0.001, at_most(0.001), ("1 ms", "2,000 ms", "1/2,000", "<= 1/1,000", "met")),
    ],
)
def test_a_row_is_judged_against_its_target(ours, target, cells):
    assert Row("name", MILLISECONDS, ours, 2, target).cells() == ("name", *cells)


@pytest.mark.parametrize(
    ("target", "best", "verdicts"),
    [(at_most(2), min, ["MISSED", ""]), (at_least(2), max, ["", "MISSED"])],
)
def test_the_target_applies_to_the_strongest_peer(target, best, verdicts):
    rows = beside("job", MILLISECONDS, 3, {"one": 1, "other": 2}, target, best)
    assert [row.verdict for row in rows] == verdicts


@pytest.mark.parametrize(("module", "best"), [(stepped_engine, max), (embedding, min)])
def test_no_row_of_a_job_has_a_stronger_peer_than_the_one_with_its_target(module, best):
    rows = list(module.measure(**module.TINY))
    for row in (row for row in rows if row.target):
        job = row.name.partition(", vs ")[0]
        assert row.peer == best(x.peer for x in rows if x.name.partition(", vs ")[0] == job)


def test_a_peer_that_was_stopped_is_shown_as_a_time_out(monkeypatch):
    monkeypatch.setattr(topology, "ask_peer", lambda asked: (asked["max_seconds"], [], False))
    (row,) = topology.measure(**topology.TINY)
    name, _, peer, ratio, *_ = row.cells()
    assert "one tile stepped and multiplied" in name
    assert (peer[0], peer.endswith("(timed out)"), ratio) == (">", True, "< 1/150")


def test_the_target_beside_scalesim_includes_our_compilation():
    *_, warm, cold = cycle_counts.measure(**cycle_counts.TINY)
    assert "with compilation" in cold.name and cold.target and not warm.target


def test_the_command_measures_what_is_named(capsys, monkeypatch):
    tiny = partial(stepped_engine.measure, **stepped_engine.TINY)
    monkeypatch.setattr(stepped_engine, "measure", tiny)
    main(["stepping"])
    rows = [line for line in capsys.readouterr().out.splitlines() if " vs " in line]
    assert rows
    assert all("stepped" in row for row in rows)
    with pytest.raises(SystemExit):
        main(["steping"])
    assert "did you mean 'stepping'" in capsys.readouterr().err
