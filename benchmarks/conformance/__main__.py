"""Run other projects' tests and kernels, from their checkouts, and print the manual's tables."""

import argparse
import json
import os
import re
import sys
import traceback
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import tpusim
from benchmarks.conformance import sampling, tables
from benchmarks.conformance.cases import SKIPPED, Outcome


def jax_tests(given: argparse.Namespace) -> str:
    paths = _paths(given.jax / "tests" / "pallas", given.files or sampling.JAX_FILES)
    return _tests(given.jax, paths, given.chip or "v5e", given)


def vllm_tests(given: argparse.Namespace) -> str:
    paths = _paths(given.vllm / "tests" / "kernels", given.files or sampling.VLLM_FILES)
    return _tests(given.vllm, paths, given.chip or "v6e", given)


def jax_slice_tests(given: argparse.Namespace) -> str:
    paths = _paths(given.jax / "tests" / "pallas", given.files or sampling.JAX_SLICE_FILES)
    return _tests(given.jax, paths, given.chip or "v5e", given, given.topology or "2x2")


def vllm_slice_tests(given: argparse.Namespace) -> str:
    paths = _paths(given.vllm / "tests" / "kernels", given.files or sampling.VLLM_SLICE_FILES)
    return _tests(given.vllm, paths, given.chip or "v7", given, given.topology or "2x2x2")


def jax_slice_kernels(given: argparse.Namespace) -> str:
    from benchmarks.conformance import jax_guide, slice_kernels

    return _kernels(jax_guide.workloads(given.jax) | slice_kernels.JAX_WORKLOADS, given)


def vllm_slice_kernels(given: argparse.Namespace) -> str:
    from benchmarks.conformance.slice_kernels import VLLM_WORKLOADS

    _vllm(given)
    return _kernels(VLLM_WORKLOADS, given)


def jax_kernels(given: argparse.Namespace) -> str:
    from benchmarks.conformance.jax_kernels import WORKLOADS

    return _kernels(WORKLOADS, given)


def vllm_kernels(given: argparse.Namespace) -> str:
    return _kernels(_vllm(given).WORKLOADS, given)


def tuned_table(given: argparse.Namespace) -> str:
    rows = list(_vllm(given).tuned_rows(given.chip or "v6e", given.every))
    misses = [(row, tables.brief(reason)) for row, reason in rows if reason]
    text = f"Of {len(rows)} rows, {tables.share(len(rows) - len(misses), len(rows))} fit."
    return f"{text}\n\n{tables.markdown(['Row', 'Reason'], misses)}" if misses else text


def stablehlo(given: argparse.Namespace) -> str:
    from benchmarks.conformance.stablehlo import outcomes, summary

    return summary(list(outcomes(given.stablehlo, given.every)))


# Each part, and the option that names the checkout which it needs.
PARTS = {
    "jax-tests": (jax_tests, "jax"),
    "jax-kernels": (jax_kernels, None),
    "vllm-kernels": (vllm_kernels, "vllm"),
    "tuned-table": (tuned_table, "vllm"),
    "vllm-tests": (vllm_tests, "vllm"),
    "jax-slice-tests": (jax_slice_tests, "jax"),
    "jax-slice-kernels": (jax_slice_kernels, "jax"),
    "vllm-slice-kernels": (vllm_slice_kernels, "vllm"),
    "vllm-slice-tests": (vllm_slice_tests, "vllm"),
    "stablehlo": (stablehlo, "stablehlo"),
}


def _vllm(given: argparse.Namespace):
    from benchmarks.conformance import vllm_checkout, vllm_kernels

    vllm_checkout.make_importable(given.vllm)
    return vllm_kernels


def _paths(folder: Path, names: list[str]) -> list[Path]:
    paths = [folder / Path(name).with_suffix(".py") for name in names]
    for path in paths:
        if not path.is_file():
            raise SystemExit(f"error: there is no {path}")
    return paths


def _tests(
    checkout: Path,
    paths: list[Path],
    chip: str,
    given: argparse.Namespace,
    topology: str | None = None,
) -> str:
    topology = topology or given.topology
    sample = sampling.Sample(chip, given.engine, given.k, given.cases, given.limit, topology)
    found: list[Outcome] = []
    with given.log.open("a", buffering=1) as log:
        for outcome in (x for path in paths for x in sampling.outcomes(checkout, path, sample)):
            found.append(outcome)
            print(json.dumps(asdict(outcome)), file=log)
            if outcome.verdict != SKIPPED or given.verbose:
                print(f"{outcome.verdict:9} {outcome.case} {outcome.reason}", file=sys.stderr)
            if outcome.verdict != SKIPPED and given.verbose:
                print(*outcome.warnings, outcome.details, sep="\n", end="", file=sys.stderr)
    machine = f"{topology} {chip}" if topology else chip
    return f"On {machine}:\n\n{tables.verdicts(found)}\n\n{tables.misses(found)}"


def _kernels(workloads: dict, given: argparse.Namespace) -> str:
    from benchmarks.conformance.workloads import TARGET_SECONDS, check, timed

    chip = given.chip or "v6e"

    def checked(workload) -> Iterator[str]:
        error = check(workload, chip)
        yield f"within {error:.2%}" if error else "exact"

    def measured(workload) -> Iterator[str]:
        call, result, seconds = timed(workload, chip)
        size = f"{call.size}, on {call.topology}" if call.topology else call.size
        yield from (size, f"{result.seconds * 1e6:,.0f} µs")
        yield f"{seconds:.1f} s" + " (missed)" * (seconds > TARGET_SECONDS)

    header = ["Kernel", "Reference, on both engines", "Production size", "Simulated", "Time taken"]
    rows = []
    for name in (name for name in workloads if re.search(given.k, name)):
        row = [name]
        for step in (checked, measured):
            try:
                row += step(workloads[name])
            except Exception as error:
                row.append(f"fails: {tables.brief(str(error))}")
                if given.verbose:
                    traceback.print_exception(error, limit=-4, chain=False)
        print(*row, sep="; ", file=sys.stderr)
        rows.append(row + [""] * (len(header) - len(row)))
    return f"On {chip}:\n\n{tables.markdown(header, rows)}"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.conformance", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)} (default: all that can run)")
    add("--jax", type=Path, metavar="DIR", help="a checkout of jax-ml/jax")
    add("--vllm", type=Path, metavar="DIR", help="a checkout of vllm-project/tpu-inference")
    add("--stablehlo", type=Path, metavar="DIR", help="a checkout of openxla/stablehlo")
    add("--files", nargs="+", metavar="NAME", help="only these files of tests")
    add("-k", default="", metavar="REGEX", help="only the cases and kernels whose names match")
    add("--cases", type=int, default=3, help="the most cases of each test (default: 3)")
    add("--every", type=int, default=1, metavar="N", help="only every Nth tuned row or program")
    add("--limit", type=float, default=120, help="the seconds that a case may take (default: 120)")
    add("--chip", help="default: v5e for JAX's tests, v7 for vllm-slice-tests, and otherwise v6e")
    add("--topology", help="for the tests (default: one chip; 2x2 or 2x2x2 for the slice tests)")
    add("--engine", default="fast", choices=("fast", "stepped"), help="for the tests")
    add("--log", type=Path, default=os.devnull, help="gets a line of JSON as each case ends")
    add("--verbose", "-v", action="store_true", help="show the traceback of each miss")
    return parser


def main(arguments: list[str]) -> None:
    parser = _parser()
    given = parser.parse_args(arguments)
    if min(given.cases, given.every) < 1:
        parser.error("--cases and --every must be at least 1")
    possible = [name for name, (_, need) in PARTS.items() if not need or getattr(given, need)]
    by_file = ("jax-tests", "vllm-tests")
    names = given.parts or [name for name in possible if not given.files or name in by_file]
    for name in names:
        if name not in PARTS:
            parser.error(f"unknown part {name!r}; choose from {', '.join(PARTS)}")
        if need := PARTS[name][1]:
            if name not in possible:
                parser.error(f"{name} needs a checkout; pass --{need}")
            if not getattr(given, need).is_dir():
                parser.error(f"there is no folder {getattr(given, need)}")
    if any(name.endswith("slice-kernels") for name in names):
        with tpusim.emulate(topology=8):  # which gives JAX the devices, before any part starts it
            pass
    for name in names:
        print(f"\n### {name}\n\n{PARTS[name][0](given)}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
