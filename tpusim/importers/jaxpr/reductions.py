"""The primitives that combine many elements: reductions, scans, windows and sorting."""

from collections.abc import Sequence
from functools import partial, wraps
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from tpusim.importers.jaxpr.interpreter import GRAPH_RULES, RULES, SIGN_BLIND, Rule, walk
from tpusim.importers.jaxpr.values import format_for, is_empty, reshaped
from tpusim.importers.xla import reductions, sort_network, window_ops
from tpusim.importers.xla.reductions import Reducer
from tpusim.ir.builder import active
from tpusim.trace.data_movement import broadcast_to
from tpusim.trace.tracer import Array

_FOLDS = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}
_NATIVE = {"add": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}
_SELECTS = {"ge": np.greater_equal, "le": np.less_equal}


def reducer_of(jaxpr: Any, constants: Sequence[Any] = ()) -> Reducer:
    """A jaxpr on scalars, as the machine's own fold or as a function of whole arrays."""
    closed = jaxpr if isinstance(jaxpr, ClosedJaxpr) else ClosedJaxpr(jaxpr, constants)
    body = closed.jaxpr
    if len(body.eqns) == 1 and closed.out_avals[0].dtype != np.uint32:
        (only,) = body.eqns
        whole = list(only.invars) == list(body.invars) and list(only.outvars) == list(body.outvars)
        if whole and only.primitive.name in _NATIVE:
            return _NATIVE[only.primitive.name]

    def combine(lefts: Sequence[Any], rights: Sequence[Any]) -> list[Any]:
        shape = np.broadcast_shapes(*(x.shape for x in (*lefts, *rights)))
        function = jaxpr_as_fun(closed)
        for _ in shape:
            function = jax.vmap(function)
        types = [jax.ShapeDtypeStruct(shape, aval.dtype) for aval in closed.in_avals]
        operands = [broadcast_to(x, shape) for x in (*lefts, *rights)]
        return walk(jax.make_jaxpr(function)(*types), operands)

    return combine


def _along_axes(reduction: Any, x: Array, axes: Sequence[int], out: Any) -> Any:
    if not active().in_kernel:
        return reduction(x, axis=axes)
    kept = reduction(x, axis=axes, keepdims=True)
    return reshaped(kept.astype(format_for(out.dtype)), out.shape)


def _reduction(name: str, x: Any, *, axes: Sequence[int], out: Any, **_: Any) -> Any:
    if is_empty(x):
        return reductions.neutral(_FOLDS[name], broadcast_to(np.zeros((), x.dtype), ()))
    return _along_axes(getattr(np, name), x, axes, out)


def _bitwise(name: str, x: Any, *, axes: Sequence[int], out: Any, **_: Any) -> Any:
    initial = np.array(-(name == "and")).astype(format_for(out.dtype).dtype)
    if is_empty(x):
        return initial
    if out.dtype == np.bool_ and name != "xor":
        return _along_axes(np.all if name == "and" else np.any, x, axes, out)
    return reductions.reduce([x], [initial], f"bitwise_{name}", axes)[0]


def reduce(*operands: Any, jaxpr: Any, dimensions: Sequence[int], **_: Any) -> Sequence[Any]:
    xs, initials = operands[: len(operands) // 2], operands[len(operands) // 2 :]
    if is_empty(xs[0]):
        return initials
    return reductions.reduce(xs, initials, reducer_of(jaxpr), dimensions)


def _cumulative(function: str, x: Array, *, axis: int, reverse: bool, **_: Any) -> Any:
    return reductions.cumulative(x, function, axis, reverse)


def _windowed(rule: Rule) -> Rule:
    """Gives a rule the parameters of its window together, in the order that `windows` takes."""

    @wraps(rule)
    def apply(
        *operands: Any,
        window_dimensions: Any,
        window_strides: Any,
        padding: Any,
        base_dilation: Any = (),
        window_dilation: Any = (),
        **others: Any,
    ) -> Any:
        window = window_dimensions, window_strides, padding, base_dilation, window_dilation
        return rule(*operands, window=window, **others)

    return apply


def _pool(function: str, x: Array, *, window: Any, **_: Any) -> Any:
    return window_ops.reduce_window([x], [None], function, *window)[0]


@_windowed
def reduce_window(*operands: Any, jaxpr: Any, consts: Any, window: Any, **_: Any) -> list[Any]:
    xs, initials = operands[: len(operands) // 2], operands[len(operands) // 2 :]
    return window_ops.reduce_window(xs, initials, reducer_of(jaxpr, consts), *window)


@_windowed
def select_and_scatter_add(source: Any, x: Any, *, select_prim: Any, window: Any, **_: Any) -> Any:
    """The gradient of max or min pooling."""
    return window_ops.select_and_scatter(
        x, source, 0, _SELECTS[select_prim.name], "add", *window[:3]
    )


@_windowed
def select_and_gather_add(tangents: Any, x: Any, *, select_prim: Any, window: Any, **_: Any) -> Any:
    """The same in forward mode: the tangent of the element that each window selects."""

    def combine(held: Sequence[Any], following: Sequence[Any]) -> list[Any]:
        keeps = _SELECTS[select_prim.name](held[0], following[0])
        return [np.where(keeps, *pair) for pair in zip(held, following, strict=True)]

    worst = np.array(-np.inf if select_prim.name == "ge" else np.inf, x.dtype)
    initials = [worst, np.zeros((), tangents.dtype)]
    return window_ops.reduce_window([x, tangents], initials, combine, *window)[1]


def sort(*operands: Array, dimension: int, is_stable: bool, num_keys: int, **_: Any) -> list[Any]:
    """Among integer keys alone, no one can tell which of two equals came first. Zeros differ."""
    has_floats = any(x.type.format.is_float for x in operands)
    stable = is_stable and (len(operands) > num_keys or has_floats)
    return sort_network.sort(operands, dimension, sort_network.by_keys(num_keys), stable)


_RULES: dict[str, Rule] = {
    **{f"reduce_{name}": partial(_reduction, name) for name in _FOLDS},
    **{f"reduce_{name}": partial(_bitwise, name) for name in ("and", "or", "xor")},
    "argmax": lambda x, axes, out, **_: _along_axes(np.argmax, x, axes, out),
    "argmin": lambda x, axes, out, **_: _along_axes(np.argmin, x, axes, out),
    "reduce": reduce,
}
RULES.update(_RULES)
GRAPH_RULES.update(
    {f"cum{name}": partial(_cumulative, fold) for name, fold in _FOLDS.items()},
    **{f"reduce_window_{n}": _windowed(partial(_pool, _FOLDS[n])) for n in ("sum", "max", "min")},
    **{r.__name__: r for r in (reduce_window, select_and_scatter_add, select_and_gather_add, sort)},
    cumlogsumexp=partial(_cumulative, "logaddexp"),
    top_k=lambda x, k, axis, **_: sort_network.top_k(x, k, axis),
)
SIGN_BLIND.update(
    (f"reduce_{name}" for name in ("sum", "prod", "and", "or", "xor", "window_sum", "window")),
    ("reduce", "cumsum", "cumprod"),
)
