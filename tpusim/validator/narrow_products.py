"""Compares formats by quantising a program's products, and finds the layers to leave alone."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from warnings import catch_warnings

from tpusim.errors import Error
from tpusim.ir import Region, Value
from tpusim.ir.builder import recording
from tpusim.numerics.formats import Format, HostArray
from tpusim.quantizer.quantize import with_recipe
from tpusim.quantizer.quantize_pass import Quantizer, flattened
from tpusim.quantizer.recipe import Recipe
from tpusim.quantizer.weights import Kind, Weights
from tpusim.runtime.compiled import compile_for
from tpusim.runtime.options import Options
from tpusim.runtime.run import execute
from tpusim.trace.arguments import Program, flatten, is_for_xla
from tpusim.validator.format_rows import Row, chip_refusal, errors, top1_agreement
from tpusim.validator.layer_errors import WORST_SNR_DB, Layer, LayerErrors
from tpusim.validator.references import check_shapes

_STANDS_OUT = 0.05, 0.6  # a layer's share of the error: twice an even one, within these limits


@dataclass(frozen=True)
class Remedy:
    """The layers whose share of a format's error stands out, and the run that leaves them alone."""

    keep: tuple[str, ...]
    row: Row


class NarrowProducts:
    """One program and its inputs. Each row has the `recipe`, but for its format."""

    def __init__(
        self,
        fn: Program,
        args: Sequence[HostArray],
        traced: Region,
        of_models: Collection[Value],
        recipe: Recipe,
        options: Options,
    ) -> None:
        self.fn, self.args, self.recipe, self.options = fn, args, recipe, options
        with recording(in_kernel=False):
            self.region = flattened(traced, is_for_xla(fn))
        pairs = zip(traced.parameters, self.region.parameters, strict=True)
        self._of_models = [x for twin, x in pairs if twin in of_models]
        quantizer, weights = self._quantizer(recipe), Weights(self.region)
        self.has_products = bool(quantizer.plans)
        self.has_own_weights = any(
            plan.weight is not None and weights.kind(op.operands[plan.weight]) is not Kind.ARGUMENT
            for op, plan in quantizer.plans.items()
        )

    def _quantizer(self, recipe: Recipe) -> Quantizer:
        return Quantizer(self.region, recipe, self.options.chip, self._of_models)

    def recipe_for(self, fmt: Format, scaled: bool) -> Recipe:
        activations = fmt if self.recipe.activations else None
        return replace(self.recipe, weights=fmt, activations=activations, scaled=scaled)

    def row(self, recipe: Recipe, truth: Sequence[HostArray]) -> Row:
        """It has no counts yet."""
        assert recipe.weights
        row = Row(recipe.weights.name, recipe.scaled, narrowed="products")
        if recipe.activations and (problem := chip_refusal(self.options.chip, recipe.activations)):
            return replace(row, problem=problem)
        try:
            compiled = compile_for(with_recipe(self.fn, recipe), self.args, self.options)
        except Error as error:
            return replace(row, problem=str(error))
        result = execute(compiled, self.args, self.options)
        check_shapes(outputs := flatten(self.fn, result.output)[0], truth)
        return replace(
            row,
            **errors(outputs, truth)._asdict(),
            cycles=result.cycles,
            top1_agreement=top1_agreement(outputs, truth),
        )

    def study(
        self, recipes: Mapping[str, Recipe], rows: dict[str, Row], truth: Sequence[HostArray]
    ) -> tuple[dict[str, Row], tuple[Layer, ...], dict[str, Remedy]]:
        """The rows, with counts for those that have recipes; the layers; and the remedies."""
        quantizers = {name: self._quantizer(x) for name, x in recipes.items()}
        with catch_warnings(action="ignore"):  # the runs have given them
            found = LayerErrors(self.region, self.args, quantizers, self.options.cores)
        layers, rows, remedies = found.layers(), dict(rows), {}
        for name, recipe in recipes.items():
            rows[name] = rows[name].with_counts(found.counts[name])
            if worst := _standing_out(error_shares(name, rows[name], layers), len(layers)):
                keep = (*recipe.keep, *worst)
                remedies[name] = Remedy(keep, self.row(replace(recipe, keep=keep), truth))
        return rows, tuple(layers), remedies


def _standing_out(shares: Mapping[str, float], count: int) -> list[str]:
    """Worst first, of `count` layers. A lone layer has none to stand out from."""
    least = min(max(2 / max(count, 1), _STANDS_OUT[0]), _STANDS_OUT[1])
    return sorted((x for x in shares if shares[x] >= least and count > 1), key=lambda x: -shares[x])


def error_shares(name: str, row: Row, layers: Sequence[Layer]) -> dict[str, float]:
    """Of the power of a row's error, what each layer causes alone, where that was measured."""
    own = {x.name: _power(x.output_snr_db[name]) for x in layers if name in x.output_snr_db}
    total = max(_power(row.snr_db or 0.0), sum(own.values()))
    return {layer: power / total for layer, power in own.items()} if total else {}


def _power(snr_db: float) -> float:
    return float(10 ** (-max(snr_db, WORST_SNR_DB) / 10))
