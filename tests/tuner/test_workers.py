"""Every executor gives what a sweep in this process gives."""

import json
import multiprocessing
import os
import signal
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

from tpusim import Error, Shape, kernels, tune
from tpusim.cli.app import exit_code

X = Shape((512, 512), "bf16")
SPACE = {"bm": [100, 128, 256, 512], "bk": [128, 256, 512], "bn": [128, 256]}
SPAWN = multiprocessing.get_context("spawn")


@pytest.fixture(scope="module")
def processes():
    with ProcessPoolExecutor(1, SPAWN) as pool:
        yield pool


@pytest.fixture
def threads():
    with ThreadPoolExecutor(3) as pool:
        yield pool


@pytest.fixture(scope="module")
def dask():
    from distributed import Client, LocalCluster

    local = dict(host="127.0.0.1", dashboard_address=None, threads_per_worker=1)
    # Even with no dashboard, a scheduler serves HTTP, and by default on every interface.
    scheduler = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=2, scheduler_kwargs=scheduler, **local) as cluster,
        Client(cluster) as client,
    ):
        yield client


@pytest.mark.parametrize(
    "kind", ["threads", "processes", pytest.param("dask", marks=pytest.mark.slow)]
)
def test_results_are_identical(kind, request):
    executor, rows = request.getfixturevalue(kind), np.array([200, 312])
    grouped, experts = partial(kernels.grouped_matmul, bk=256), Shape((2, 512, 128), "bf16")
    for program, arguments, options in [
        (lambda a, **tiles: kernels.matmul(a, a, **tiles), [X], dict(space=SPACE, budget=9)),
        (grouped, [X, experts, rows], dict(space={"bm": [128, 256], "chip": ["v4", "v6e"]})),
    ]:
        expected = tune(program, *arguments, **options)
        assert expected.best.cycles
        assert tune(program, *arguments, executor=executor, **options) == expected


def test_a_program_that_cannot_travel_is_refused(processes):
    lock = threading.Lock()
    with pytest.raises(Error, match="cannot be sent"):
        tune(lambda a, bm: lock, X, space={"bm": [8]}, executor=processes)


def test_a_broken_pool_is_one_clear_error():
    with (
        ThreadPoolExecutor(1, initializer=lambda: 1 / 0) as pool,
        pytest.raises(Error, match="workers failed"),
    ):
        tune(kernels.matmul, X, X, space={"bm": [128]}, executor=pool)


@pytest.mark.slow
def test_a_worker_that_dies_is_one_clear_error():
    with ProcessPoolExecutor(1, SPAWN) as pool, pytest.raises(Error, match="workers failed"):
        tune(lambda a, bm: os._exit(1), X, space={"bm": [8]}, executor=pool)


@pytest.mark.slow
def test_a_dask_worker_killed_midway_changes_nothing(dask, tmp_path):
    record, mark, pids = tmp_path / "r.jsonl", tmp_path / "killed", dask.run(os.getpid).values()

    def program(a, **tiles):
        if tiles == {"bm": 512, "bk": 256, "bn": 128} and not mark.exists():
            for _ in range(600):  # until some trials are in
                if record.read_text().count("\n") > 1:
                    break
                time.sleep(0.1)
            mark.write_text(str(os.getpid()))
            os.kill(os.getpid(), signal.SIGKILL)
        return kernels.matmul(a, a, **tiles)

    found = tune(program, X, space=SPACE, executor=dask, resume=record)
    assert int(mark.read_text()) in pids
    assert found == tune(kernels.matmul, X, X, space=SPACE)


@pytest.mark.parametrize("kind", ["jobs", "scheduler"])
@pytest.mark.slow
def test_a_file_and_its_neighbour_reach_the_workers(kind, request, tmp_path, monkeypatch, capsys):
    where = request.getfixturevalue("dask").scheduler.address if kind == "scheduler" else "2"
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / f"beside_{kind}.py").write_text("def depth():\n    return 256\n")
    (tmp_path / "mine.py").write_text(
        f"from tpusim import kernels\nimport beside_{kind} as beside\n"
        "def square(a, bm=128):\n    return kernels.matmul(a, a, bm=bm, bk=beside.depth())\n"
    )
    line, reports = ["tune", f"{tmp_path}/mine.py:square", "512x512", "--json"], []
    for more in ([], [f"--{kind}", where]):
        assert exit_code(line + more) == 0
        reports.append(json.loads(capsys.readouterr().out))
    assert reports[0] == reports[1]
