"""The rules of a Pallas kernel's refs: memory spaces, allocation, loads and stores."""

from collections.abc import Sequence

import numpy as np
from jax.core import ShapedArray
from jax.experimental import pallas as pl
from jax.extend.core import Jaxpr
from jax.tree_util import PyTreeDef

from tpusim import lang as tl
from tpusim.importers.jaxpr.jax_internals import (
    AbstractRef,
    NDIndexer,
    ReshapeTransform,
    Transform,
    TransformedRef,
    TransposeTransform,
)
from tpusim.importers.jaxpr.translator import Traits, Translator, rules, unsupported
from tpusim.importers.jaxpr.values import JaxValue, Key, format_for, reshaped
from tpusim.ir import Buffer, Shape, Space
from tpusim.lang.operands import checked
from tpusim.lang.refs import with_lanes
from tpusim.lang.specs import MemorySpace, Scratch
from tpusim.trace.data_movement import along, getitem, transpose
from tpusim.trace.numpy.arithmetic import where
from tpusim.trace.tracer import Array

_SPACES = {
    **dict.fromkeys(("None", "default", "vmem"), tl.VMEM),
    **dict.fromkeys(("smem", "index"), tl.SMEM),
    **dict.fromkeys(("any", "hbm"), tl.HBM),
    "cmem": tl.CMEM,
}
_SEMAPHORES = {"dma_sem": tl.SemaphoreType.DMA, "semaphore": tl.SemaphoreType.REGULAR}


def space_of(aval: AbstractRef) -> MemorySpace:
    if (name := str(aval.memory_space)) not in _SPACES:
        raise unsupported(f"an operand in the memory space {name}", "use VMEM, SMEM or HBM")
    return _SPACES[name]


def stored_type(aval: ShapedArray | Array, space: MemorySpace) -> Shape:
    """Memory has at least one dimension, and SMEM holds 32-bit words."""
    fmt = format_for(aval)
    return Shape(aval.shape or 1, fmt.wide if space is tl.SMEM else fmt)


def scratch_for(aval: AbstractRef) -> Scratch:
    if aval.dtype.name in _SEMAPHORES:
        return _SEMAPHORES[aval.dtype.name](aval.shape)
    kind = stored_type(aval, space := space_of(aval))
    return space(kind.shape, kind.format)


def as_declared(ref: tl.Ref, aval: AbstractRef) -> tl.Ref:
    """The ref with the shape that JAX declares: `stored_type` gave a scalar one dimension."""
    return ref.at[..., 0] if ref.ndim > len(aval.shape) else ref


def allocate(name: str, scratch: Scratch) -> tl.Ref:
    return tl.Ref(checked(Buffer(name, scratch.type, scratch.space, "scratch")))


def run_scoped(
    *operands: JaxValue, jaxpr: Jaxpr, translator: Translator, **_: object
) -> list[JaxValue]:
    avals = [variable.aval for variable in jaxpr.invars]
    refs = map(allocate, ref_names(jaxpr), map(scratch_for, avals))
    return translator.run(jaxpr, [*operands, *map(as_declared, refs, avals)])


def ref_names(jaxpr: Jaxpr) -> list[str]:
    """The names that a body gives its refs, made into distinct identifiers."""
    given, names = jaxpr.debug_info.arg_names or (), list[str]()
    for number in range(len(jaxpr.invars)):
        text = given[number] if len(given) == len(jaxpr.invars) else ""
        name = "_".join("".join(c if c.isalnum() else " " for c in text).split())
        names.append(name if name.isidentifier() and name not in names else f"ref_{number}_")
    return names


def _apply_indexers(ref: tl.Ref, transforms: Sequence[Transform]) -> tuple[tl.Ref, list[int]]:
    """The contiguous part of a ref that the indexers span, and the stride along each axis."""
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


def _item(index: pl.Slice | Array | int) -> object:
    if isinstance(index, pl.Slice):
        size = index.size.value.constant if isinstance(index.size, Array) else index.size
        if size is None:
            raise unsupported("a slice whose size is traced", "take the most, and mask it")
        return tl.ds(index.start, int((size - 1) * index.stride + 1))
    if np.ndim(index):
        raise unsupported("indexing a ref with an array", "load one row at a time, in a loop")
    return index


def sub_ref(ref: TransformedRef | tl.Ref, transforms: Sequence[Transform] = ()) -> tl.Ref:
    """The source or the target of a copy, or a semaphore. It cannot be strided."""
    if isinstance(ref, TransformedRef):
        if ref.multiref:
            raise unsupported("pl.select_ref", "choose between the refs with pl.when")
        ref, transforms = ref.ref, ref.transforms
    found, strides = _apply_indexers(ref, transforms)
    if max(strides, default=1) > 1:
        raise unsupported("a copy with a stride", "copy the whole span, or each row")
    return found


def get(
    ref: tl.Ref | Key[tl.Ref], *indices: Array, tree: PyTreeDef, **_: object
) -> Array | Key[Array]:
    transforms = tree.unflatten(indices)
    if isinstance(ref, Key):
        return Key(load(ref.high, transforms), load(ref.low, transforms))
    return load(ref, transforms)


def load(ref: tl.Ref, transforms: Sequence[Transform]) -> Array:
    if transforms and isinstance(last := transforms[-1], ReshapeTransform):
        return reshaped(load(ref, transforms[:-1]), last.shape)
    if transforms and isinstance(last := transforms[-1], TransposeTransform):
        return transpose(load(ref, transforms[:-1]), last.permutation)
    ref, strides = _apply_indexers(ref, transforms)
    # With the lanes kept, loading or storing a column needs no transpose.
    block = reshaped(tl.Ref(ref.buffer, with_lanes(ref.window))[...], ref.shape)
    if max(strides, default=1) == 1:
        return block
    return getitem(block, tuple(slice(None, None, stride) for stride in strides))


def store(ref: tl.Ref, transforms: Sequence[Transform], value: Array) -> None:
    if ref.buffer.space is Space.SMEM:
        value = value.astype(ref.dtype)
    _store_strided(*_apply_indexers(ref, transforms), value)


def _store_strided(ref: tl.Ref, strides: list[int], value: Array) -> None:
    axis = next((axis for axis, stride in enumerate(strides) if stride > 1), None)
    if axis is None:
        target = tl.Ref(ref.buffer, with_lanes(ref.window))
        target[...] = reshaped(value, target.shape)
        return
    rest = [*strides[:axis], 1, *strides[axis + 1 :]]
    for row in range(value.shape[axis]):
        place = (*[slice(None)] * axis, tl.ds(row * strides[axis], 1))
        _store_strided(ref.at[place], rest, along(value, axis, slice(row, row + 1)))


def _swap(ref: tl.Ref, transforms: Sequence[Transform], value: Array, mask: Array | None) -> Array:
    """The compiler drops the load, unless its result is used."""
    old = load(ref, transforms)
    store(ref, transforms, value if mask is None else where(mask, value, old))
    return old


def addupdate(ref: tl.Ref, value: Array, *indices: Array, tree: PyTreeDef, **_: object) -> None:
    transforms = tree.unflatten(indices)
    store(ref, transforms, load(ref, transforms) + value)


def masked_load(*operands: JaxValue, args_tree: PyTreeDef, **_: object) -> Array:
    ref, transforms, mask, other = args_tree.unflatten(operands)
    loaded = load(ref, transforms)
    return loaded if mask is None else where(mask, loaded, 0 if other is None else other)


def debug_print(
    *operands: Array, fmt: str, in_tree: PyTreeDef, static_args: Sequence[object], **_: object
) -> None:
    if static_args or in_tree.unflatten(operands)[1]:
        raise unsupported("printing keywords or constants", "put them in the text")
    tl.debug_print(fmt, *operands)


RULES = rules(Traits.KERNEL_ONLY, debug_print) | rules(
    Traits.KERNEL_ONLY | Traits.SIGNLESS,
    *(get, addupdate, masked_load, run_scoped),
    swap=lambda ref, value, *indices, tree, **_: _swap(ref, tree.unflatten(indices), value, None),
    masked_swap=lambda *operands, args_tree, **_: _swap(*args_tree.unflatten(operands)),
)
