"""Writes the held-out errors where the project shows them: in results, and in the manual's plot."""

import json
import tomllib
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

import tpusim
from benchmarks.accuracy.calibration import Folds, on_one_chip
from benchmarks.accuracy.measurements import Measurement
from benchmarks.accuracy.tables import Predictions, errors, roofline_error
from benchmarks.accuracy.targets import PEERS, grouped, groups
from tpusim.chips import measured_errors
from tpusim.chips.measured_errors import MeasuredError
from tpusim.io.outputs import atomic_write
from tpusim.report.style import COLOURS

_ROOT = Path(__file__).parents[2]
_PLOT = _ROOT / "docs" / "images" / "accuracy.png"
FOLDS_FILE = _ROOT / "tests" / "held_out_figures.json"
_FIGURES = "measurements = {measurements}, mean = {mean:.3f}, worst = {worst:.3f}, cores = {cores}"

Errors = Mapping[str, Mapping[str, Mapping[str, float]]]  # by chip and work, as in the file


def publish(held_out: Predictions, folds: Folds) -> None:
    """What these rows do not measure stays as it is, so a pod's can be published alone."""
    earlier = tomllib.loads(measured_errors.PATH.read_text("utf-8"))
    _write(measured_errors.PATH, errors_text(held_out, earlier))
    if folds:
        _write(FOLDS_FILE, json.dumps(folds, indent=2))
        with atomic_write(_PLOT, [_PLOT.suffix]) as stream:
            plot(held_out).savefig(stream, format="png", dpi=110)


def _write(path: Path, text: str) -> None:
    with atomic_write(path, [path.suffix]) as stream:
        stream.write(f"{text}\n".encode())


def errors_text(held_out: Predictions, earlier: Errors | None = None) -> str:
    """A row counts for the kind of work that its result names."""
    table = {chip: dict(works) for chip, works in (earlier or {}).items()}
    for (chip, work), rows in grouped(held_out, lambda x: (x.chip, held_out[x].work)).items():
        found, cores = np.abs(errors(rows, held_out)), Counter(map(_cores, rows))
        error = MeasuredError(len(rows), found.mean(), found.max(), cores.most_common(1)[0][0])
        table.setdefault(chip, {})[work] = error._asdict()
    lines = ["# Held-out errors against real chips, written by benchmarks/accuracy/publish.py."]
    for chip, works in sorted(table.items()):
        lines += ["", f"[{chip}]"]
        lines += [f'"{work}" = {{ {_FIGURES.format(**works[work])} }}' for work in sorted(works)]
    return "\n".join(lines)


def _cores(row: Measurement) -> int:
    return tpusim.chip(row.chip).cores if row.kind.pod_work else row.cores


def plot(predictions: Predictions) -> Figure:
    rows = on_one_chip(predictions)
    figure = Figure((12, 5.6), layout="constrained")
    points, bars = figure.subplots(1, 2)
    ours, plain, peer = (COLOURS[name] for name in ("memory", "step", "communication"))

    measured = np.array([row.seconds for row in rows])
    seconds, baselines = np.array([predictions[row][:2] for row in rows]).T
    ends = [measured.min() / 2, measured.max() * 2]
    points.loglog(measured, baselines, ".", color=plain, alpha=0.5, label="Roofline")
    points.loglog(measured, seconds, ".", color=ours, alpha=0.7, label="tpusim")
    points.loglog(ends, ends, color="black", linewidth=0.7)
    points.set(xlim=ends, ylim=ends, xlabel="Measured, seconds", ylabel="Predicted, seconds")
    points.set_title(f"{len(rows)} measurements on one chip")
    points.legend()

    kinds = groups(rows)
    places = np.arange(len(kinds))
    means = [np.abs(errors(kind.rows, predictions)).mean() for kind in kinds]
    bars.barh(places - 0.2, means, 0.4, color=ours, label="tpusim")
    means = [roofline_error(kind.rows, predictions) for kind in kinds]
    bars.barh(places + 0.2, means, 0.4, color=plain, label="Roofline")
    for place, kind in enumerate(kinds):
        if kind.name in PEERS:
            name, error = PEERS[kind.name]
            bars.plot(error, place - 0.2, "D", color=peer)
            bars.annotate(name, (error, place - 0.2), (8, -3), textcoords="offset points", size=8)
    bars.set(yticks=places, yticklabels=[kind.name for kind in kinds], title="Mean absolute error")
    bars.xaxis.set_major_formatter(PercentFormatter(1))
    bars.invert_yaxis()
    bars.legend()
    return figure
