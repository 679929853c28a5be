"""JAX's pytrees, as the flat lists of arrays that a run takes and gives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from tpusim.importers.jaxpr.values import NARROWED, is_key, key_words, require_two_words, wrap_keys
from tpusim.ir.types import Shape
from tpusim.numerics.formats import format_of
from tpusim.trace.tracer import Array

_JaxType = tuple[jax.typing.DTypeLike, bool]  # a dtype, and whether it is weak


@dataclass(frozen=True)
class TypedLeaf:
    """A traced leaf with a JAX type that the machine lacks: a key, or a weak or 64-bit type."""

    array: Array
    dtype: jax.typing.DTypeLike
    weak: bool = False


def flatten_tree(tree: object) -> tuple[list[object], Callable[[Sequence[object]], object]]:
    """The leaves as the machine holds them, and a function that rebuilds the tree from leaves."""
    leaves, structure = jax.tree.flatten(tree)
    pairs = list(map(_to_machine, leaves))
    kinds = [kind for _, kind in pairs]

    def rebuild(others: Sequence[object]) -> object:
        return structure.unflatten(map(_to_jax, others, kinds))

    return [leaf for leaf, _ in pairs], rebuild


def _to_machine(leaf: Any) -> tuple[object, _JaxType | None]:
    if isinstance(leaf, TypedLeaf):
        return leaf.array, (leaf.dtype, leaf.weak)
    if type(leaf) in (int, float):
        return leaf, (jax.dtypes.canonicalize_dtype(type(leaf)), True)
    if not isinstance(leaf, jax.Array | jax.ShapeDtypeStruct | np.ndarray | np.generic):
        return leaf, None
    if is_key(leaf.dtype):
        if isinstance(leaf, jax.ShapeDtypeStruct):
            require_two_words(leaf)
            return Shape((*leaf.shape, 2), np.uint32), (leaf.dtype, False)
        return key_words(leaf), (leaf.dtype, False)
    dtype, weak = leaf.dtype, getattr(leaf, "weak_type", False)
    if dtype.name in NARROWED:
        dtype = jax.dtypes.canonicalize_dtype(dtype.name)  # of 32 bits, unless x64 is on
    kind = (dtype, weak) if weak or dtype.name in NARROWED else None
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return Shape(leaf.shape, dtype), kind
    return np.asarray(leaf, dtype if dtype == np.uint32 else None), kind  # JAX wraps a uint64


def _to_jax(leaf: object, kind: _JaxType | None) -> object:
    if kind is None or leaf is None or isinstance(leaf, Shape):
        return leaf
    dtype, weak = kind
    if isinstance(leaf, Array):
        is_recast = not is_key(dtype) and format_of(dtype) is not leaf.type.format
        return TypedLeaf(leaf, leaf.dtype if is_recast else dtype, weak)
    array = np.asarray(leaf)
    if is_key(dtype):
        return wrap_keys(array, dtype)
    if weak and not array.ndim:
        return array.item()
    return array if dtype.kind == "f" else array.astype(dtype)
