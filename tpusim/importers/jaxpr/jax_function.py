"""Calls a JAX function: on traced arrays by way of its jaxpr, and on plain ones as it is."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr
from jax.interpreters.partial_eval import dce_jaxpr

from tpusim.errors import Error
from tpusim.importers.jaxpr import weights
from tpusim.importers.jaxpr.captured_models import CapturedModels
from tpusim.importers.jaxpr.dtype_warnings import warn_of_64_bits
from tpusim.importers.jaxpr.models import bound_call, usage_hint
from tpusim.importers.jaxpr.pallas_interpreter import interpreting
from tpusim.importers.jaxpr.pytrees import Rebuild, TypedLeaf, model_values, split_tree
from tpusim.importers.jaxpr.releases import warn_if_untested
from tpusim.importers.jaxpr.rule_table import TRANSLATOR
from tpusim.importers.jaxpr.shardings import placed
from tpusim.importers.jaxpr.source_info import raised_at
from tpusim.importers.jaxpr.state_rules import without_refs
from tpusim.importers.jaxpr.tpu_device import on_chip
from tpusim.importers.jaxpr.unplaced_arguments import placing_arguments
from tpusim.importers.jaxpr.values import JaxValue, Key, is_empty, is_key, unpack_keys
from tpusim.importers.xla.signed_zeros import with_ordered_zeros
from tpusim.ir.builder import active, sourced_from
from tpusim.ir.source_locations import located, user_source
from tpusim.spmd.per_chip import sharding_slice
from tpusim.trace import hlo
from tpusim.trace.context import setting
from tpusim.trace.donation import donate
from tpusim.trace.foreign_programs import JAX, wrong_importer
from tpusim.trace.model_arguments import report_model_arguments
from tpusim.trace.tracer import Array, DuckArray


class _Staged(NamedTuple):
    jaxpr: ClosedJaxpr  # it gives the results, and then what models assigned to their variables
    results: int  # how many
    rebuild: Rebuild
    names: Mapping[int, str]  # of the models' parameters


def interpret(fn: Callable[..., Any], args: tuple[object, ...], keywords: dict[str, object]) -> Any:
    def refuse(_: object, name: str) -> NoReturn:
        raise Error(f"the weight {name} has no values; load the model, or time it with tpusim.run")

    # On NumPy arrays, `x.sum()` and `x @ w` would be computed by NumPy.
    leaves, rebuild = split_tree(args)
    args = rebuild([jax.numpy.asarray(x) if isinstance(x, np.ndarray) else x for x in leaves])
    with interpreting(), on_chip(), placing_arguments():
        call: Any = CapturedModels(refuse).prepared(bound_call(fn, args, keywords, refuse))
        return call()


def trace(fn: Callable[..., Any], args: tuple[object, ...], keywords: dict[str, object]) -> Any:
    """Traced leaves become the jaxpr's inputs, and all others are static."""
    warn_if_untested()
    report_model_arguments(lambda: model_values((args, keywords)))
    leaves, rebuild = split_tree((args, keywords))
    leaves = [TypedLeaf(x, x.dtype) if isinstance(x, Array) else x for x in leaves]
    inputs = [x for x in leaves if isinstance(x, TypedLeaf)]
    jaxpr, count, rebuild_results, names = _stage_for_run(fn, leaves, rebuild)
    donate(inputs[place].array for place in _donated(jaxpr))
    caller = user_source()
    warn_of_64_bits(jaxpr.jaxpr, caller)

    def translated(*arrays: Array) -> list[DuckArray]:
        pairs = zip(arrays, inputs, strict=True)
        values = [placed(unpack_keys(x) if is_key(t.dtype) else x, t.sharding) for x, t in pairs]
        found = TRANSLATOR.run(jaxpr, values)
        _keep_alive(found[count:])
        results = (x for x in found[:count] if not is_empty(x))
        return [np.stack(x, -1) if isinstance(x, Key) else x for x in results]

    with sourced_from(caller), on_chip(), setting(weights.NAMES, names):
        results = iter(with_ordered_zeros(translated, [x.array for x in inputs]))
    return rebuild_results(
        [
            np.empty(aval.shape, aval.dtype) if is_empty(aval) else _typed(next(results), aval)
            for aval in jaxpr.out_avals[:count]
        ]
    )


def _stage_for_run(fn: Callable[..., Any], leaves: list[Any], rebuild: Rebuild) -> _Staged:
    """Explicit axes are part of JAX's types. One chip does without them, if the function can."""
    if not sharding_slice() and any(getattr(x, "sharding", None) for x in leaves):
        whole = [replace(x, sharding=None) if isinstance(x, TypedLeaf) else x for x in leaves]
        with suppress(Error):
            return _stage(fn, whole, rebuild)
    return _stage(fn, leaves, rebuild)


def _stage(fn: Callable[..., Any], leaves: list[Any], rebuild: Rebuild) -> _Staged:
    """If JAX cannot trace it as `jax.jit` would, it may need its Python ints and bools as they are,
    or hold abstract parameters outside any model."""
    try:
        try:
            return _staged(fn, leaves, rebuild, is_lenient=False)
        except Exception as error:
            has_numbers = any(getattr(x, "number", None) is not None for x in leaves)
            if isinstance(error, Error) or not (has_numbers or "ShapeDtypeStruct" in str(error)):
                raise
        return _staged(fn, leaves, rebuild, is_lenient=True)
    except Error:
        raise
    except Exception as error:
        if problem := wrong_importer(fn, error, JAX):
            raise located(problem, user_source()) from error
        reason = f"{type(error).__name__}: " + str(error).strip().partition("\n")[0]
        if hint := usage_hint(fn, rebuild(leaves)[0], reason):
            reason = f"{reason.removesuffix('.')}; {hint}"
        problem = Error(f"JAX cannot trace the function: {reason}")
        raise located(problem, raised_at(error) or user_source()) from error


def _staged(
    fn: Callable[..., Any], leaves: list[Any], rebuild: Rebuild, is_lenient: bool
) -> _Staged:
    """The jaxpr has no dead code, such as a gradient's unused residuals."""
    inputs = {at: leaf for at, leaf in enumerate(leaves) if isinstance(leaf, TypedLeaf)}
    numbers = {at: x.number for at, x in inputs.items() if is_lenient and x.number is not None}
    models, returned = CapturedModels(weights.stand_in, every_shape=is_lenient), []

    def of_leaves(*tracers: jax.Array) -> list[object]:
        given = dict(enumerate(leaves)) | dict(zip(inputs, tracers, strict=True)) | numbers
        args, keywords = rebuild(list(given.values()))
        call: Any = models.prepared(bound_call(fn, args, keywords, weights.stand_in))
        results, rebuild_results = split_tree(call())
        returned.append((len(results), rebuild_results))
        return [*results, *models.updates()]

    with on_chip(), placing_arguments():
        closed = without_refs(jax.make_jaxpr(of_leaves)(*map(_type_of, inputs.values())))
    jaxpr, _ = dce_jaxpr(closed.jaxpr, True, instantiate=True)
    return _Staged(ClosedJaxpr(jaxpr, closed.consts), *returned[0], models.names)


def _keep_alive(updates: Sequence[JaxValue]) -> None:
    """Nothing reads what a model assigns to its variables, but a TPU would compute and store it."""
    computed = {x for op in active().region.ops if op.operands for x in op.results}
    for update in updates:
        for array in update if isinstance(update, Key) else [update]:
            if isinstance(array, Array) and array.value in computed:
                hlo.expect(array, array)


def _donated(closed: ClosedJaxpr) -> list[int]:
    """The inputs that a jitted function donates. As in JAX, one inside another donates nothing."""
    marks = (zip(x.invars, x.params.get("donated_invars", ()), strict=False) for x in closed.eqns)
    given = {id(var) for pairs in marks for var, is_donated in pairs if is_donated}
    return [place for place, var in enumerate(closed.jaxpr.invars) if id(var) in given]


def _type_of(leaf: TypedLeaf) -> jax.ShapeDtypeStruct:
    shape = leaf.array.shape[:-1] if is_key(leaf.dtype) else leaf.array.shape
    return jax.ShapeDtypeStruct(shape, leaf.dtype, weak_type=leaf.weak, sharding=leaf.sharding)


def _typed(result: Array, aval: ShapedArray) -> Array | TypedLeaf:
    return TypedLeaf(result, aval.dtype) if is_key(aval.dtype) else result
