"""Whether two results agree, to within the noise that some trial runs show.

A worst-case bound grows by about √K at each layer. Noise that is sent through the program itself
grows as real errors do, and keeps their correlations.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np

from tpusim.validator.error_bounds import Array, finite_part

MARGIN = 5  # times the noise

_FLIP_MARGIN = 3  # times the number of whole numbers that noise changes
_MOST_DRAWS = 8
_OUTSIZED = 2.0**10  # times the typical element, as a mask of −10⁹ is
_SAMPLE = 1 << 15  # elements, from which the typical one is found
_HOPELESS = {2: 64, 4: 4, 6: 2}  # after so many draws: the share of many elements' tolerances


@dataclass(frozen=True, order=True)
class Finding:
    used: float  # the largest error over its tolerance
    output: int = 0
    index: tuple[int, ...] = ()
    bias: float = 0.0  # if that error is in the scale of the whole output, its relative size

    @property
    def ok(self) -> bool:
        return self.used <= 1


@dataclass
class Trial:
    """One output. At each element it takes the best of `gaps`, which are from `wanted`."""

    wanted: Array
    gaps: Sequence[Array]
    floor: Array  # what is allowed with no noise at all
    ceiling: Array | float = np.inf  # and what no noise excuses
    lift: float = 0  # unless it is the element's own, so many times over

    def __post_init__(self) -> None:
        self._error = np.minimum.reduce([np.abs(gap) for gap in self.gaps])
        self._size = finite_part(np.abs(self.wanted, dtype=np.float64))
        self._scale = np.maximum(self._size, usual := typical(self._size) or 1.0)
        self._is_usual = self._size <= _OUTSIZED * usual
        self._signed = np.where(self._is_usual, np.copysign(self._size, self.wanted), 0)
        self._norm = float(np.vdot(self._signed, self._signed)) or np.inf
        self._bias = min(map(self._slope, self.gaps), key=abs)
        self._spread: Array | None = None
        self._bias_spread = self._unrelated = 0.0
        self._flips = 0

    def add(self, deviations: Sequence[Array]) -> None:
        """What noise did to this output in one draw, from each of its sources."""
        spread = sum(finite_part(np.abs(x)) for x in deviations)
        self._spread = np.asarray(spread if self._spread is None else np.fmax(self._spread, spread))
        self._bias_spread = max(self._bias_spread, sum(abs(self._slope(x)) for x in deviations))
        # Where noise takes over, as in a chaotic loop, the result is unrelated and seems to shrink.
        unrelated = float(np.sum(np.square(spread), where=self._is_usual)) / self._norm
        self._unrelated = max(self._unrelated, unrelated)
        self._flips = max(self._flips, int(np.count_nonzero(spread)))

    def shares(self) -> Array:
        """Each element's error over its tolerance."""
        tolerance, ceiling = self.floor, self.ceiling
        if self._spread is not None:
            tolerance = tolerance + MARGIN * self._pooled(self._spread)
            ceiling = ceiling + self.lift * self._spread
        tolerance = np.fmin(tolerance, ceiling)
        return np.where(np.isinf(self._error), np.inf, np.fmax(self._error / tolerance, 0))

    def finding(self, output: int, shares: Array) -> Finding:
        index = tuple(map(int, np.unravel_index(shares.argmax(), shares.shape)))
        weights = np.abs(self._signed) / self._norm
        allowed = float(np.sum(self.floor * weights)) + MARGIN * self._bias_spread + self._unrelated
        if self._spread is not None:
            allowed += MARGIN * float(np.linalg.norm(self._spread * weights))
        if self.wanted.dtype.kind == "f" and abs(self._bias) > allowed * max(shares[index], 1):
            return Finding(abs(self._bias) / allowed, output, index, self._bias)
        if self.wanted.dtype.kind != "f":  # a few indices that flip far are no excuse for the rest
            wrong = np.count_nonzero(self._error) / (_FLIP_MARGIN * self._flips + MARGIN)
            return Finding(max(float(shares[index]), wrong), output, index)
        return Finding(float(shares[index]), output, index)

    def _slope(self, gap: Array) -> float:
        """How much of the output itself is in a gap. Noise averages out, and a bias does not."""
        return float(np.vdot(np.where(np.isfinite(gap), gap, 0), self._signed)) / self._norm

    def _pooled(self, spread: Array) -> Array:
        """One draw may miss an element, so it also gets the noise of its row, column and size.

        The noise of an outsized element is no measure of the others'.
        """
        squares = np.square(spread)
        usual = np.where(self._is_usual, squares, 0)
        pooled = np.maximum(squares, np.square(self._size) * (usual.sum() / self._norm))
        outsized = np.square(spread / self._scale)[~self._is_usual]
        if outsized.size:
            pooled = np.where(self._is_usual, pooled, pooled + outsized.mean() * self._size**2)
        for axis in (None, *range(spread.ndim)):
            counts = np.maximum(self._is_usual.sum(axis, keepdims=True), 1)
            pooled = np.maximum(pooled, usual.sum(axis, keepdims=True) / counts)
        return np.asarray(np.sqrt(pooled))


# For each source of noise, its effect on each output.
Draw = Sequence[Sequence[Array]]


def agreement(trials: Sequence[Trial], draws: Iterable[Draw] = ()) -> Finding:
    """The worst of the outputs. Noise is drawn only for as long as they disagree."""
    filled = {i: trial for i, trial in enumerate(trials) if trial.wanted.size}
    remaining = islice(draws, _MOST_DRAWS)
    for count in range(_MOST_DRAWS + 1):
        shares = {i: trial.shares() for i, trial in filled.items()}
        findings = [filled[i].finding(i, x) for i, x in shares.items()]
        worst = max(findings, default=Finding(0.0))
        is_hopeless = any(np.mean(x > _HOPELESS.get(count, np.inf)) > 0.05 for x in shares.values())
        if worst.ok or is_hopeless or (draw := next(remaining, None)) is None:
            break
        for i, trial in filled.items():
            trial.add([source[i] for source in draw])
    return worst


def gap(found: Array, wanted: Array) -> Array:
    """Their difference: infinite for a NaN or an infinity out of place."""
    difference = np.asarray(np.subtract(found, wanted, dtype=np.float64))
    if np.isfinite(difference).all():
        return difference
    same = (found == wanted) | (np.isnan(found) & np.isnan(wanted))
    return np.where(same, 0, np.where(np.isnan(difference), np.inf, difference))


def rms(x: Array) -> float:
    """Of the finite elements, counting the others as zeros."""
    size = finite_part(np.abs(x, dtype=np.float64))
    return float(np.sqrt(np.vdot(size, size) / max(size.size, 1)))


def typical(x: Array) -> float:
    """The RMS, unless most values are far smaller. A mask counts once, however often it occurs."""
    sample = np.abs(np.ravel(x)[:: np.size(x) // _SAMPLE | 1], dtype=np.float64)
    sizes = np.unique(sample.astype(np.float32))
    sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
    return min(rms(x), 2 * float(sizes[(len(sizes) - 1) // 2])) if len(sizes) else rms(x)
