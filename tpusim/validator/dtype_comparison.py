"""`compare_dtypes`: one program on the same arrays, in each of several formats."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from numpy.typing import DTypeLike

from tpusim.errors import Error
from tpusim.ir import ops
from tpusim.numerics.formats import BOOL, FORMATS, INT8, Format, format_of
from tpusim.quantizer.recipe import NARROW, checked_recipe
from tpusim.report import dtypes as report
from tpusim.runtime.compiled import compile_for
from tpusim.runtime.options import check_options
from tpusim.trace.arguments import Program, admit_arguments, flat_program
from tpusim.trace.graph_tracer import trace
from tpusim.trace.model_arguments import model_arguments
from tpusim.trace.module_scopes import module_scopes
from tpusim.validator.error_metrics import for_json
from tpusim.validator.format_rows import Row, chip_refusal
from tpusim.validator.layer_errors import Layer
from tpusim.validator.narrow_inputs import NarrowInputs
from tpusim.validator.narrow_products import NarrowProducts, Remedy, error_shares
from tpusim.validator.references import Reference
from tpusim.validator.validate import default_reference, require_values

# Whether each format is tried as it is, scaled, or both.
_SCALINGS = {
    fmt: [False] * fmt.is_float + [True] * (fmt.bits <= 8 or not fmt.is_float)
    for fmt in FORMATS
    if fmt is not BOOL and (fmt.is_float or fmt.bits < 32)
}


@dataclass(frozen=True, repr=False)
class Comparison:
    chip: str
    rows: dict[str, Row]  # by names such as "bf16" and "e4m3 scaled"
    layers: tuple[Layer, ...] = ()  # in the order in which they run
    remedies: dict[str, Remedy] = field(default_factory=dict)  # by the names of rows
    weights_only: bool = False
    block: int | None = None

    def to_dict(self) -> dict[str, Any]:
        """For strict JSON: an infinite figure is `None`."""
        shares = {name: error_shares(name, row, self.layers) for name, row in self.rows.items()}
        layers = [
            asdict(layer)
            | {"share": {x: of[layer.name] for x, of in shares.items() if layer.name in of}}
            for layer in self.layers
        ]
        found = asdict(self) | {"rows": list(map(asdict, self.rows.values())), "layers": layers}
        return {key: _for_json(x) for key, x in found.items()}

    def __repr__(self) -> str:
        return report.comparison_text(self.to_dict())

    def _repr_html_(self) -> str:
        return report.comparison_html(self.to_dict())


def compare_dtypes(
    fn: Program,
    *args: Any,
    dtypes: Sequence[DTypeLike | Format] = ("bf16", "e4m3", "e5m2", "int8"),
    reference: Reference | None = None,
    weights_only: bool = False,
    block: int | None = None,
    keep: str | Iterable[str] = (),
    **run_options: Any,
) -> Comparison:
    """Run `fn` in each format, against `reference(*args)` or else its own graph, in float64.

    FP8 and FP4 run both as they are and scaled, and integers only scaled. A scaled row is the
    program as `quantize` gives it, with `block` and `keep`, and with narrow activations unless
    `weights_only`. The result also has each layer's error, and the layers to leave in bf16. A
    kernel has no products to quantise, so each of its inputs is cast, with one scale.
    """
    formats, options = _formats(dtypes), check_options(**run_options)
    if options.slice:
        raise Error("compare_dtypes runs on one chip; leave out topology, or validate each format")
    recipe = checked_recipe(INT8, None if weights_only else INT8, block, keep)
    reference = reference and flat_program(reference, args, order_of=fn)[0]
    fn, args = flat_program(fn, args)
    require_values(admitted := admit_arguments(args))
    with module_scopes(), model_arguments() as of_models:
        traced = trace(fn, admitted, options.target).region
    if ops.lacks_weights(traced):
        raise Error("comparing formats needs the weights' values; load the model with its weights")
    products = NarrowProducts(fn, admitted, traced, of_models, recipe, options)
    reference = reference or default_reference(fn, admitted, options, products.has_products)
    inputs = NarrowInputs(fn, args, reference, options)
    if not products.has_products and (weights_only or block or recipe.keep):
        raise Error(
            "the program has no product to quantise; leave out weights_only, block and keep"
        )
    if not (products.has_products or inputs.floats):
        raise Error("there is no float input to put in other formats; pass the float arrays")

    def in_products(fmt: Format, scaled: bool) -> bool:
        """A plain row casts the inputs, if the program allows and the weights are among them."""
        if not products.has_products or scaled:
            return products.has_products and fmt in NARROW
        return bool(products.has_own_weights or weights_only or recipe.keep or inputs.refusal(fmt))

    kinds = {f"{x}{' scaled' * scaled}": (x, scaled) for x in formats for scaled in _SCALINGS[x]}
    recipes = {name: products.recipe_for(*x) for name, x in kinds.items() if in_products(*x)}
    rows = {
        name: products.row(recipes[name], inputs.truth) if name in recipes else inputs.row(*kind)
        for name, kind in kinds.items()
    }
    is_refused = any(chip_refusal(options.chip, fmt) for fmt in formats)
    if all(row.problem for row in rows.values()) and not is_refused:
        compile_for(fn, admitted, options)  # raises any fault that is not the formats'
    recipes = {name: x for name, x in recipes.items() if not rows[name].problem}
    found = products.study(recipes, rows, inputs.truth) if recipes else (rows, (), {})
    return Comparison(options.chip.name, *found, bool(weights_only), recipe.block)


def _formats(dtypes: object) -> list[Format]:
    formats = list(map(format_of, dtypes if isinstance(dtypes, list | tuple) else [dtypes]))
    if not formats or not all(fmt in _SCALINGS for fmt in formats):
        raise Error(f"cannot compare dtypes {dtypes!r}; list some of {list(_SCALINGS)}")
    return formats


def _for_json(x: object) -> object:
    if isinstance(x, dict):
        return {key: _for_json(each) for key, each in x.items()}
    return list(map(_for_json, x)) if isinstance(x, list | tuple) else for_json(x)
