"""The rules of a Pallas kernel's refs: memory spaces, allocation, loads and stores."""

import math
from collections.abc import Sequence

import numpy as np
from jax.core import ShapedArray
from jax.experimental import pallas as pl
from jax.extend.core import Jaxpr
from jax.tree_util import PyTreeDef

from tpusim import lang as tl
from tpusim.importers.jaxpr.jax_internals import (
    AbstractRef,
    BitcastTransform,
    NDIndexer,
    ReshapeTransform,
    Transform,
    TransposeTransform,
    debug_checks_enabled,
)
from tpusim.importers.jaxpr.refusals import unsupported
from tpusim.importers.jaxpr.translator import Traits, Translator, rules
from tpusim.importers.jaxpr.values import JaxValue, Key, format_for, is_key, reshaped
from tpusim.ir import Buffer, Shape, ops
from tpusim.ir.builder import emit
from tpusim.ir.divisibility import hint_multiple
from tpusim.lang.operands import checked
from tpusim.lang.refs import along_lanes
from tpusim.lang.specs import MemorySpace, Scratch
from tpusim.numerics import alu
from tpusim.numerics.formats import UINT32
from tpusim.trace.data_movement import transpose
from tpusim.trace.numpy.arithmetic import where
from tpusim.trace.promotion import as_array
from tpusim.trace.tracer import Array

_SPACES = {
    **dict.fromkeys(("None", "default", "vmem"), tl.VMEM),
    **dict.fromkeys(("smem", "index", "key"), tl.SMEM),
    **dict.fromkeys(("any", "hbm"), tl.HBM),
    "cmem": tl.CMEM,
}
_SPACE_CAST = "memoryspacecast"  # it only states where the ref already is
_SEMAPHORES = {"dma_sem": tl.SemaphoreType.DMA, "semaphore": tl.SemaphoreType.REGULAR}


def space_of(aval: AbstractRef) -> MemorySpace:
    if (name := str(aval.memory_space)) not in _SPACES:
        raise unsupported(f"an operand in the memory space {name}", "use VMEM, SMEM or HBM")
    return _SPACES[name]


def stored_type(aval: ShapedArray | Array) -> Shape:
    """Memory has at least one dimension, and the words of keys are a last one."""
    if is_key(aval.dtype):
        return Shape((*aval.shape, len(Key._fields)), UINT32)
    return Shape(aval.shape or 1, format_for(aval))


def scratch_for(aval: AbstractRef) -> Scratch:
    if aval.dtype.name in _SEMAPHORES:
        return _SEMAPHORES[aval.dtype.name](aval.shape)
    kind = stored_type(aval)
    space = tl.SMEM if is_key(aval.dtype) and space_of(aval) is tl.VMEM else space_of(aval)
    return space(kind.shape, kind.format)


def as_declared(ref: tl.Ref, aval: AbstractRef) -> tl.Ref:
    """The ref with the shape that JAX declares: `stored_type` gave a scalar one dimension."""
    return ref.at[..., 0] if ref.ndim > len(aval.shape) and not is_key(aval.dtype) else ref


def allocate(name: str, scratch: Scratch) -> tl.Ref:
    return tl.Ref(checked(Buffer(name, scratch.type, scratch.space, "scratch")))


def run_scoped(
    *operands: JaxValue, jaxpr: Jaxpr, translator: Translator, collective_axes: object, **_: object
) -> list[JaxValue]:
    """Each core has buffers of its own, at the same addresses, so all are collective."""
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


def transformed(ref: tl.Ref, transforms: Sequence[Transform]) -> tl.Ref:
    for transform in transforms:
        if isinstance(transform, NDIndexer):
            ref = ref.at[tuple(map(_item, transform.indices, ref.shape))]
        elif isinstance(transform, ReshapeTransform):
            ref = ref.reshape(transform.shape)
        elif isinstance(transform, BitcastTransform):
            ref = ref.bitcast(format_for(transform))
        elif (name := type(transform).__name__.removesuffix("Transform").lower()) != _SPACE_CAST:
            raise unsupported(f"this {name} of a ref", f"load the value, and {name} that")
    return ref


def _item(index: pl.Slice | Array | int, length: int) -> object:
    if isinstance(index, pl.Slice):
        size = as_array(index.size)
        reach = ((size.value.constant or 1) - 1) * index.stride + 1
        first = as_array(index.start).value.constant or 0
        if isinstance(index.size, Array) and first + reach > length:  # perhaps into the padding
            size = _hidden(size)
        return tl.ds(_checked_later(index.start, length - reach), size, index.stride)
    if np.ndim(index):
        raise unsupported("indexing a ref with an array", "load one row at a time, in a loop")
    return _checked_later(index, length - 1)


def _checked_later(start: Array | int, most: int) -> Array | int:
    """A constant that is out of bounds may be in code that never runs, so hide its value."""
    value = as_array(start).value
    if value.constant is None or 0 <= value.constant <= most:
        return start
    return _hidden(start)


def _hidden(scalar: Array | int) -> Array:
    """A constant as a run-time value. Mosaic still sees what it is a multiple of."""
    if (value := as_array(scalar).value).constant is None:
        return Array(value)
    copy = emit(ops.Alu((value,), function=alu.function("copy"), format=value.type.format))
    hint_multiple(copy, math.gcd(value.constant, 1 << 32))
    return Array(copy)


def _part(ref: tl.Ref, transforms: Sequence[Transform]) -> tuple[tl.Ref, slice]:
    """What a load or a store spans, and which of its lanes it takes."""
    if transforms and isinstance(last := transforms[-1], NDIndexer) and last.indices:
        *leading, lanes = last.indices
        if isinstance(lanes, pl.Slice) and lanes.stride > 1:
            span = tl.ds(lanes.start, (lanes.size - 1) * lanes.stride + 1)
            outer = transformed(ref, transforms[:-1])
            return outer.at[(*map(_item, leading, outer.shape), span)], slice(
                None, None, lanes.stride
            )
    return transformed(ref, transforms), slice(None)


def get(ref: tl.Ref, *indices: Array, tree: PyTreeDef, out: ShapedArray, **_: object) -> JaxValue:
    transforms = tree.unflatten(indices)
    if is_key(out.dtype):
        return Key(*(load(word, ()) for word in _words(ref, transforms)))
    return load(ref, transforms)


def _words(keys: tl.Ref, transforms: Sequence[Transform]) -> Key[tl.Ref]:
    part = transformed(keys, transforms)
    return Key(part.at[..., 0], part.at[..., 1])


def load(ref: tl.Ref, transforms: Sequence[Transform]) -> Array:
    if transforms and isinstance(last := transforms[-1], ReshapeTransform):  # of any part
        return reshaped(load(ref, transforms[:-1]), last.shape)
    if transforms and isinstance(last := transforms[-1], TransposeTransform):
        return transpose(load(ref, transforms[:-1]), last.permutation)
    if transforms and isinstance(last := transforms[-1], NDIndexer) and _repeats(last):
        outer = transformed(ref, transforms[:-1])
        return outer[tuple(map(_item, last.indices, outer.shape))]
    part, lanes = _part(ref, transforms)
    return part[..., lanes] if lanes.step else reshaped(along_lanes(part)[...], part.shape)


def _repeats(indexer: NDIndexer) -> bool:
    return any(isinstance(index, pl.Slice) and index.stride == 0 for index in indexer.indices)


def store(ref: tl.Ref, transforms: Sequence[Transform], value: Array) -> None:
    part, lanes = _part(ref, transforms)
    if lanes.step:
        part[..., lanes] = value
    else:
        target = along_lanes(part)
        target[...] = reshaped(value, target.shape)


def _swap(
    ref: tl.Ref, transforms: Sequence[Transform], value: Array | Key[Array], mask: Array | None
) -> JaxValue:
    """The compiler drops the load, unless its result is used."""
    if isinstance(value, Key):
        pairs = zip(_words(ref, transforms), value, strict=True)
        return Key(*(_swap_words(word, (), new, mask) for word, new in pairs))
    return _swap_words(ref, transforms, value, mask)


def _swap_words(
    ref: tl.Ref, transforms: Sequence[Transform], value: Array, mask: Array | None
) -> Array:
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


def check(*operands: Array, err_tree: PyTreeDef, debug: bool, **_: object) -> None:
    """`pl.debug_check`, which does nothing unless Pallas' debug checks are on."""
    if not debug:
        raise unsupported("checkify.check in a kernel", "use pl.debug_check")
    error = err_tree.unflatten(operands)
    for kind, failed in error._pred.items() if debug_checks_enabled() else ():
        (tree,) = error._metadata.values()
        tl.debug_check(~failed, tree.unflatten(error._payload[kind]).fmt_string)


RULES = rules(
    Traits.KERNEL_ONLY,
    *(get, addupdate, masked_load, run_scoped, debug_print, check),
    swap=lambda ref, value, *indices, tree, **_: _swap(ref, tree.unflatten(indices), value, None),
    masked_swap=lambda *operands, args_tree, **_: _swap(*args_tree.unflatten(operands)),
)
