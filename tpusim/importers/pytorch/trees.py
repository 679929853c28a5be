"""The tensors in what a module takes or gives: in PyTorch's pytrees, and in other objects too."""

import copy
import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import _pytree as pytree

from tpusim.importers.pytorch.tensors import to_array
from tpusim.ir.types import Shape
from tpusim.trace.tracer import Array

_ARRAYS = (torch.Tensor, np.ndarray, Shape, Array)
_VALUES = (bool, int, float, str, type(None), torch.dtype, torch.device)


class Structure(NamedTuple):
    """A tree without its arrays."""

    spec: pytree.TreeSpec
    leaves: tuple[object, ...]  # each an `_ARRAY`, a `_Holder`, or something that stays as it is

    def filled(self, arrays: Sequence[object]) -> Any:
        return self._filled(iter(arrays))

    def _filled(self, arrays: Iterator[object]) -> Any:
        def filled(leaf: object) -> object:
            if isinstance(leaf, _Holder):
                return _with_attributes(leaf.shell, leaf.attributes._filled(arrays))
            return next(arrays) if leaf is _ARRAY else leaf

        return pytree.tree_unflatten(list(map(filled, self.leaves)), self.spec)

    @property
    def key(self) -> Hashable | None:
        """Equal for trees that trace alike. None if it holds an object that could have changed."""
        keys: list[Hashable] = [str(self.spec)]
        for leaf in self.leaves:
            if isinstance(leaf, _Holder) and (inner := leaf.attributes.key):
                keys.append((repr(type(leaf.shell)), inner))
            elif isinstance(leaf, _VALUES) or leaf is _ARRAY or inspect.isclass(leaf):
                keys.append(repr(leaf))
            else:
                return None
        return tuple(keys)


class _Holder(NamedTuple):
    """An object that has arrays among its attributes, as a KV cache or a dataclass has."""

    shell: object  # a copy whose attributes are all None
    attributes: Structure


_ARRAY = object()


def flatten(tree: object, within: tuple[int, ...] = ()) -> tuple[list[Any], Structure]:
    """`within` has the ids of the objects around the tree, to which it may refer."""
    arrays: list[Any] = []

    def emptied(leaf: object) -> object:
        if isinstance(leaf, _ARRAYS):
            arrays.append(leaf)
            return _ARRAY
        if isinstance(leaf, np.generic):
            return leaf.item()
        is_code = callable(leaf) or inspect.ismodule(leaf)
        if is_code or id(leaf) in within or not (own := attributes_of(leaf)):
            return leaf
        inner, attributes = flatten(own, (*within, id(leaf)))
        if not inner:
            return leaf
        arrays.extend(inner)
        return _Holder(_with_attributes(leaf, dict.fromkeys(own)), attributes)

    leaves, spec = pytree.tree_flatten(tree)
    return arrays, Structure(spec, tuple(map(emptied, leaves)))


def attributes_of(thing: object) -> dict[str, object]:
    """Those in its slots too."""
    slots = (name for kind in type(thing).__mro__ for name in vars(kind).get("__slots__", ()))
    named = {x: getattr(thing, x) for x in slots if not x.startswith("__") and hasattr(thing, x)}
    return {**getattr(thing, "__dict__", {}), **named}


def _with_attributes(thing: object, attributes: Mapping[str, object]) -> object:
    new = copy.copy(thing)
    for name, value in attributes.items():
        object.__setattr__(new, name, value)  # a frozen dataclass refuses its own
    return new


def flatten_tree(tree: object) -> tuple[list[object], Callable[[Sequence[object]], object]]:
    """The arrays as the machine takes them, and a function that rebuilds the tree from others."""
    arrays, structure = flatten(tree)
    return [to_array(x) if isinstance(x, torch.Tensor) else x for x in arrays], structure.filled
