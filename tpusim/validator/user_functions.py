"""A user's functions as NumPy or JAX runs them, with no tracer: on copies, with flat results."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stdout
from functools import partial
from typing import Any

import numpy as np

from tpusim.errors import Error
from tpusim.numerics.formats import format_of
from tpusim.trace.arguments import Program, flatten
from tpusim.validator.differential import Opaque
from tpusim.validator.error_bounds import Array, Bounded, floats_widened, widened
from tpusim.validator.graph_reference import Function
from tpusim.validator.references import tracked_results

_TREES = (Mapping, tuple, list)


def own_function(fn: Program, args: Sequence[Array], output: Any, is_jax: bool) -> Function:
    """A CPU may sum narrow floats or int8 in their own types, so it is tried in wider ones too."""
    outputs = flatten(fn, output)[0]

    def run(prepare: Callable[[Array], Array], values: Sequence[Array]) -> list[Bounded]:
        return _quietly(lambda: _plain(fn, [prepare(np.array(x)) for x in values]), outputs)

    def run_unrounded(values: Sequence[Array]) -> list[Bounded]:
        flat = with_flat_results(fn, output)
        return _quietly(lambda: tracked_results(outputs, flat, values, args, None), outputs)

    as_given = Opaque(partial(run, np.asarray), takes_float64=False)
    if is_jax:
        return Function("JAX", [as_given, Opaque(partial(run, _in_f32), takes_float64=False)])
    in_float64, in_64_bits = (Opaque(partial(run, x), True) for x in (floats_widened, widened))
    in_32_bits = Opaque(partial(run, _in_32_bits), takes_float64=False)
    ways = [in_float64, Opaque(run_unrounded, True), as_given, in_32_bits, in_64_bits]
    return Function("NumPy", ways)


def with_flat_results(reference: Program, output: Any) -> Program:
    """The reference, with its results in the order of the leaves of the program's `output`."""

    def flat(*arrays: Any) -> Any:
        returned = _keyed_like(output, reference(*arrays))
        return flatten(flat, returned)[0] if isinstance(returned, _TREES) else returned

    return flat


def _in_f32(x: Array) -> Array:
    return x.astype(np.float32) if format_of(x.dtype).is_float else x


def _in_32_bits(x: Array) -> Array:
    return x if x.dtype == bool else x.astype(format_of(x.dtype).wide.dtype)


def _plain(fn: Program, args: list[Array]) -> list[Bounded]:
    arrays = map(np.asarray, flatten(fn, fn(*args))[0])
    return [Bounded(widened(x), None, format_of(x.dtype)) for x in arrays]


def _quietly(call: Callable[[], list[Bounded]], outputs: Sequence[Array]) -> list[Bounded]:
    """The trace has printed and warned already."""
    try:
        with (
            redirect_stdout(None),
            warnings.catch_warnings(action="ignore"),
            np.errstate(all="ignore"),
        ):
            results = call()
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise Error(f"raised {type(error).__name__}: {reason}") from error
    theirs, ours = [x.value.shape for x in results], [x.shape for x in outputs]
    if theirs != ours:
        raise Error(f"gives the shapes {theirs}, and the program {ours}")
    return results


def _keyed_like(model: Any, tree: Any) -> Any:
    """`tree`, with the keys of its dicts in the order that they have in `model`."""
    if isinstance(model, Mapping) and isinstance(tree, Mapping):
        if model.keys() != tree.keys():
            raise ValueError(f"its keys are {list(tree)}, and the program's are {list(model)}")
        return {key: _keyed_like(branch, tree[key]) for key, branch in model.items()}
    are_rows = isinstance(model, tuple | list) and isinstance(tree, tuple | list)
    return list(map(_keyed_like, model, tree)) if are_rows and len(model) == len(tree) else tree
