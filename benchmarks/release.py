"""Runs a job in an earlier release, taken from git's history, and the same job in this checkout.

A job is a script that prints one number. Each run is a fresh process, so it starts with nothing
cached but Numba's machine code.
"""

import io
import os
import subprocess
import sys
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

CHECKOUT = Path(__file__).resolve().parents[1]


class NoRelease(Exception):
    """It says why, for a row that is skipped."""


@contextmanager
def exported(commit: str) -> Iterator[Path]:
    """A folder from which Python imports that release."""
    command = ["git", "-C", str(CHECKOUT), "archive", commit, "tpusim", "kernels"]
    try:
        archive = subprocess.run(command, capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        raise NoRelease(f"needs git, and a clone whose history has {commit}") from None
    with TemporaryDirectory() as name, tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(name, filter="data")
        # As it is installed. Otherwise an editable install would supply today's kernels.
        Path(name, "kernels").rename(Path(name, "tpusim", "kernels"))
        yield Path(name)


def figure_of(script: str, folder: Path = CHECKOUT) -> float:
    """What the script prints when it imports tpusim from `folder`."""
    environment = os.environ | {"PYTHONPATH": str(folder)}
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, cwd=folder, env=environment, stdout=subprocess.PIPE, check=True)
    return float(done.stdout)
