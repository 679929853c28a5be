"""A model's parameters, where a JAX function holds them instead of taking them as arguments."""

from collections.abc import Mapping
from contextvars import ContextVar

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Primitive

from tpusim.importers.jaxpr.shardings import placed, sharding_of
from tpusim.importers.jaxpr.values import (
    JaxValue,
    format_for,
    from_constant,
    is_empty,
    is_key,
    unpack_keys,
)
from tpusim.ir.builder import active, weight
from tpusim.ir.types import Shape
from tpusim.numerics.formats import UINT32
from tpusim.runtime.timing_inputs import may_affect_timing
from tpusim.trace.context import SLICE
from tpusim.trace.tracer import Array

NAMES: ContextVar[Mapping[int, str]] = ContextVar("names")  # of the parameters' arrays, by id

ABSTRACT = Primitive("abstract_weight")
ABSTRACT.def_abstract_eval(lambda name, kind: jax.typeof(kind))


def stand_in(kind: jax.ShapeDtypeStruct, name: str) -> jax.Array:
    """While JAX traces, an array for a parameter that has no values."""
    dtype = jax.dtypes.canonicalize_dtype(kind.dtype, allow_extended_dtype=True)
    sharding = sharding_of(kind) if SLICE.get() else None  # one chip needs no explicit axes
    kind = jax.ShapeDtypeStruct(kind.shape, dtype, sharding=sharding)
    array: jax.Array = ABSTRACT.bind(name=name, kind=kind)
    return array


def abstract_weight(
    name: str, kind: jax.ShapeDtypeStruct, out: ShapedArray, **_: object
) -> JaxValue:
    if is_key(out.dtype):
        return unpack_keys(Array(weight(name, Shape((*out.shape, 2), UINT32))))
    return placed(Array(weight(name, Shape(out.shape, format_for(out)))), kind.sharding)


def from_captured(constant: jax.typing.ArrayLike, aval: ShapedArray) -> JaxValue:
    return placed(_captured(constant, aval), sharding_of(constant))


def _captured(constant: jax.typing.ArrayLike, aval: ShapedArray) -> JaxValue:
    """A parameter costs what an argument does. Indices and scalars are constants, and fold."""
    name = NAMES.get({}).get(id(constant))
    if name is None or active().in_kernel or is_empty(aval) or is_key(aval.dtype):
        return from_constant(constant, aval)
    fmt = format_for(aval)
    if may_affect_timing(aval.shape, fmt):
        return from_constant(constant, aval)
    return Array(weight(name, np.asarray(constant, fmt.dtype, order="C")))
