"""Runs that count cycles alone: a huge matmul against the clock, a modest one beside SCALE-Sim.

SCALESIM_PYTHON names an interpreter that has SCALE-Sim; `make bench` sets one up.
"""

import json
import os
import shutil
import subprocess
from collections.abc import Iterator
from functools import partial
from math import nan
from pathlib import Path
from typing import Any

import tpusim
from benchmarks.fairness import best_seconds, on_threads
from benchmarks.matmul import Case
from benchmarks.rows import MILLISECONDS, Row, Target, at_most
from tpusim.runtime.compiled import forget_compiled

UNDER_A_SECOND = Target("< 1 s", lambda ours, _: ours < 1)
PEER_SCRIPT = Path(__file__).with_name("scalesim_peer.py")
TINY = dict(huge=256, modest=128, rounds=1)


class PeerMissingError(Exception):
    """SCALE-Sim cannot be run, for the reason given."""


def measure(huge: int = 16384, modest: int = 1024, rounds: int = 5) -> Iterator[Row]:
    cases = {Case("bf16"): UNDER_A_SECOND, Case("bf16", 128): None}
    with on_threads(1):
        times = best_seconds([partial(_compile_and_run, case, huge) for case in cases], rounds)
        works = [partial(work, Case("bf16"), modest) for work in (_run, _compile_and_run)]
        warm, cold = best_seconds(works, rounds)
    for (case, target), seconds in zip(cases.items(), times, strict=True):
        name = f"{huge}³ {case}, timing only, with compilation"
        yield Row(name, MILLISECONDS, seconds, target=target)

    try:
        peer, skipped = ask_peer(modest), ""
    except PeerMissingError as reason:
        peer, skipped = nan, str(reason)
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


def ask_peer(request: int | dict[str, object]) -> Any:
    """What `scalesim_peer.py` prints, in the interpreter that SCALESIM_PYTHON names."""
    python = os.environ.get("SCALESIM_PYTHON")
    if not python or not shutil.which(python):
        raise PeerMissingError(f"cannot run {python}" if python else "SCALESIM_PYTHON is not set")
    one_thread = dict.fromkeys(("OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS"), "1")
    command = [python, PEER_SCRIPT, json.dumps(request)]
    done = subprocess.run(command, env=os.environ | one_thread, capture_output=True, text=True)
    if done.returncode:
        raise PeerMissingError((done.stderr.splitlines() or [f"exit code {done.returncode}"])[-1])
    return json.loads(done.stdout.splitlines()[-1])
