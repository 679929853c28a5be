"""Fits a chip's few free figures to measurements, and cross-validates the fit.

Work on one chip fits the chip's figures, and is cut into folds. Work on a pod has too few rows for
that: a kind fits only the figures that it names, and leaves out one row at a time.
"""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from scipy.optimize import lsq_linear

import tpusim
from benchmarks.accuracy.measurements import Measurement
from benchmarks.accuracy.predictions import Figures, timer_for
from benchmarks.accuracy.targets import grouped, groups

# Each figure that may be fitted: a plain first guess, which no fit has touched, and its range.
_RANGES = {
    "hbm_efficiency": (0.85, 0.5, 1),
    "hbm_run_bytes": (256, 0, 2048),
    "hbm_write_cost": (1.1, 1, 2),
    "dma_latency_seconds": (500e-9, 100e-9, 2e-6),
    "dma_write_delay_seconds": (400e-9, 0, 2e-6),
    "dma_write_hold": (1, 0, 10),
    "local_dma_latency_seconds": (200e-9, 10e-9, 1e-6),
    "launch_seconds": (1e-6, 0, 1e-5),
    "cmem_write_bandwidth": (1e12, 0.5e12, 2e12),  # no faster than its reads
}
_POD_RANGES = {"ici_launch_seconds": (5e-6, 0, 1e-4)}
_ROUNDS = 4
_FULL_WEIGHT_ROWS = 8  # a group with fewer counts for less
_MOST_ROWS = 16  # of one kind in one fit; a few figures need no more
FOLDS = 2

Weights = Mapping[Measurement, float]
Folds = Mapping[str, Sequence[Figures]]  # by chip, the figures fitted without each fold


def free_figures(chip: str, among: Iterable[str] = _RANGES) -> list[str]:
    """Those that the chip's file marks as fitted."""
    sources = tpusim.chip(chip).sources
    return [name for name in among if sources[name].basis == "fitted"]


def on_one_chip(rows: Iterable[Measurement]) -> list[Measurement]:
    return [row for row in rows if not row.kind.pod_work]


def weighed(rows: list[Measurement]) -> dict[Measurement, float]:
    """Each group's mean error counts in units of its target. One without a target is not fitted."""
    return {
        row: 1 / group.target / max(len(group.rows), _FULL_WEIGHT_ROWS)
        for group in groups(on_one_chip(rows))
        if group.target
        for row in group.rows
    }


def fit(weights: Weights, names: Sequence[str]) -> dict[str, float]:
    """Gauss-Newton on the weighted absolute errors of one chip's rows.

    Cycles are whole, so slopes are taken over steps far wider than a general optimiser would take.
    """
    weights = _thinned(weights)
    guess, low, high = np.array([(_RANGES | _POD_RANGES)[x] for x in names]).reshape(-1, 3).T
    steps, shares = np.minimum(guess / 4, (high - low) / 20), np.array(list(weights.values()))

    def figures(values: np.ndarray) -> dict[str, float]:
        pairs = zip(names, values.clip(low, high).tolist(), strict=True)
        return {n: round(x) if n.endswith("_bytes") else x for n, x in pairs}

    def errors(values: np.ndarray) -> np.ndarray:
        return np.array([error(figures(values)) for error in timers])

    if not (names and weights):
        return figures(guess)
    timers = [timer_for(row, figures(guess)) for row in weights]
    now = errors(guess)
    for _ in range(_ROUNDS):
        signed = np.where(guess + steps <= high, steps, -steps)
        slopes = np.stack([errors(guess + step) - now for step in np.diag(signed)], axis=1)
        bounds = (np.array([low, high]) - guess) / steps
        move = _least_absolute(slopes * np.sign(signed), now, shares, bounds)
        for share in (1, 0.5, 0.25):  # the slopes hold only nearby
            tried = errors(moved := guess + share * move * steps)
            if shares @ np.abs(tried) < shares @ np.abs(now):
                guess, now = moved, tried
                break
        else:
            break
    return figures(guess)


def _thinned(weights: Weights) -> Weights:
    """Evenly spaced rows of each kind, which weigh what all of its rows did."""
    kept = {}
    for rows in grouped(weights, lambda row: row.kind).values():
        places = np.linspace(0, len(rows) - 1, min(len(rows), _MOST_ROWS)).round().astype(int)
        kept |= {rows[at]: weights[rows[at]] * len(rows) / len(places) for at in places}
    return kept


def _least_absolute(
    slopes: np.ndarray, errors: np.ndarray, weights: np.ndarray, bounds: np.ndarray
) -> np.ndarray:
    """The move within `bounds` that leaves the least weighted absolute error."""
    move = np.zeros(slopes.shape[1])
    for _ in range(30):  # reweighting turns least squares into least absolute error
        scale = np.sqrt(weights / np.maximum(np.abs(errors + slopes @ move), 0.005))
        move = lsq_linear(slopes * scale[:, None], -errors * scale, bounds, "bvls").x
    return np.clip(move, *bounds)


def fold_numbers(rows: Sequence[Measurement]) -> dict[Measurement, int]:
    """Folds take a chip's rows in turn, so each gets its share of every kind."""
    return {
        row: place % FOLDS
        for own in grouped(on_one_chip(rows), lambda row: row.chip).values()
        for place, row in enumerate(sorted(own, key=lambda row: row.kind.name))
    }


def training_sets(rows: list[Measurement]) -> dict[tuple[str, int], Weights]:
    """For each chip and fold, the rows outside that fold."""
    weights, folds = weighed(rows), fold_numbers(rows)
    return {
        (chip, fold): {row: weights[row] for row in own if row in weights and folds[row] != fold}
        for chip, own in grouped(on_one_chip(rows), lambda row: row.chip).items()
        for fold in range(FOLDS)
    }


def fit_pod(rows: Iterable[Measurement], like: Measurement) -> dict[str, float]:
    """The figures of one row's kind and chip, from those of `rows` that have the same."""
    alike = [row for row in rows if (row.kind, row.chip) == (like.kind, like.chip)]
    return fit(dict.fromkeys(alike, 1.0), free_figures(like.chip, like.kind.fits))


def held_out_figures(
    rows: Sequence[Measurement], folds: Folds, wanted: Iterable[Measurement]
) -> list[Figures]:
    """For each of the `wanted` rows, the figures that were fitted without it."""
    numbers = fold_numbers(rows)
    return [
        folds[row.chip][numbers[row]]
        if row in numbers
        else fit_pod((other for other in rows if other is not row), row)
        for row in wanted
    ]
