"""Where a quantised model's error enters, found by interpreting its graph in float32.

One pass gives each product its exact operands, and measures what narrowing them changes in its own
result. But the later layers may damp that or magnify it. So the rest of the model is then run again
from a layer that alone is narrow, for as many layers as a fixed amount of work allows.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import starmap
from statistics import median

import numpy as np

from tpusim.ir import Op, Region, Trait, Value, ops
from tpusim.ir.evaluator import evaluate_in_float32
from tpusim.ir.graph import last_reads
from tpusim.numerics import anomalies
from tpusim.numerics.casts import cast
from tpusim.numerics.formats import F32, HostArray, format_of
from tpusim.quantizer.operands import largest
from tpusim.quantizer.quantize_pass import Quantizer
from tpusim.quantizer.recipe import layer_of
from tpusim.runtime.graph_walk import MAX_LAUNCHES
from tpusim.validator.float64_interpreter import Arithmetic, Float64Interpreter
from tpusim.validator.format_rows import energy, snr_db

MAX_WORK = 1 << 33  # in elements computed, over all the passes that follow one layer's error
_FLOPS_AN_ELEMENT = 64
_WORK_AN_OP = 1 << 14  # of the interpreter itself
WORST_SNR_DB = -1000.0  # stands for an infinite error

Trial = tuple[str, str]  # the names of a format's row and of a layer


@dataclass(frozen=True)
class Layer:
    """Its figures are by the names of the rows."""

    name: str
    products: int
    snr_db: dict[str, float]  # of a product's own result: the worst, if it has several
    # Of the outputs, when it alone is narrow. A large model has this only for its worst layers.
    output_snr_db: dict[str, float]


class LayerErrors:
    """Each of the `quantizers`, which are of one region, has the name of a row."""

    def __init__(
        self,
        region: Region,
        args: Sequence[HostArray],
        quantizers: Mapping[str, Quantizer],
        cores: int,
    ) -> None:
        self._region, self._args, self._cores = region, args, cores
        self._narrow = {
            name: {op: x.alone(op) for op in x.plans if not x.recipe.keeps(op)}
            for name, x in quantizers.items()
        }
        self._scaled = [name for name, x in quantizers.items() if x.recipe.scaled]
        self.counts = {name: Counter[str]() for name in quantizers}  # of the casts' anomalies
        # For each product, the energies of its errors and of its results.
        self._energies: dict[Trial, dict[Op, tuple[float, float]]] = {}
        self._products: dict[str, set[Op]] = {}
        self._work, self._work_before = 0, dict[str, int]()
        self._outputs = self._run(region, args, self._measuring)

    def layers(self) -> list[Layer]:
        """In the order in which they first run."""
        followed = self._followed(self._affordable())
        return [
            Layer(
                layer,
                len(products),
                {
                    x: self._own_snr((x, layer))
                    for x in self._scaled
                    if (x, layer) in self._energies
                },
                {x: followed[x, layer] for x in self._scaled if (x, layer) in followed},
            )
            for layer, products in self._products.items()
        ]

    def _run(self, region: Region, args: Sequence[HostArray], how: Arithmetic) -> list[HostArray]:
        return Float64Interpreter(region, args, self._cores, MAX_LAUNCHES).results(how, args)

    def _measuring(self, op: Op, operands: Sequence[HostArray]) -> HostArray:
        exact = evaluate_in_float32(op, operands)
        for name in (name for name, regions in self._narrow.items() if op in regions):
            counting = partial(_counting, self.counts[name], name in self._scaled)
            (found,) = self._run(self._narrow[name][op], operands, counting)
            if name in self._scaled:
                energies = self._energies.setdefault((name, layer_of(op)), {})
                noise, signal = energies.get(op, (0, 0))
                energies[op] = noise + _noise(found, exact), signal + energy(exact)
                self._products.setdefault(layer_of(op), set()).add(op)
                self._work_before.setdefault(layer_of(op), self._work)
        flops = op.flops if isinstance(op, ops.Contraction) else 0
        self._work += (
            _WORK_AN_OP + exact.size * (not op.has(Trait.STRIDED)) + flops // _FLOPS_AN_ELEMENT
        )
        return exact

    def _own_snr(self, trial: Trial) -> float:
        return min(starmap(snr_db, self._energies[trial].values()))

    def _affordable(self) -> list[Trial]:
        """Those first whose error stands out among their format's, and is cheap to follow."""
        own = {trial: max(self._own_snr(trial), WORST_SNR_DB) for trial in self._energies}
        own = {trial: x for trial, x in own.items() if x < math.inf}
        usual = {
            name: median(x for (other, _), x in own.items() if other == name) for name, _ in own
        }
        work = {trial: self._work - self._work_before[trial[1]] for trial in own}
        chosen, left = [], MAX_WORK
        for trial in sorted(own, key=lambda x: own[x] - usual[x[0]] + 10 * math.log10(work[x])):
            if work[trial] <= left:
                chosen.append(trial)
                left -= work[trial]
        return chosen

    def _followed(self, trials: Sequence[Trial]) -> dict[Trial, float]:
        """Each trial branches off one exact pass, at the op with its layer's first product."""
        region, signal = self._region, sum(map(energy, self._outputs))
        places = {x: at for at, op in enumerate(region.ops) for x in Region((), [op]).walk()}
        starts = {trial: min(map(places.__getitem__, self._products[trial[1]])) for trial in trials}
        known, done, found = dict(zip(region.parameters, self._args, strict=True)), 0, {}
        for trial in sorted(trials, key=starts.__getitem__):
            known, done = self._advanced(known, done, starts[trial]), starts[trial]
            rest = Region(tuple(known), region.ops[done:], region.results)
            outputs = self._run(rest, list(known.values()), partial(self._narrowing, trial))
            found[trial] = snr_db(sum(map(_noise, outputs, self._outputs)), signal)
        return found

    def _advanced(
        self, known: dict[Value, HostArray], start: int, end: int
    ) -> dict[Value, HostArray]:
        """From what is live before one op, what is live before a later one."""
        steps, dying = self._region.ops[start:end], last_reads(self._region)
        dead = {x for op in steps for x in dying[op]}
        live = [x for x in (*known, *(x for op in steps for x in op.results)) if x not in dead]
        part = Region(tuple(known), steps, tuple(live))
        return dict(
            zip(live, self._run(part, list(known.values()), evaluate_in_float32), strict=True)
        )

    def _narrowing(self, trial: Trial, op: Op, operands: Sequence[HostArray]) -> HostArray:
        name, layer = trial
        if op in self._products[layer] and op in self._narrow[name]:
            return self._run(self._narrow[name][op], operands, evaluate_in_float32)[0]
        return evaluate_in_float32(op, operands)


def _noise(found: HostArray, exact: HostArray) -> float:
    """The energy of the errors. A stray inf or NaN has an infinite one."""
    with np.errstate(all="ignore"):
        wrong = np.subtract(found, exact, dtype=np.float32)
    is_spoilt = not np.isfinite(wrong).all() and (np.isfinite(found) != np.isfinite(exact)).any()
    return math.inf if is_spoilt else energy(wrong)


def _counting(
    counts: Counter[str], multiplies: bool, op: Op, operands: Sequence[HostArray]
) -> HostArray:
    """Counts what is lost where a product's operands are rounded."""
    if isinstance(op, ops.Contraction) and not multiplies:
        return np.broadcast_to(np.float32(0), op.result.type.shape)
    result = evaluate_in_float32(op, operands)
    is_cast = isinstance(op, ops.Convert) and op.format.is_float and op.format.bits <= 8
    if is_cast or isinstance(op, ops.Rint):
        counts.update(_anomalies(operands[0], result))
    return result


def _anomalies(x: HostArray, rounded: HostArray) -> dict[str, int]:
    """Most arrays are well within range, and then need no masks."""
    if max(x.max(), -x.min()) <= 1.001 * largest(format_of(rounded.dtype)):
        words = rounded if rounded.dtype == np.float32 else cast(rounded, F32)
        return {anomalies.UNDERFLOWS: int(np.count_nonzero(x != 0) - np.count_nonzero(words != 0))}
    masks = anomalies.of_cast(x, rounded)[1]
    return {kind: int(np.count_nonzero(mask)) for kind, mask in masks.items()}
