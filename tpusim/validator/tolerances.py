"""Tolerances that are measured from the noise in perturbed runs of the program.

A worst-case bound grows by about √K at each layer. Noise that is sent through the program itself
grows as real errors do, and keeps their correlations.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np

from tpusim.numerics.formats import HostArray
from tpusim.validator.error_metrics import typical
from tpusim.validator.floats import finite_abs

MARGIN = 5  # times the noise

_FLIP_MARGIN = 3  # times the number of integer elements that noise changes
_MAX_SAMPLES = 8
_OUTLIER = 2.0**10  # times the typical element, as a mask of −10⁹ is
_HOPELESS = {2: 64, 4: 4, 6: 2}  # after so many samples, stop if 5% of the ratios are this large


@dataclass(frozen=True, order=True)
class WorstError:
    ratio: float  # the largest error over its tolerance
    output: int = 0
    index: tuple[int, ...] = ()
    bias: float = 0.0  # if that error is in the scale of the whole output, its relative size

    @property
    def ok(self) -> bool:
        return self.ratio <= 1


@dataclass
class Tolerance:
    """One output's tolerances. An element's error is the smallest of its `differences`."""

    wanted: HostArray
    differences: Sequence[HostArray]  # between candidate results and `wanted`
    floor: HostArray  # the tolerance when there is no noise
    ceiling: HostArray | float = np.inf  # the most that pooled noise can raise it to
    lift: float = 0  # the ceiling rises by this many times the element's own noise

    def __post_init__(self) -> None:
        self._error = np.minimum.reduce([np.abs(x) for x in self.differences])
        self._size = finite_abs(self.wanted)
        self._scale = np.maximum(self._size, usual := typical(self._size) or 1.0)
        self._is_inlier = self._size <= _OUTLIER * usual
        self._signed = np.where(self._is_inlier, np.copysign(self._size, self.wanted), 0)
        self._norm = float(np.vdot(self._signed, self._signed)) or np.inf
        self._bias = min(map(self._slope, self.differences), key=abs)
        self._spread: HostArray | None = None
        self._bias_spread = self._unrelated = 0.0
        self._flips = 0

    def add(self, deviations: Sequence[HostArray]) -> None:
        """Take in one sample: how far each source of noise moved this output."""
        spread = sum(finite_abs(x) for x in deviations)
        self._spread = np.asarray(spread if self._spread is None else np.fmax(self._spread, spread))
        self._bias_spread = max(self._bias_spread, sum(abs(self._slope(x)) for x in deviations))
        # Where noise takes over, as in a chaotic loop, the result is unrelated and seems to shrink.
        unrelated = float(np.sum(np.square(spread), where=self._is_inlier)) / self._norm
        self._unrelated = max(self._unrelated, unrelated)
        self._flips = max(self._flips, int(np.count_nonzero(spread)))

    def ratios(self) -> HostArray:
        """Each element's error over its tolerance."""
        tolerance, ceiling = self.floor, self.ceiling
        if self._spread is not None:
            tolerance = tolerance + MARGIN * self._pooled(self._spread)
            ceiling = ceiling + self.lift * self._spread
        tolerance = np.fmin(tolerance, ceiling)
        return np.where(np.isinf(self._error), np.inf, np.fmax(self._error / tolerance, 0))

    def worst(self, output: int, ratios: HostArray) -> WorstError:
        index = tuple(map(int, np.unravel_index(ratios.argmax(), ratios.shape)))
        weights = np.abs(self._signed) / self._norm
        allowed = float(np.sum(self.floor * weights)) + MARGIN * self._bias_spread + self._unrelated
        if self._spread is not None:
            allowed += MARGIN * float(np.linalg.norm(self._spread * weights))
        if self.wanted.dtype.kind == "f" and abs(self._bias) > allowed * max(ratios[index], 1):
            return WorstError(abs(self._bias) / allowed, output, index, self._bias)
        if self.wanted.dtype.kind != "f":  # a few indices that flip far are no excuse for the rest
            wrong = np.count_nonzero(self._error) / (_FLIP_MARGIN * self._flips + MARGIN)
            return WorstError(max(float(ratios[index]), wrong), output, index)
        return WorstError(float(ratios[index]), output, index)

    def _slope(self, error: HostArray) -> float:
        """The least-squares slope of an error on the output. Only a bias does not average out."""
        return float(np.vdot(np.where(np.isfinite(error), error, 0), self._signed)) / self._norm

    def _pooled(self, spread: HostArray) -> HostArray:
        """One sample may miss an element, so it also gets the noise of its row, column and size.

        Outliers are pooled apart, since their noise says nothing of the others'.
        """
        squares = np.square(spread)
        usual = np.where(self._is_inlier, squares, 0)
        pooled = np.maximum(squares, np.square(self._size) * (usual.sum() / self._norm))
        outliers = np.square(spread / self._scale)[~self._is_inlier]
        if outliers.size:
            pooled = np.where(self._is_inlier, pooled, pooled + outliers.mean() * self._size**2)
        for axis in (None, *range(spread.ndim)):
            counts = np.maximum(self._is_inlier.sum(axis, keepdims=True), 1)
            pooled = np.maximum(pooled, usual.sum(axis, keepdims=True) / counts)
        return np.asarray(np.sqrt(pooled))


# For each source of noise, its effect on each output.
NoiseSample = Sequence[Sequence[HostArray]]


def worst_error(outputs: Sequence[Tolerance], samples: Iterable[NoiseSample] = ()) -> WorstError:
    """The worst error of all the outputs. Noise is sampled only while that is too large."""
    nonempty = {i: output for i, output in enumerate(outputs) if output.wanted.size}
    remaining = islice(samples, _MAX_SAMPLES)
    for count in range(_MAX_SAMPLES + 1):
        ratios = {i: output.ratios() for i, output in nonempty.items()}
        errors = [nonempty[i].worst(i, x) for i, x in ratios.items()]
        worst = max(errors, default=WorstError(0.0))
        is_hopeless = any(np.mean(x > _HOPELESS.get(count, np.inf)) > 0.05 for x in ratios.values())
        if worst.ok or is_hopeless or (sample := next(remaining, None)) is None:
            break
        for i, output in nonempty.items():
            output.add([source[i] for source in sample])
    return worst
