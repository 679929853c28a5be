"""A tuning record opens under any timing rules, and is trusted only under its own."""

import json
import shutil
from pathlib import Path

import pytest

import tpusim
from tpusim import Error, Shape, Tuning, kernels
from tpusim.tuner import record_file, tune

RELEASED = Path(__file__).parents[1] / "released" / "tuning_1.jsonl"
A = Shape((256, 256), "bf16")
SPACE = {"bm": [100, 128, 256]}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "record.jsonl"


@pytest.fixture
def sweep(path, monkeypatch):
    """Resumes from `path`, and gives the trials and how many were simulated."""
    run_trial, ran = tune._run_trial, []
    monkeypatch.setattr(tune, "_run_trial", lambda *job: ran.append(job) or run_trial(*job))

    def resume(**options):
        ran.clear()
        options = {"space": SPACE, "resume": path} | options
        return tpusim.tune(kernels.matmul, A, A, **options).trials, len(ran)

    return resume


def edit(path, line, change):
    entries = list(map(json.loads, path.read_text().splitlines()))
    change(entries[line])
    path.write_text("".join(f"{json.dumps(entry)}\n" for entry in entries))


def make_fastest(trial):
    trial.update(cycles=1, seconds=1e-9)


def test_a_released_record_opens_whole_and_runs_again_once(path, sweep, caplog):
    expected, _ = sweep(resume=None)
    shutil.copy(RELEASED, path)
    edit(path, 3, make_fastest)
    edit(path, 0, lambda x: x["sweep"]["settings"][0]["figures"].update(hbm_efficiency=0.5))
    before, stored = path.read_bytes(), Tuning.load(path)
    assert [trial.cycles for trial in stored.trials] == [1, 3349, None]
    assert "did not time 3 of these" in stored.table()

    assert sweep() == (expected, 3)
    assert "run again" in caplog.text
    assert path.read_bytes().startswith(before)
    assert sweep() == (expected, 1)  # the check of the fastest
    assert (Tuning.load(path).trials, Tuning.load(path).accuracy) == (expected, [])


def test_a_stale_trial_that_has_not_run_again_does_not_win(path, sweep):
    shutil.copy(RELEASED, path)
    edit(path, 3, make_fastest)
    (trial,), _ = sweep(budget=1)
    assert [t.cycles for t in Tuning.load(path).trials] == [trial.cycles, 1, None]


def test_a_record_of_another_sweep_is_refused_under_any_rules(path, sweep):
    shutil.copy(RELEASED, path)
    for change in (dict(space={"bm": [128]}), dict(chip=tpusim.chip("v5e", mxus=1))):
        with pytest.raises(Error, match="different sweep"):
            sweep(**change)
    assert path.read_bytes() == RELEASED.read_bytes()


def test_other_rules_are_not_trusted_even_if_the_fastest_trial_agrees(sweep, monkeypatch):
    expected, _ = sweep()
    monkeypatch.setattr(record_file, "timing_rules", lambda: "later")
    assert [sweep(), sweep()] == [(expected, 3), (expected, 1)]


@pytest.mark.parametrize("ending", [b"\r\n", b"\r"])
def test_a_record_with_other_line_endings_resumes(path, sweep, ending):
    trials, ran = sweep()
    path.write_bytes(saved := path.read_bytes().replace(b"\n", ending))
    again, ran_again = sweep()
    assert (again, ran_again < ran) == (trials, True)
    assert path.read_bytes().startswith(saved)


def test_an_edited_line_runs_again(path, sweep):
    expected, _ = sweep()
    edit(path, 3, make_fastest)
    assert sweep() == (expected, 2)


def test_a_change_that_no_source_file_shows_is_caught_by_the_fastest_trial(sweep, monkeypatch):
    (best, *_), _ = sweep()
    monkeypatch.setattr(tpusim.Result, "vmem_bytes", 7)
    trials, ran = sweep()
    assert ([trial.vmem_bytes for trial in trials], ran) == ([7, 7, None], 4)
    assert trials[0].cycles == best.cycles


def test_fusion_is_part_of_the_sweep(sweep):
    sweep()
    with pytest.raises(Error, match="fuse was True"):
        sweep(fuse=False)


def test_an_edit_to_any_source_or_preset_changes_the_rules(tmp_path, monkeypatch):
    sources = ["tpusim/engines/timing.py", "tpusim/chips/presets/v9.toml", "tpusim.kernels/dot.py"]
    monkeypatch.setattr(record_file, "files", tmp_path.joinpath)
    digests = set()
    for text in ("before", "after"):
        for source in map(tmp_path.joinpath, sources):
            source.parent.mkdir(parents=True, exist_ok=True)
            source.write_text(text)
            digests.add(record_file.timing_rules.__wrapped__())
    assert len(digests) == 2 * len(sources)


def test_a_released_sweep_of_vmem_held_its_size_as_the_limit(path, sweep):
    options = dict(
        space={"vmem_bytes": [2**26], "bm": [128]}, chip=tpusim.chip("v5e", vmem_limit_bytes=2**25)
    )
    first = sweep(**options)
    edit(path, 0, lambda x: x.pop("rules"))
    edit(path, 0, lambda x: x["sweep"]["settings"][0]["figures"].update(vmem_limit_bytes=2**26))
    assert sweep(**options) == first
