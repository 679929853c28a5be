"""Runs a user's function as it is, untraced: on copies, and with its results flattened."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stdout
from typing import NamedTuple
from warnings import catch_warnings

import numpy as np

from tpusim.errors import Error
from tpusim.numerics.formats import HostArray, format_of
from tpusim.trace.arguments import Program, flatten, framework_name
from tpusim.validator.differential import BlackBox
from tpusim.validator.error_bounds import Arrays, Interval, exact
from tpusim.validator.floats import floats_widened, widened
from tpusim.validator.references import Reference, tracked_results

_TREES = (Mapping, tuple, list)


class UserFunction(NamedTuple):
    """The user's function, in several precisions. It is enough that one of them agrees."""

    runner: str  # "NumPy", "JAX" or "PyTorch"
    variants: Sequence[BlackBox]


def user_function(fn: Program, args: Arrays, output: object, is_jax: bool) -> UserFunction:
    """A CPU may sum narrow floats or int8 in their own types, so it is tried in wider ones too."""
    outputs = flatten(fn, output)[0]

    def variant(prepare: Callable[[HostArray], HostArray], takes_float64: bool) -> BlackBox:
        def run(values: Arrays) -> list[Interval]:
            return _quietly(lambda: _plain(fn, [prepare(np.array(x)) for x in values]), outputs)

        return BlackBox(run, takes_float64)

    def run_unrounded(values: Arrays) -> list[Interval]:
        flat = with_flat_results(fn, output)
        return _quietly(lambda: tracked_results(outputs, flat, values, args, None), outputs)

    as_given = variant(np.asarray, False)
    if is_jax:
        return UserFunction(framework_name(fn), [as_given, variant(_in_f32, False)])
    first = variant(floats_widened, True), BlackBox(run_unrounded, True), as_given
    return UserFunction("NumPy", [*first, variant(_in_32_bits, False), variant(widened, True)])


def with_flat_results(reference: Reference, output: object) -> Reference:
    """The reference, with its results in the order of the leaves of the program's `output`."""

    def flat(*arrays: HostArray) -> object:
        returned = _keyed_like(output, reference(*arrays))
        return flatten(flat, returned)[0] if isinstance(returned, _TREES) else returned

    return flat


def _in_f32(x: HostArray) -> HostArray:
    return x.astype(np.float32) if format_of(x.dtype).is_float else x


def _in_32_bits(x: HostArray) -> HostArray:
    return x if x.dtype == bool else x.astype(format_of(x.dtype).wide.dtype)


def _plain(fn: Program, args: list[HostArray]) -> list[Interval]:
    return [exact(np.asarray(x)) for x in flatten(fn, fn(*args))[0]]


def _quietly(call: Callable[[], list[Interval]], outputs: Arrays) -> list[Interval]:
    """`call()`, without the prints and warnings that tracing has given already."""
    try:
        with redirect_stdout(None), catch_warnings(action="ignore"), np.errstate(all="ignore"):
            results = call()
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise Error(f"raised {type(error).__name__}: {reason}") from error
    theirs, ours = [x.value.shape for x in results], [x.shape for x in outputs]
    if theirs != ours:
        raise Error(f"gives the shapes {theirs}, and the program {ours}")
    return results


def _keyed_like(model: object, tree: object) -> object:
    """`tree`, with the keys of its dicts in the order that they have in `model`."""
    if isinstance(model, Mapping) and isinstance(tree, Mapping):
        if model.keys() != tree.keys():
            raise ValueError(f"its keys are {list(tree)}, and the program's are {list(model)}")
        return {key: _keyed_like(branch, tree[key]) for key, branch in model.items()}
    if isinstance(model, tuple | list) and isinstance(tree, tuple | list):
        return list(map(_keyed_like, model, tree)) if len(model) == len(tree) else tree
    return tree
