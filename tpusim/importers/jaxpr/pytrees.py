"""JAX's pytrees, as the flat lists of arrays that a run takes and gives."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from numbers import Number
from typing import Any, NamedTuple

import jax
import numpy as np

from tpusim.importers.jaxpr import models
from tpusim.importers.jaxpr.shardings import sharding_of
from tpusim.importers.jaxpr.values import NARROWED, is_key, key_words, require_two_words, wrap_keys
from tpusim.ir import Value
from tpusim.ir.types import Shape
from tpusim.numerics.formats import format_of
from tpusim.trace.foreign_programs import JAX, refuse_foreign_arguments
from tpusim.trace.tracer import Array, Traced

Rebuild = Callable[[Sequence[object]], Any]


class _JaxType(NamedTuple):
    dtype: Any
    weak: bool
    number: int | None = None
    sharding: jax.sharding.NamedSharding | None = None


@dataclass(frozen=True)
class TypedLeaf:
    """A traced leaf with a JAX type that the machine lacks: a key, or weak, 64-bit or sharded."""

    array: Array
    dtype: jax.typing.DTypeLike
    weak: bool = False
    number: int | None = None  # a Python int or bool, for a function that needs it as it is
    sharding: jax.sharding.NamedSharding | None = None


def split_tree(tree: object) -> tuple[list[Any], Rebuild]:
    """The leaves that are arrays or numbers, and a function that rebuilds the tree from others.

    The rest, such as strings and functions, stay as they are. So do an Equinox model's numbers.
    """
    found: list[object] = []

    def split(tree: object, takes_numbers: bool) -> Callable[[Iterator[object]], object]:
        def part(leaf: object) -> Callable[[Iterator[object]], object]:
            if models.is_nnx(leaf):
                state, merge = models.split_nnx(leaf)
                rebuild = split(jax.tree.leaves(state), takes_numbers)
                return lambda rest: merge(jax.tree.structure(state).unflatten(rebuild(rest)))
            if takes_numbers and models.is_equinox(leaf):
                return split(leaf, False)
            if _is_array(leaf) or (takes_numbers and isinstance(leaf, Number)):
                found.append(leaf)
                return next
            return lambda _: leaf

        def is_whole(x: object) -> bool:
            return models.is_nnx(x) or (takes_numbers and models.is_equinox(x))

        leaves, structure = jax.tree.flatten(tree, is_whole)
        parts = list(map(part, leaves))
        return lambda rest: structure.unflatten([each(rest) for each in parts])

    rebuild = split(tree, True)
    return found, lambda leaves: rebuild(iter(leaves))


def model_values(tree: object) -> list[Value]:
    """The traced arrays of the models in it. A module that cannot be called may be mere data."""

    def is_model(x: object) -> bool:
        return callable(x) and (models.is_equinox(x) or models.is_nnx(x))

    leaves, _ = split_tree(list(filter(is_model, jax.tree.leaves(tree, is_model))))
    arrays = (x.array if isinstance(x, TypedLeaf) else x for x in leaves)
    return [x.value for x in arrays if isinstance(x, Array)]


def _is_array(leaf: object) -> bool:
    is_ours = isinstance(leaf, Traced | TypedLeaf | Shape | jax.ShapeDtypeStruct)
    return is_ours or (hasattr(leaf, "__array__") and not isinstance(leaf, type))


def flatten_tree(tree: object) -> tuple[list[object], Rebuild]:
    """The leaves as the machine holds them, and a function that rebuilds the tree from leaves."""
    leaves, rebuild = split_tree(tree)
    refuse_foreign_arguments(leaves, JAX)
    pairs = list(map(_to_machine, leaves))
    kinds = [kind for _, kind in pairs]
    return [leaf for leaf, _ in pairs], lambda others: rebuild(list(map(_to_jax, others, kinds)))


def _to_machine(leaf: Any) -> tuple[object, _JaxType | None]:
    if isinstance(leaf, TypedLeaf):
        return leaf.array, _JaxType(leaf.dtype, leaf.weak, sharding=leaf.sharding)
    if (own := type(leaf)) in (bool, int, float):
        dtype = jax.dtypes.canonicalize_dtype(own)
        return leaf, _JaxType(dtype, own is not bool, None if own is float else leaf)
    if not isinstance(leaf, jax.Array | jax.ShapeDtypeStruct | np.ndarray | np.generic):
        return leaf, None
    sharding = sharding_of(leaf)
    if is_key(leaf.dtype):
        keys = _JaxType(leaf.dtype, False, sharding=sharding)
        if isinstance(leaf, jax.ShapeDtypeStruct):
            require_two_words(leaf)
            return Shape((*leaf.shape, 2), np.uint32), keys
        return key_words(leaf), keys
    dtype, weak = leaf.dtype, getattr(leaf, "weak_type", False)
    if dtype.name in NARROWED:
        dtype = jax.dtypes.canonicalize_dtype(dtype.name)  # of 32 bits, unless x64 is on
    is_plain = not (weak or sharding or dtype.name in NARROWED)
    kind = None if is_plain else _JaxType(dtype, weak, sharding=sharding)
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return Shape(leaf.shape, dtype), kind
    if sharding and sharding.spec.unreduced:  # NumPy can read only its sum
        leaf = jax.reshard(leaf, sharding.update(spec=jax.P()))
    return np.asarray(leaf, dtype if dtype == np.uint32 else None), kind  # JAX wraps a uint64


def _to_jax(leaf: object, kind: _JaxType | None) -> object:
    if kind is None or leaf is None or isinstance(leaf, Shape):
        return leaf
    dtype, weak, number, sharding = kind
    if isinstance(leaf, Array):
        is_recast = not is_key(dtype) and format_of(dtype) is not leaf.type.format
        return TypedLeaf(leaf, leaf.dtype if is_recast else dtype, weak, number, sharding)
    array = np.asarray(leaf)
    if sharding and isinstance(sharding.mesh, jax.sharding.Mesh):
        return jax.device_put(_to_jax(array, kind._replace(sharding=None)), sharding)
    if is_key(dtype):
        return wrap_keys(array, dtype)
    if (weak or number is not None) and not array.ndim:
        return array.item()
    return array if dtype.kind == "f" else array.astype(dtype)
