"""Measure the families that are named, or all, and print a table. A missed target is no error."""

import argparse
import os
import platform
import re
import sys
from contextlib import suppress
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

from threadpoolctl import threadpool_info

from benchmarks import FAMILIES
from benchmarks.rows import table
from tpusim.errors import suggest
from tpusim.host import thread_count


def describe_host() -> str:
    cpu = platform.processor() or "unknown CPU"
    with suppress(OSError):
        if found := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            cpu = found[1]
    import_module("numpy")  # loads its BLAS
    blas = [
        f"{pool['internal_api']} {pool['version']} for {pool.get('architecture', 'this CPU')}"
        for pool in threadpool_info()
        if pool["user_api"] == "blas"
    ]
    pinned = "\nOPENBLAS_CORETYPE is set, which may slow NumPy; unset it for fair ratios"
    return (
        f"{cpu} ({platform.machine()}), threads: {thread_count()}\n"
        f"Python {platform.python_version()}, Numba {version('numba')}, NumPy {version('numpy')} "
        f"with {', '.join(blas) or 'a BLAS whose threads cannot be limited'}"
        f"{pinned if os.environ.get('OPENBLAS_CORETYPE') else ''}"
    )


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(FAMILIES))
    names = parser.parse_args(arguments).names or FAMILIES
    for name in names:
        if name not in FAMILIES:
            parser.error(f"unknown benchmark {name!r}; {suggest(name, FAMILIES)}")
    print(describe_host(), flush=True)
    rows = []
    for name in names:
        print(f"measuring {name}", file=sys.stderr)
        rows += import_module(f"benchmarks.{FAMILIES[name]}").measure()
    print(f"\n{table(rows)}")


if __name__ == "__main__":
    main(sys.argv[1:])
