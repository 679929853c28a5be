"""JAX's pytrees, as the flat lists of arrays that a run takes and gives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from tpusim.frontends.jaxpr.values import format_for, is_key, require_threefry
from tpusim.ir.tracer import Traced
from tpusim.ir.types import Shape

_NUMBERS = (bool, int, float)


@dataclass(frozen=True)
class Typed:
    """A traced leaf that is more to JAX than to the machine: a uint32, a key or a Python number."""

    array: Any
    dtype: Any
    weak: bool = False


def flatten_tree(tree: Any) -> tuple[list[Any], Callable[[Sequence[Any]], Any]]:
    """The leaves as the machine holds them, and a function that makes such a tree of others."""
    leaves, structure = jax.tree.flatten(tree)
    pairs = list(map(_lowered, leaves))
    kinds = [kind for _, kind in pairs]

    def rebuild(others: Sequence[Any]) -> Any:
        return structure.unflatten(map(_raised, others, kinds))

    return [leaf for leaf, _ in pairs], rebuild


def _lowered(leaf: Any) -> tuple[Any, Typed | None]:
    if isinstance(leaf, Typed):
        return leaf.array, Typed(None, leaf.dtype, leaf.weak)
    if type(leaf) in _NUMBERS:
        return leaf, Typed(None, None, weak=True)
    if not isinstance(leaf, jax.Array | jax.ShapeDtypeStruct | np.ndarray | np.generic):
        return leaf, None
    dtype = leaf.dtype
    if is_key(dtype):
        require_threefry(dtype)
    kind = Typed(None, dtype) if is_key(dtype) or dtype == np.uint32 else None
    if isinstance(leaf, jax.ShapeDtypeStruct):
        if is_key(dtype):
            return Shape((*leaf.shape, 2), np.int32), kind
        return Shape(leaf.shape, format_for(dtype)), kind
    array = np.asarray(jax.random.key_data(leaf) if is_key(dtype) else leaf)
    return array.view(np.int32) if kind else array, kind


def _raised(leaf: Any, kind: Typed | None) -> Any:
    if kind is None or leaf is None or isinstance(leaf, Shape):
        return leaf
    if isinstance(leaf, Traced):
        return Typed(leaf, kind.dtype or leaf.dtype, kind.weak)
    if kind.weak:
        return np.asarray(leaf).item()
    words = np.asarray(leaf).astype(np.uint32)
    return jax.random.wrap_key_data(words, impl="threefry2x32") if is_key(kind.dtype) else words
