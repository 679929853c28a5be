"""The wait for a command, beside a script that calls one cached Numba function."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from unittest.mock import patch

from benchmarks.fairness import best_seconds, seconds
from benchmarks.rows import MILLISECONDS, MODULES, Row, Target, within

PEER_SCRIPT = """
import numba

@numba.njit(cache=True)
def double(x):
    return 2 * x

double(1.0)
"""
TINY = dict(size=8, rounds=1)


def measure(size: int = 256, rounds: int = 5) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "peer.py")
        script.write_text(PEER_SCRIPT)
        command = ("-m", "tpusim", "run", "matmul", f"{size}x{size}", f"{size}x{size}")
        works = [partial(_python, *command), partial(_python, str(script))]
        # A second run finds its bytecode cached, even where the environment has turned that off.
        with patch.dict(os.environ, PYTHONDONTWRITEBYTECODE="", PYTHONPYCACHEPREFIX=folder):
            ours, peer = best_seconds(works, rounds)
            with patch.dict(os.environ, NUMBA_CACHE_DIR=str(Path(folder, "empty"))):
                first = seconds(works[0])
    name = f"tpusim run, {size}³"
    yield Row(f"{name}, the very first time", MILLISECONDS, first, target=within(20, "20 s"))
    target = Target("<= peer + 1 s", lambda ours, peer: ours <= peer + 1)
    yield Row(f"{name}, vs a cached Numba call", MILLISECONDS, ours, peer, target)

    log = _python("-X", "importtime", "-m", "tpusim", "--help").stderr
    packages = [line.rpartition("|")[2].strip().partition(".")[0] for line in log.splitlines()]
    if "tpusim" not in packages:
        raise AssertionError("cannot read Python's log of imports")
    count = packages.count("numba") + packages.count("llvmlite")
    target = Target("none", lambda ours, _: ours == 0)
    yield Row("tpusim --help, imports of Numba", MODULES, count, target=target)


def _python(*arguments: str) -> subprocess.CompletedProcess[str]:
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"python {' '.join(arguments)} failed:\n{done.stderr}")
    return done
