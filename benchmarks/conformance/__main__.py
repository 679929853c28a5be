"""Run other projects' tests and kernels, from their checkouts, and print the manual's tables."""

import argparse
import json
import os
import sys
from dataclasses import asdict
from pathlib import Path

from benchmarks.conformance import sampling, tables
from benchmarks.conformance.cases import Outcome


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.conformance", description=__doc__)
    add = parser.add_argument
    add("--jax", type=Path, metavar="DIR", help="a checkout of jax-ml/jax, to run its tests")
    add("--files", nargs="+", default=sampling.JAX_FILES, metavar="NAME", help="in tests/pallas")
    add("-k", default="", metavar="REGEX", help="only the cases whose names match")
    add("--cases", type=int, default=3, help="the most cases of each test (default: 3)")
    add("--limit", type=float, default=120, help="the seconds that a case may take (default: 120)")
    add("--chip", default="v5e")
    add("--engine", default="fast", choices=("fast", "stepped"))
    add("--log", type=Path, default=os.devnull, help="gets a line of JSON as each case ends")
    add("--verbose", "-v", action="store_true", help="show the traceback of each miss")
    return parser


def _run_tests(checkout: Path, paths: list[Path], given: argparse.Namespace) -> None:
    sample = sampling.Sample(given.chip, given.engine, given.k, given.cases, given.limit)
    found: list[Outcome] = []
    with given.log.open("a", buffering=1) as log:
        for path in paths:
            for outcome in sampling.outcomes(checkout, path, sample):
                found.append(outcome)
                print(json.dumps(asdict(outcome)), file=log)
                if outcome.verdict != "skipped" or given.verbose:
                    print(f"{outcome.verdict:9} {outcome.case} {outcome.reason}", file=sys.stderr)
                if given.verbose and outcome.verdict != "skipped":
                    print(*outcome.warnings, outcome.details, sep="\n", end="", file=sys.stderr)
    print(f"\n{tables.verdicts(found)}\n\n{tables.misses(found)}", flush=True)


def main(arguments: list[str]) -> None:
    parser = _parser()
    given = parser.parse_args(arguments)
    if not given.jax:
        parser.error("name a checkout")
    paths = [given.jax / "tests" / "pallas" / f"{Path(name).stem}.py" for name in given.files]
    for path in paths:
        if not path.is_file():
            parser.error(f"there is no {path}")
    _run_tests(given.jax, paths, given)


if __name__ == "__main__":
    main(sys.argv[1:])
