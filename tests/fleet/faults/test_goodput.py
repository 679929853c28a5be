"""`goodput` as it is called: its settings, its refusals and its views."""

import io
import json
import math
from datetime import timedelta

import pytest
from pytest import approx

import tpusim
from tpusim.fleet import goodput

JOB = dict(chips=1024, days=20, runs=3)


def test_a_seed_repeats_and_another_differs():
    assert goodput(**JOB, seed=5) == goodput(**JOB, seed=5)
    assert goodput(**JOB, seed=5).run_goodputs != goodput(**JOB, seed=6).run_goodputs


def test_ways_to_recover_meet_the_same_faults():
    other = goodput(**JOB, restart_seconds=5, replicas=4, recovery="replica")
    assert other.faults_per_day == goodput(**JOB).faults_per_day


def test_the_step_may_be_a_pods_result():
    result = tpusim.pod.collective("all_reduce", 2**30, chip="v4", topology=(4, 4, 4))
    assert goodput(result, **JOB) == goodput(result.seconds, **JOB)


def test_a_timedelta_counts_in_full():
    found = goodput(timedelta(seconds=1.5), **JOB, restart_seconds=timedelta(days=1))
    assert (found.settings["step"], found.settings["restart_seconds"]) == (1.5, 86_400)


def test_checkpoints_come_after_whole_steps():
    found = goodput(7, **JOB, interval_seconds=100)
    assert (found.interval_seconds, found.best_interval_seconds % 7) == (98, 0)
    assert found.steps_per_day == approx(found.goodput * 86_400 / 7)
    assert found.best_goodput > found.goodput


def test_with_no_faults_nothing_is_lost_or_saved():
    found = goodput(**JOB, faults_per_host_day=0)
    assert (found.goodput, found.confidence_interval) == (1, (1, 1))
    assert "checkpoints    none" in repr(found)


def test_json_holds_the_figures_and_the_settings_that_repeat_them():
    found = goodput(**JOB, spare_chips=64)
    stored = json.loads(json.dumps(found.to_dict(), allow_nan=False))
    assert (stored["format"], stored["goodput"], stored["lost"]) == (1, found.goodput, found.lost)
    assert stored["goodput_with_spares"] == approx(found.goodput * 1024 / 1088)
    assert goodput(**stored["settings"]) == found


def test_a_setting_with_no_effect_is_noted():
    found = goodput(**JOB, repair_seconds=5)
    assert "repair_seconds changes nothing without spare_chips" in repr(found)


@pytest.mark.parametrize("settings", [{}, dict(faults_per_host_day=900, days=0.01, runs=1)])
def test_the_plot_shows_the_losses_and_the_curve(settings):
    found = goodput(**JOB | settings)
    figure = found.plot()
    causes, curve, _ = figure.axes
    assert sum(bar.get_width() for bar in causes.patches) == approx(1)
    assert max(curve.lines[0].get_ydata()) == approx(found.best_goodput, abs=0.01)
    if settings:
        figure.savefig(io.BytesIO())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(chips=None), "how many chips"),
        (dict(chips=1022), "multiple of 4, such as 1024"),
        (dict(chips="many"), "chips must be a whole number"),
        (dict(runs=True), "runs must be"),
        (dict(days=math.nan), "days must be"),
        (dict(step=0), "step must be"),
        (dict(step=1e7), "does not fit"),
        (dict(spares=4), "no setting 'spares'"),
        (dict(wiring="optic"), "did you mean 'optical'"),
        (dict(wiring="optical"), "give spare_chips"),
        (dict(wiring="optical", spare_chips=4), "whole cubes"),
        (dict(recovery="replica"), "give replicas"),
        (dict(checkpoint="memory"), "give checkpoint_bytes"),
        (dict(trace_hosts=4), "describes a trace"),
        (dict(chips=4, trace=[(0, 1), (1, 2)]), "names 2 hosts"),
        (dict(faults_per_host_day=1e6), "over the limit"),
        (dict(chips=2**22, runs=1000, days=1), "at most 47 runs"),
    ],
)
def test_bad_settings_are_refused_with_the_fix(settings, message):
    with pytest.raises(tpusim.Error, match=message):
        goodput(**JOB | settings)
