"""`quantize`, and the program that it gives."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from numpy.typing import DTypeLike

from tpusim.errors import Error
from tpusim.ir.builder import active, is_tracing, recording
from tpusim.ir.evaluator import evaluate
from tpusim.ir.types import Shape
from tpusim.numerics.formats import Format
from tpusim.quantizer.quantize_pass import Quantizer, flattened
from tpusim.quantizer.recipe import Recipe, checked_recipe
from tpusim.runtime.options import check_options
from tpusim.trace import captures
from tpusim.trace.arguments import Program, admit_arguments, flat_program, flatten, is_for_xla
from tpusim.trace.boolean_masks import Selection
from tpusim.trace.context import TARGET
from tpusim.trace.foreign_programs import (
    framework_of,
    origin_of,
    owner_of,
    refuse_model_data,
    tracing_framework,
)
from tpusim.trace.graph_tracer import trace
from tpusim.trace.model_arguments import model_arguments
from tpusim.trace.module_scopes import module_scopes
from tpusim.trace.promotion import as_value
from tpusim.trace.tracer import Array

# What the runtime and the tools ask of a program. A stated reference would no longer hold.
_INHERITED = {
    "__name__",
    "__qualname__",
    "__code__",
    "flatten_tree",
    "for_xla",
    "framework",
    "input_types",
}


def quantize(
    fn: Program,
    weights: DTypeLike | Format | None = None,
    activations: DTypeLike | Format | None = None,
    block: int | None = None,
    *,
    keep: str | Iterable[str] = (),
) -> Program:
    """The same program, with scaled narrow operands in each dot and convolution.

    `weights` and `activations` are "int8", "int4", "e4m3", "e5m2" or "fp4"; "bf16" for a mere cast;
    or None to leave those operands as they are. A weight is an operand that is an argument or a
    constant: the right one, if both are. Weights have a scale for each output channel and
    activations for each token, and with `block`, for each `block` elements of the sum. Weights are
    prepared before the run, and are not timed; activations are scaled on the chip. `keep` names
    layers to leave in bf16, by scope or source line. Called on plain arrays, the program computes
    the same in NumPy.
    """
    refuse_model_data(fn)
    if framework := framework_of(owner := owner_of(fn)):
        problem, call = origin_of(owner, framework)
        raise Error(f"{problem}; pass tpusim.quantize({call}, ...)")
    if not callable(fn):
        raise Error(f"quantize takes a program, such as a function, not {type(fn).__name__}")
    return with_recipe(fn, checked_recipe(weights, activations, block, keep))


def with_recipe(fn: Program, recipe: Recipe) -> Program:
    if not (recipe.weights or recipe.activations):
        return fn
    if isinstance(fn, partial):
        return partial(with_recipe(fn.func, recipe), *fn.args, **fn.keywords)
    return Quantized(fn, recipe)


class Quantized:
    def __init__(self, fn: Program, recipe: Recipe) -> None:
        self.__wrapped__, self.recipe, self.__doc__ = fn, recipe, fn.__doc__

    def __getattr__(self, name: str) -> Any:
        if name not in _INHERITED:
            raise AttributeError(f"a quantised program has no attribute {name!r}")
        return getattr(self.__wrapped__, name)

    def __repr__(self) -> str:
        options = {key: x for key, x in vars(self.recipe).items() if x and key != "scaled"}
        given = "".join(f", {key}={x}" for key, x in options.items())
        return f"quantize({getattr(self, '__name__', self.__wrapped__)}{given})"

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        return self._traced(args, keywords) if is_tracing() else self._evaluated(args, keywords)

    def _traced(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        fn = self.__wrapped__
        if active().in_kernel:
            raise Error("quantize takes a whole program; in a kernel, cast the operands yourself")
        with recording(nested=True) as region, model_arguments() as of_models:
            leaves, rebuild = flatten(fn, fn(*args, **keywords))
            if framework := tracing_framework(leaves):
                raise Error(
                    f"{framework.name} cannot trace a quantised program; import it first, as in "
                    f"tpusim.quantize(tpusim.{framework.importer}(function), ...)"
                )
            places = [at for at, leaf in enumerate(leaves) if _is_traced(leaf)]
            changed = active().changed  # arguments that it updates in place
            results = [as_value(leaves[at]) for at in places]
            region.results = (*results, *(storage.value for storage in changed))
        flat = flattened(region, is_for_xla(fn))
        quantizer = Quantizer(flat, self.recipe, TARGET.get().chip, of_models)
        quantizer.warn_of_omissions()
        values = quantizer.trace(())
        for (storage, before), value in zip(changed.items(), values[len(places) :], strict=True):
            storage.value = before
            storage.rebind(value)
        for at, value in zip(places, values, strict=False):
            leaves[at] = Array(value)
        return rebuild(leaves)

    def _evaluated(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        flat, leaves = flat_program(partial(self, **keywords), args)
        arrays = admit_arguments(leaves)
        if any(isinstance(x, Shape) for x in arrays):
            raise Error("a call on shapes has no values; pass the program to tpusim.run for timing")
        with module_scopes():
            region, rebuild = trace(flat, arrays, check_options().target)
        return rebuild(evaluate(region, arrays))


def _is_traced(leaf: object) -> bool:
    return isinstance(leaf, Array | Selection) or captures.replacement(leaf) is not None
