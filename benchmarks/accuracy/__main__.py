"""Replay timings measured on real TPUs, and print our error beside a plain roofline's."""

import argparse
import json
import multiprocessing
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks.accuracy import calibration, tables
from benchmarks.accuracy.functions import ulps_table
from benchmarks.accuracy.measurements import Measurement, csv_files, holds_ulps, read
from benchmarks.accuracy.predictions import predict, without_transposes
from benchmarks.accuracy.publish import publish
from benchmarks.accuracy.targets import grouped
from benchmarks.rows import markdown
from tpusim import Error
from tpusim.cli.program_loader import parse_settings

Map = Callable[..., Iterator[Any]]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.accuracy", description=__doc__)
    add = parser.add_argument
    add("paths", nargs="+", type=Path, metavar="FILE_OR_FOLDER")
    add("--rows", action="store_true", help="show every measurement too")
    add("--every", type=int, default=1, metavar="N", help="take only every Nth row")
    add("--set", action="append", default=[], metavar="FIGURE=NUMBER", help="change each chip")
    add("--no-copies", action="store_true", help="replay flash attention without its transposes")
    add("--fit", action="store_true", help="only print each chip's best figures")
    add("--cross-validate", action="store_true", help="test each row on a fit without it")
    add("--publish", action="store_true", help="cross-validate, and update the project's figures")
    add("--jobs", type=int, default=1, metavar="N", help="the number of processes")
    return parser


def main(arguments: list[str]) -> int:
    options = _parser().parse_args(arguments)
    try:
        if min(options.every, options.jobs) < 1:
            raise Error("--every and --jobs take a number from 1 up")
        files = csv_files(options.paths)
        of_ulps = list(filter(holds_ulps, files))
        rows = [row for file in files if file not in of_ulps for row in read(file)]
        rows = list(map(without_transposes, rows)) if options.no_copies else rows
        with _workers(options.jobs) as run:
            if options.fit:
                _print_fits(rows[:: options.every], run)
                return 0
            if rows:
                _print_errors(rows[:: options.every], options, run)
        for file in of_ulps:
            print(markdown(ulps_table(file)), end="\n\n")
    except Error as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0


@contextmanager
def _workers(jobs: int) -> Iterator[Map]:
    if jobs == 1:
        yield map
        return
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:  # JAX has threads
        yield pool.map


def _print_fits(rows: list[Measurement], run: Map) -> None:
    weights, chips = calibration.weighed(rows), grouped(rows, lambda row: row.chip)
    sets = [{row: weights[row] for row in own if row in weights} for own in chips.values()]
    names = [calibration.free_figures(x) if own else [] for x, own in zip(chips, sets, strict=True)]
    fits = run(calibration.fit, sets, names)
    for chip, figures in zip(chips, fits, strict=True):
        for own in grouped(chips[chip], lambda row: row.kind).values():
            figures |= calibration.fit_pod(own, own[0])
        print(chip, figures or "has no figure that is marked as fitted to such rows", flush=True)


def fit_folds(rows: list[Measurement], run: Map = map) -> calibration.Folds:
    sets = calibration.training_sets(rows)
    fits = run(calibration.fit, sets.values(), [calibration.free_figures(chip) for chip, _ in sets])
    folds: dict[str, list[dict[str, float]]] = {}
    for (chip, _), figures in zip(sets, fits, strict=True):
        folds.setdefault(chip, []).append(figures)
    return folds


def _print_errors(rows: list[Measurement], options: argparse.Namespace, run: Map) -> None:
    is_held_out, changed = options.cross_validate or options.publish, parse_settings(options.set)
    folds = fit_folds(rows, run) if is_held_out else {}
    fitted = calibration.held_out_figures(rows, folds, rows) if is_held_out else [{}] * len(rows)
    figures = [{**each, **changed} for each in fitted]
    found = dict(zip(rows, run(predict, rows, figures), strict=True))
    print(f"Errors {'on rows that the fit did not see' if is_held_out else 'of the presets'}:\n")
    for view in (*[tables.each_row] * options.rows, tables.by_source, tables.against_targets):
        print(markdown(view(found)), end="\n\n")
    for line in tables.picks(found):
        print(line, end="\n\n")
    if folds:
        print(f"The figures that were fitted without each fold:\n{json.dumps(folds, indent=2)}\n")
    if options.publish:
        publish(found, folds)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
