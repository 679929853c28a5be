"""Runs that count cycles alone: a huge matmul against the clock, a modest one beside SCALE-Sim.

SCALESIM_PYTHON names an interpreter that has SCALE-Sim; `make bench` sets one up.
"""

import os
import shutil
import subprocess
from collections.abc import Iterator
from functools import partial
from math import nan
from pathlib import Path

import tpusim
from benchmarks.fairness import best_seconds, on_threads
from benchmarks.matmul import Case
from benchmarks.rows import MILLISECONDS, Row, Target, at_most
from tpusim.runtime.compiled import forget_compiled

UNDER_A_SECOND = Target("< 1 s", lambda ours, _: ours < 1)
PEER_SCRIPT = Path(__file__).with_name("scalesim_peer.py")
TINY = dict(huge=256, modest=128, rounds=1)


def measure(huge: int = 16384, modest: int = 1024, rounds: int = 5) -> Iterator[Row]:
    cases = {Case("bf16"): UNDER_A_SECOND, Case("bf16", 128): None}
    with on_threads(1):
        times = best_seconds([partial(_compile_and_run, case, huge) for case in cases], rounds)
        works = [partial(work, Case("bf16"), modest) for work in (_run, _compile_and_run)]
        warm, cold = best_seconds(works, rounds)
    for (case, target), seconds in zip(cases.items(), times, strict=True):
        name = f"{huge}³ {case}, timing only, with compilation"
        yield Row(name, MILLISECONDS, seconds, target=target)

    peer, skipped = _scalesim_seconds(modest)
    name = f"{modest}³ bf16, timing only"
    # SCALE-Sim keeps nothing between runs, so the target is on the run in which we keep nothing.
    for how, ours, target in (
        ("already compiled", warm, None),
        ("with compilation", cold, at_most(1 / 1000)),
    ):
        yield Row(f"{name}, {how}, vs SCALE-Sim", MILLISECONDS, ours, peer, target, skipped)


def _run(case: Case, size: int) -> tpusim.Result:
    operand = tpusim.Shape((size, size), case.dtype)
    return tpusim.run(case.kernel, operand, operand)


def _compile_and_run(case: Case, size: int) -> tpusim.Result:
    forget_compiled()
    return _run(case, size)


def _scalesim_seconds(size: int) -> tuple[float, str]:
    """The time of one run, which is long; or the reason that there is none."""
    python = os.environ.get("SCALESIM_PYTHON")
    if not python:
        return nan, "SCALESIM_PYTHON is not set"
    if not shutil.which(python):
        return nan, f"cannot run {python}"
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1", "NUMBA_NUM_THREADS": "1"}
    command = [python, str(PEER_SCRIPT), str(size)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        return nan, (done.stderr.splitlines() or [f"exit code {done.returncode}"])[-1]
    return float(done.stdout.split()[-1]), ""
