"""JAX's pytrees, as the flat lists of arrays that a run takes and gives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from tpusim.importers.jaxpr.values import STAND_INS, is_key, require_threefry
from tpusim.ir.types import Shape
from tpusim.numerics.formats import format_of
from tpusim.trace.tracer import Traced

# The dtypes that the machine holds as another.
_FOREIGN = {*STAND_INS, "uint32", "int64", "float64"}


@dataclass(frozen=True)
class Typed:
    """A traced leaf that is more to JAX than to the machine, such as a uint32 or a key."""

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
    if type(leaf) in (int, float):
        return leaf, Typed(None, jax.dtypes.canonicalize_dtype(type(leaf)), weak=True)
    if not isinstance(leaf, jax.Array | jax.ShapeDtypeStruct | np.ndarray | np.generic):
        return leaf, None
    if is_key(leaf.dtype):
        require_threefry(leaf.dtype)
        if isinstance(leaf, jax.ShapeDtypeStruct):
            return Shape((*leaf.shape, 2), np.int32), Typed(None, leaf.dtype)
        return np.asarray(jax.random.key_data(leaf)).view(np.int32), Typed(None, leaf.dtype)
    dtype, weak = leaf.dtype, getattr(leaf, "weak_type", False)
    if dtype.name in _FOREIGN:
        dtype = jax.dtypes.canonicalize_dtype(dtype.name)  # of 32 bits, unless x64 is on
    kind = Typed(None, dtype, weak) if weak or dtype.name in _FOREIGN else None
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return Shape(leaf.shape, dtype), kind
    if dtype == np.uint32:
        return np.asarray(leaf).astype(dtype, copy=False).view(np.int32), kind
    return np.asarray(leaf), kind


def _raised(leaf: Any, kind: Typed | None) -> Any:
    if kind is None or leaf is None or isinstance(leaf, Shape):
        return leaf
    if isinstance(leaf, Traced):
        is_recast = not is_key(kind.dtype) and format_of(kind.dtype) is not leaf.type.format
        return Typed(leaf, leaf.dtype if is_recast else kind.dtype, kind.weak)
    array = np.asarray(leaf)
    if is_key(kind.dtype):
        return jax.random.wrap_key_data(array.astype(np.uint32), impl="threefry2x32")
    if kind.weak and not array.ndim:
        return array.item()
    return array if kind.dtype.kind == "f" else array.astype(kind.dtype)
