"""A Pallas kernel's memory: its spaces, and the loads and stores of its refs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from jax._src.state.indexing import NDIndexer
from jax._src.state.types import ReshapeTransform, TransformedRef, TransposeTransform
from jax.experimental import pallas as pl

from tpusim import lang as tl
from tpusim.importers.jaxpr.interpreter import KERNEL_RULES, SIGN_BLIND, unsupported, walk
from tpusim.importers.jaxpr.values import Key, format_for, reshaped
from tpusim.ir.graph import Buffer, Space
from tpusim.ir.types import Shape
from tpusim.lang.operands import checked
from tpusim.lang.specs import MemorySpace, Scratch
from tpusim.trace.data_movement import along, getitem, transpose

_SPACES = {
    **dict.fromkeys(("None", "default", "vmem"), tl.VMEM),
    **dict.fromkeys(("smem", "index"), tl.SMEM),
    **dict.fromkeys(("any", "hbm"), tl.HBM),
    "cmem": tl.CMEM,
}
_SEMAPHORES = {"dma_sem": tl.SemaphoreType.DMA, "semaphore": tl.SemaphoreType.REGULAR}


def space_of(aval: Any) -> MemorySpace:
    if (name := str(aval.memory_space)) not in _SPACES:
        raise unsupported(f"an operand in the memory space {name}", "use VMEM, SMEM or HBM")
    return _SPACES[name]


def stored_type(aval: Any, space: MemorySpace) -> Shape:
    """Memory has at least one dimension, and SMEM holds 32-bit words."""
    fmt = format_for(aval.dtype)
    return Shape(aval.shape or 1, fmt.wide if space is tl.SMEM else fmt)


def scratch_for(aval: Any) -> Scratch:
    if aval.dtype.name in _SEMAPHORES:
        return _SEMAPHORES[aval.dtype.name](aval.shape)
    kind = stored_type(aval, space := space_of(aval))
    return space(kind.shape, kind.format)


def as_declared(ref: tl.Ref, aval: Any) -> tl.Ref:
    """Without the last dimension, where only the machine needs one."""
    return ref.at[..., 0] if ref.ndim > len(aval.shape) else ref


def allocate(name: str, scratch: Scratch) -> tl.Ref:
    return tl.Ref(checked(Buffer(name, scratch.type, scratch.space, "scratch")))


def run_scoped(*operands: Any, jaxpr: Any, **_: Any) -> list[Any]:
    avals = [variable.aval for variable in jaxpr.invars]
    refs = map(allocate, ref_names(jaxpr), map(scratch_for, avals))
    return walk(jaxpr, [*operands, *map(as_declared, refs, avals)])


def ref_names(jaxpr: Any) -> list[str]:
    """The names that a body gives its refs, made into distinct identifiers."""
    given, names = jaxpr.debug_info.arg_names or (), list[str]()
    for number in range(len(jaxpr.invars)):
        text = given[number] if len(given) == len(jaxpr.invars) else ""
        name = "_".join("".join(c if c.isalnum() else " " for c in text).split())
        names.append(name if name.isidentifier() and name not in names else f"ref_{number}_")
    return names


def _narrowed(ref: tl.Ref, transforms: Sequence[Any]) -> tuple[tl.Ref, list[int]]:
    """The part of a ref that indexers span, and the stride that is left along each of its axes."""
    strides = [1] * ref.ndim
    for transform in transforms:
        if not isinstance(transform, NDIndexer):
            name = type(transform).__name__.removesuffix("Transform").lower()
            raise unsupported(f"this {name} of a ref", f"load the value, and {name} that")
        if max(strides, default=1) > 1:
            raise unsupported("indexing a strided part of a ref", "give all the indices at once")
        ref = ref.at[tuple(map(_item, transform.indices))]
        strides = [item.stride for item in transform.indices if isinstance(item, pl.Slice)]
    return ref, strides


def _item(index: Any) -> Any:
    if isinstance(index, pl.Slice):
        return tl.ds(index.start, _span(index))
    if np.ndim(index):
        raise unsupported("indexing a ref with an array", "load one row at a time, in a loop")
    return index


def _span(index: Any) -> int:
    size = index.size.value.constant if isinstance(index.size, tl.Array) else index.size
    if size is None:
        raise unsupported("a slice whose size is traced", "take the most, and mask it")
    return int((size - 1) * index.stride + 1)


def part(ref: Any, transforms: Sequence[Any] = ()) -> tl.Ref:
    """An end of a copy, or a semaphore."""
    if isinstance(ref, TransformedRef):
        if ref.multiref:
            raise unsupported("pl.select_ref", "choose between the refs with pl.when")
        ref, transforms = ref.ref, ref.transforms
    found, strides = _narrowed(ref, transforms)
    if max(strides, default=1) > 1:
        raise unsupported("a copy with a stride", "copy the whole span, or each row")
    return found


def get(ref: tl.Ref | Key, *indices: Any, tree: Any, **_: Any) -> tl.Array | Key:
    transforms = tree.unflatten(indices)
    if isinstance(ref, Key):
        return Key(load(ref.high, transforms), load(ref.low, transforms))
    return load(ref, transforms)


def load(ref: tl.Ref, transforms: Sequence[Any]) -> tl.Array:
    if transforms and isinstance(last := transforms[-1], ReshapeTransform):
        return reshaped(load(ref, transforms[:-1]), last.shape)
    if transforms and isinstance(last := transforms[-1], TransposeTransform):
        return transpose(load(ref, transforms[:-1]), last.permutation)
    ref, strides = _narrowed(ref, transforms)
    block = reshaped(_with_lanes(ref)[...], ref.shape)
    if max(strides, default=1) == 1:
        return block
    return getitem(block, tuple(slice(None, None, stride) for stride in strides))


def store(ref: tl.Ref, transforms: Sequence[Any], value: Any) -> None:
    if ref.buffer.space is Space.SMEM:
        value = value.astype(ref.dtype)
    _store_strided(*_narrowed(ref, transforms), value)


def _store_strided(ref: tl.Ref, strides: list[int], value: tl.Array) -> None:
    axis = next((axis for axis, stride in enumerate(strides) if stride > 1), None)
    if axis is None:
        _with_lanes(ref)[...] = reshaped(value, _with_lanes(ref).shape)
        return
    rest = [*strides[:axis], 1, *strides[axis + 1 :]]
    for row in range(value.shape[axis]):
        place = (*[slice(None)] * axis, tl.ds(row * strides[axis], 1))
        _store_strided(ref.at[place], rest, along(value, axis, slice(row, row + 1)))


def _with_lanes(ref: tl.Ref) -> tl.Ref:
    """A column as it lies in memory, so that it need not become a row on its way."""
    window, last = ref.window, ref.buffer.type.ndim - 1
    if not window.kept or last in window.kept:
        return ref
    return tl.Ref(ref.buffer, replace(window, kept=(*window.kept, last)))


def swap(ref: tl.Ref, value: tl.Array, *indices: Any, tree: Any, **_: Any) -> Any:
    """The load is dropped by the compiler, unless its result is used."""
    old = load(ref, transforms := tree.unflatten(indices))
    store(ref, transforms, value)
    return old


def add_update(ref: tl.Ref, value: tl.Array, *indices: Any, tree: Any, **_: Any) -> None:
    transforms = tree.unflatten(indices)
    store(ref, transforms, load(ref, transforms) + value)


def masked_load(*operands: Any, args_tree: Any, **_: Any) -> Any:
    ref, transforms, mask, other = args_tree.unflatten(operands)
    loaded = load(ref, transforms)
    return loaded if mask is None else np.where(mask, loaded, 0 if other is None else other)


def masked_swap(*operands: Any, args_tree: Any, **_: Any) -> Any:
    ref, transforms, value, mask = args_tree.unflatten(operands)
    old = load(ref, transforms)
    store(ref, transforms, value if mask is None else np.where(mask, value, old))
    return old


def debug_print(*operands: Any, fmt: str, in_tree: Any, static_args: Any, **_: Any) -> None:
    if static_args or in_tree.unflatten(operands)[1]:
        raise unsupported("printing keywords or constants", "put them in the text")
    tl.debug_print(fmt, *operands)


_RULES = dict(
    {rule.__name__: rule for rule in (swap, masked_load, masked_swap, run_scoped, debug_print)},
    get=get,
    addupdate=add_update,
)
KERNEL_RULES.update(_RULES)
SIGN_BLIND.update(_RULES.keys() - {"debug_print"})
