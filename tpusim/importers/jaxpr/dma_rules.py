"""The rules of a Pallas kernel's DMAs and semaphores."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import numpy as np
from jax.tree_util import PyTreeDef

from tpusim import lang as tl
from tpusim.errors import Error
from tpusim.importers.jaxpr.ref_rules import sub_ref
from tpusim.importers.jaxpr.translator import Traits, rules, unsupported
from tpusim.importers.jaxpr.values import JaxValue
from tpusim.ir import Buffer
from tpusim.lang.copies import AsyncCopy

# The sizes in bytes of the copies traced so far, for each array of semaphores.
_STARTED: WeakKeyDictionary[Buffer, set[int]] = WeakKeyDictionary()


def _async_copy(operands: Sequence[JaxValue], tree: PyTreeDef) -> tuple[AsyncCopy, int]:
    """The copy, and its size in bytes."""
    source, target, semaphore, _, device = tree.unflatten(operands)
    _require_local(device)
    copy = AsyncCopy(sub_ref(source), sub_ref(target), sub_ref(semaphore))
    return copy, copy.target.type.size * copy.target.type.format.itemsize


def dma_start(*operands: JaxValue, tree: PyTreeDef, add: bool, **_: object) -> None:
    if add:
        raise unsupported("a copy that adds", "copy to scratch, and add from there")
    copy, size_bytes = _async_copy(operands, tree)
    copy.start()
    _STARTED.setdefault(copy.semaphore.buffer, set()).add(size_bytes)


def dma_wait(*operands: JaxValue, tree: PyTreeDef, **_: object) -> None:
    """Pallas' semaphores count bytes and the machine's count copies, so one wait may be several."""
    copy, wanted = _async_copy(operands, tree)
    sizes = _STARTED.get(copy.semaphore.buffer, {wanted})
    each = wanted if wanted in sizes else min(sizes)
    if each != wanted and (len(sizes) > 1 or wanted % each):
        raise unsupported(
            f"a wait for {wanted} bytes, among copies of {sorted(sizes)} bytes,",
            "wait for each copy with its own description",
        )
    for _copy in range(wanted // each):
        copy.wait()


def semaphore_signal(*operands: JaxValue, args_tree: PyTreeDef, **_: object) -> None:
    semaphore, transforms, amount, device, core = args_tree.unflatten(operands)
    _require_local(device)
    tl.semaphore_signal(sub_ref(semaphore, transforms), amount, core_index=core)


def semaphore_wait(*operands: JaxValue, args_tree: PyTreeDef, **_: object) -> None:
    semaphores, transforms, amount, decrements = args_tree.unflatten(operands)
    semaphore = sub_ref(semaphores, transforms)
    tl.semaphore_wait(semaphore, amount)
    tl.when(np.logical_not(decrements))(lambda: tl.semaphore_signal(semaphore, amount))


def _require_local(device: object) -> None:
    if device is not None:
        raise Error("a program runs on one chip, so it cannot reach a device_id; see tpusim.pod")


RULES = rules(
    Traits.KERNEL_ONLY | Traits.SIGNLESS, dma_start, dma_wait, semaphore_signal, semaphore_wait
)
