import json
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context

import pytest

from tpusim import Error, fleet

JOB = dict(days=20, runs=2)
SPACE = {"chips": [64, 4096], "restart_seconds": [60, 600]}


@pytest.fixture(scope="module")
def swept():
    return fleet.sweep(fleet.goodput, SPACE, **JOB)


def test_each_setting_gives_what_a_call_gives(swept):
    assert [tuple(each.values()) for each in swept.settings] == [
        (chips, restart) for chips in (64, 4096) for restart in (60, 600)
    ]
    assert all(result == fleet.goodput(**JOB, **setting) for setting, result in swept)


def processes(count):
    return ProcessPoolExecutor(count, get_context("spawn"))


@contextmanager
def dask(count):
    distributed = pytest.importorskip("distributed")
    # Even with no dashboard, a scheduler serves HTTP, and by default on every interface.
    scheduler = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    local = dict(host="127.0.0.1", dashboard_address=None, scheduler_kwargs=scheduler)
    with distributed.Client(processes=False, n_workers=count, protocol="tcp", **local) as client:
        yield client


@pytest.mark.parametrize(
    "start",
    [ThreadPoolExecutor, *(pytest.param(x, marks=pytest.mark.slow) for x in (processes, dask))],
)
def test_the_executor_changes_nothing(swept, start):
    with start(2) as executor:
        assert fleet.sweep(fleet.goodput, SPACE, executor=executor, **JOB) == swept
        with pytest.raises(Error, match="with chips=5: chips is 5"):
            fleet.sweep(fleet.goodput, {"chips": [5]}, executor=executor)


def test_the_table_and_json_have_a_row_for_each_setting(swept):
    header, *rows = map(str.split, swept.table().splitlines())
    stored = json.loads(json.dumps(swept.to_dict()))
    assert header[:3] == ["chips", "restart_seconds", "goodput"]
    assert (stored["format"], [run["setting"] for run in stored["runs"]]) == (1, swept.settings)
    goodputs = [run["result"]["goodput"] for run in stored["runs"]]
    assert [float(row[2]) for row in rows] == pytest.approx(goodputs, abs=1e-4)


def test_sweeping_a_setting_with_no_effect_says_so_once():
    found = fleet.sweep(fleet.goodput, {"repair_seconds": [1, 2, 86_400]}, chips=64, **JOB)
    assert repr(found).count("In 2 of the 3 rows: repair_seconds changes nothing") == 1


def test_the_plot_has_a_line_for_each_other_setting_with_its_bounds(swept):
    (axes,) = swept.plot().axes
    first = swept.results[0]
    assert [line.get_label() for line in axes.lines] == [f"restart_seconds={x}" for x in (60, 600)]
    assert (axes.lines[0].get_ydata()[0], axes.get_xscale()) == (first.goodput, "log")
    assert tuple(axes.collections[0].get_segments()[0][:, 1]) == first.confidence_interval
    assert not swept.plot("restart_seconds", "interruptions_per_day").axes[0].collections
    with pytest.raises(Error, match="no column 'godput'; did you mean 'goodput'"):
        swept.plot(y="godput")


@pytest.mark.parametrize(
    ("function", "space", "message"),
    [
        ("goodput", SPACE, "takes a function"),
        (fleet.goodput, {}, "space maps keywords"),
        (fleet.goodput, {"chip": [4]}, "did you mean 'chips'"),
        (fleet.goodput, {"days": [4]}, "both swept and fixed"),
        (fleet.goodput, {"chips": []}, "no values"),
        (fleet.goodput, {"chips": range(200), "seed": range(200)}, "40,000 runs"),
    ],
)
def test_a_bad_sweep_is_refused(function, space, message):
    with pytest.raises(Error, match=message):
        fleet.sweep(function, space, **JOB)


def test_every_public_name_loads():
    assert all(getattr(fleet, name).__name__ == name for name in dir(fleet))
