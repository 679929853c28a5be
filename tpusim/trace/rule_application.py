"""Applies a rule as NumPy calls a function.

A rule only computes. What NumPy promises of every function is added here, in one place: `out=`,
empty arrays, and whether the result is a new array or a view.
"""

import inspect
import operator
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any

import numpy as np

from tpusim.errors import Error
from tpusim.ir.types import EmptyError
from tpusim.numerics.formats import BOOL, HostArray, format_of
from tpusim.trace import captures, strides, views
from tpusim.trace.dispatch import Rule, here
from tpusim.trace.numpy import dots, indexing, mutation
from tpusim.trace.promotion import as_array, named_format
from tpusim.trace.storage import Layout
from tpusim.trace.tracer import Array, ArrayLike, DTypeLike, DuckArray

Args = tuple[Any, ...]
Options = dict[str, Any]

_VIEWS = """
    reshape transpose swapaxes moveaxis matrix_transpose linalg.matrix_transpose expand_dims squeeze
    flip fliplr flipud rot90 split array_split hsplit vsplit dsplit unstack
"""
# Their rules are made of other calls to NumPy, and give whatever those give.
_COMPOSED = """
    atleast_1d atleast_2d atleast_3d broadcast_arrays asarray real linalg.diagonal diag rollaxis
"""
# With no dimensions, their results are arrays all the same, and not scalars.
_NEVER_SCALAR = {"where", "array", "copy", "full", "zeros", "ones", "empty"}
_NEVER_SCALAR |= {"full_like", "zeros_like", "ones_like", "empty_like"}


def apply_rule(name: str, rule: Rule, /, *args: Any, **options: Any) -> object:
    if captures.has_replacements():
        args = mutation.with_replacements(args)
        options = {key: mutation.with_replacements(x) for key, x in options.items()}
    if options and isinstance(function := _numpy_function(name), np.ufunc):
        return _call_ufunc(function, partial(_result, name, rule), *args, **options)
    options.pop("device", None)  # NumPy has only the one
    if (out := options.pop("out", None)) is None:
        return _result(name, rule, *args, **options)
    (out,) = out if isinstance(out, tuple) else [out]
    return mutation.store(out, _result(name, rule, *args, **options), casting="unsafe")


def _result(name: str, rule: Rule, /, *args: object, **options: object) -> Any:
    try:
        result = rule(*args, **options)
    except EmptyError:
        if (empty := _empty_result(_numpy_function(name), args, options)) is None:
            raise
        return empty
    except TypeError:
        try:
            inspect.signature(rule).bind(*args, **options)
        except TypeError as problem:
            raise Error(f"np.{name} {here()}: {problem}") from None
        raise
    wrap = _ALIASING.get(name, _as_new)
    if isinstance(result, list | tuple):
        parts = (wrap(name, args, options, x) if isinstance(x, Array) else x for x in result)
        return type(result)(parts)
    return wrap(name, args, options, result) if isinstance(result, Array) else result


@cache
def _numpy_function(name: str) -> Rule:
    owner = operator if name in ("getitem", "setitem") else np.ndarray if name == "astype" else np
    function: Rule = operator.attrgetter(name)(owner)
    return function


def _call_ufunc(
    ufunc: np.ufunc,
    compute: Callable[..., Any],
    *operands: ArrayLike,
    out: tuple[DuckArray | None, ...] = (),
    where: ArrayLike = True,
    dtype: DTypeLike = None,
    casting: str = "same_kind",
    is_update: bool = False,
    **others: object,
) -> object:
    is_cast = dtype is not None and named_format(dtype) is not BOOL
    result = compute(*(as_array(x, dtype) if is_cast else x for x in operands), **others)
    parts = list(result) if ufunc.nout > 1 else [result]
    for place, (part, target) in enumerate(zip(parts, out or [None] * ufunc.nout, strict=True)):
        parts[place] = part = part if dtype is None else part.astype(dtype)
        if target is not None:
            kept = part if where is True else np.where(where, part, target)
            is_update |= isinstance(target, np.ndarray) and target is operands[0]
            parts[place] = mutation.store(target, kept, casting=casting, is_update=is_update)
    return tuple(parts) if ufunc.nout > 1 else parts[0]


def _empty_result(function: Callable[..., Any], args: Args, options: Options) -> HostArray | None:
    """It holds no data, so it is a plain NumPy array and no part of the graph."""
    named = {key: indexing.with_zeros(x) for key, x in options.items()}
    with suppress(ValueError):  # as when it writes, which these zeros don't allow
        if not np.size(result := function(*indexing.with_zeros(args), **named)):
            return np.empty(result.shape, format_of(result.dtype).dtype)
    return None


def _as_new(name: str, args: Args, options: Options, result: Array) -> Array:
    new = Array(result.value)
    if not new.ndim:
        keeps_kind = name in ("astype", "ndarray.copy") and not args[0].is_scalar
        new.is_scalar = not (keeps_kind or name in _NEVER_SCALAR)
    elif new.size > max(new.shape) and (
        name in ("getitem", "einsum")
        or {"order"} & {*options}
        or (args[1:] if name == "ndarray.copy" else not strides.is_c_ordered(args))
    ):
        found = strides.of_result(_numpy_function(name), args, options, new.shape)
        new.layout = Layout(strides=found)
    return new


def _as_view(name: str, args: Args, options: Options, result: Array) -> Array:
    x = args[0] if args else next(x for x in options.values() if isinstance(x, Array))
    if not isinstance(x, Array):
        return _as_new(name, args, options, result)
    if name == "ravel":
        return views.ravel_of(x.T if "F" in (*args[1:], *options.values()) else x, result)
    view = views.view_of(x, result, is_diagonal=name == "diagonal")
    if name in ("diagonal", "broadcast_to"):
        view.layout = view.layout._replace(writable=False)
    return view


def _as_indexed(name: str, args: Args, options: Options, result: Array) -> Array:
    if indexing.gives_view(args[1], result.ndim):
        return _as_view(name, args, options, result)
    return _as_new(name, (args[0], indexing.with_full_slices(args[1])), options, result)


def _as_cast(name: str, args: Args, options: Options, result: Array) -> Array:
    is_kept = not options.get("copy", True) and args[0].dtype == args[1]
    return args[0] if is_kept else _as_new(name, (args[0], result.dtype), options, result)


def _as_bits(name: str, args: Args, options: Options, result: Array) -> Array:
    """A view of another width is computed, so a write to it could not reach the array."""
    view = _as_view(name, args, options, result)
    if view.storage is not args[0].storage and not view.is_scalar:
        view.layout = view.layout._replace(writable=False)
        args[0].storage.add_alias(view.storage)
    return view


def _as_einsum(name: str, args: Args, options: Options, result: Array) -> Array:
    """An einsum of one operand that sums nothing gives a view."""
    if len(args) == 2 and dots.gives_view(args[0], args[1]):
        return views.view_of(args[1], result, is_diagonal=result.ndim < args[1].ndim)
    return _as_new(name, args, options, result)


# How each result shares memory with the arguments. By default it is a new array.
_ALIASING: dict[str, Callable[[str, Args, Options, Array], Array]] = {
    **dict.fromkeys((*_VIEWS.split(), "ravel", "diagonal", "broadcast_to"), _as_view),
    **dict.fromkeys(_COMPOSED.split(), lambda name, args, options, result: result),
    "getitem": _as_indexed,
    "astype": _as_cast,
    "ndarray.view": _as_bits,
    "einsum": _as_einsum,
}
