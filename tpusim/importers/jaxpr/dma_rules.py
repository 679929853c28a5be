"""The rules of a Pallas kernel's DMAs and semaphores."""

import math
from collections.abc import Callable, Hashable
from functools import partial
from typing import TypeAlias

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from tpusim import lang as tl
from tpusim.importers.jaxpr.jax_internals import TransformedRef
from tpusim.importers.jaxpr.mesh_rules import GRID_AXES
from tpusim.importers.jaxpr.ref_rules import allocate, transformed
from tpusim.importers.jaxpr.refusals import unsupported
from tpusim.importers.jaxpr.shardings import axis_label
from tpusim.importers.jaxpr.translator import Traits, rules
from tpusim.importers.jaxpr.values import JaxValue
from tpusim.ir import Space
from tpusim.ir.builder import active
from tpusim.lang.bounds import holding
from tpusim.lang.copies import RemoteCopy, barrier, start_copy, wait_for_bytes
from tpusim.lang.devices import DeviceId
from tpusim.trace.context import MESH_AXES
from tpusim.trace.promotion import as_array
from tpusim.trace.tracer import Array

AnyRef: TypeAlias = TransformedRef | tl.Ref


def dma_start(*operands: JaxValue, tree: PyTreeDef, add: bool, **_: object) -> None:
    if add:
        raise unsupported("a copy that adds", "copy to scratch, and add from there")
    source, target, semaphore, sent, device = tree.unflatten(operands)
    if sent is None:
        return with_refs(_start, source, target, semaphore)
    return with_refs(partial(_start_remote, *_destination(device)), source, target, sent, semaphore)


def dma_wait(*operands: JaxValue, tree: PyTreeDef, **_: object) -> None:
    """JAX has put the end whose size counts second, and that end's semaphore third."""
    with_refs(_wait, *tree.unflatten(operands)[1:3])


def _start(source: tl.Ref, target: tl.Ref, semaphore: tl.Ref) -> None:
    """No DMA outlives its kernel here, so one whose semaphore does is finished at once."""
    if _is_passed(semaphore):
        return tl.sync_copy(source, target)
    return start_copy(source, target, semaphore)


def _start_remote(
    chip: DeviceId | None, core: Array | None, source: tl.Ref, target: tl.Ref, *semaphores: tl.Ref
) -> None:
    """Only a kernel's own DMA semaphore can follow a copy here. With any other the copy is finished
    at once, as is the one that it describes for this chip to receive."""
    stand_in = partial(allocate, "(remote copy)", tl.SemaphoreType.DMA(()))
    sent, received = (
        x if x.buffer.space is Space.DMA_SEMAPHORE else stand_in() for x in semaphores
    )
    copy = RemoteCopy(source, target, sent, received, core, chip)
    copy.start()
    for semaphore, wait in zip(semaphores, (copy.wait_send, copy.wait_recv), strict=True):
        if semaphore.buffer.space is not Space.DMA_SEMAPHORE:
            wait()
        if semaphore.buffer.space is Space.SEMAPHORE:  # a regular one counts copies, not bytes
            tl.semaphore_signal(semaphore)


def _wait(part: tl.Ref, semaphore: tl.Ref) -> None:
    if not _is_passed(semaphore):
        wait_for_bytes(part, semaphore)


def _is_passed(semaphore: tl.Ref) -> bool:
    return semaphore.buffer.space is Space.HBM


def with_refs(use: Callable[..., None], *refs: AnyRef) -> None:
    """Call `use` on plain refs, in a branch for each one that a `select_ref` may choose."""
    if not refs:
        return use()
    first, *rest = refs
    return _with_ref(first, lambda ref: with_refs(partial(use, ref), *rest))


def _with_ref(ref: AnyRef, use: Callable[[tl.Ref], None]) -> None:
    if not isinstance(ref, TransformedRef):
        return use(ref)
    if not ref.multiref:
        return _with_ref(ref.ref, lambda inner: use(transformed(inner, ref.transforms)))
    select, *transforms = ref.transforms
    last = len(ref.ref) - 1  # which any index that is out of range chooses
    index = np.where(as_array(select.idx) < 0, last, np.minimum(select.idx, last))
    for number, option in enumerate(ref.ref):
        choice = partial(_with_ref, option, lambda inner: use(transformed(inner, transforms)))
        tl.when(index == number)(choice)
    return None


def semaphore_signal(*operands: JaxValue, args_tree: PyTreeDef, **_: object) -> None:
    semaphore, transforms, amount, device, core = args_tree.unflatten(operands)
    chip, named = _destination(device)
    core = named if core is None else core
    tl.semaphore_signal(transformed(semaphore, transforms), amount, device_id=chip, core_index=core)


def semaphore_wait(
    *operands: JaxValue, args_tree: PyTreeDef, decrement: bool = True, **_: object
) -> None:
    semaphores, transforms, amount, *traced = args_tree.unflatten(operands)
    decrements = traced[0] if traced else decrement  # an operand in the oldest release
    semaphore = transformed(semaphores, transforms)
    tl.semaphore_wait(semaphore, amount)
    tl.when(np.logical_not(decrements))(lambda: tl.semaphore_signal(semaphore, amount))


def semaphore_read(*operands: JaxValue, args_tree: PyTreeDef, **_: object) -> Array:
    if _is_passed(semaphore := transformed(*args_tree.unflatten(operands))):
        raise unsupported(
            "semaphore_read, with a semaphore that passes between kernels,", "make it scratch"
        )
    return tl.semaphore_read(semaphore)


def _destination(device: object) -> tuple[DeviceId | None, Array | None]:
    """The chip and the core that a `device_id` names. What it leaves out is the sender's own.

    A logical id is a number in the mesh's row-major order, which is also what a lone index means
    on a mesh of one axis, so the id's type need not be read.
    """
    core = None
    if isinstance(device, dict):
        names = {*GRID_AXES.get(), *((name,) for name in GRID_AXES.get())}
        core = next((index for axis, index in device.items() if axis in names), None)
        device = {_labels(axis): index for axis, index in device.items() if axis not in names}
    indices = jax.tree.leaves(device)
    if indices and math.prod(MESH_AXES.get({}).values()) > 1:
        return device if isinstance(device, dict | Array) else tuple(indices), core
    problem = (
        "this kernel runs on one chip, so it cannot reach another device_id; "
        "call it in a shard_map over several devices"
    )
    for index in indices:
        for check in holding(as_array(index) == 0, problem):
            active().add(check)
    return None, core


def _labels(axis: Hashable) -> tuple[str, ...]:
    return tuple(map(axis_label, axis if isinstance(axis, tuple) else [axis]))


RULES = rules(
    Traits.KERNEL_ONLY,
    *(dma_start, dma_wait, semaphore_signal, semaphore_wait, semaphore_read),
    get_barrier_semaphore=lambda tag=None, **_: tl.Ref(barrier(tag)).at[0],
    delay=lambda nanoseconds, **_: tl.delay(nanoseconds),
)
