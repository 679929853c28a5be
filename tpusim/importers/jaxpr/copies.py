"""A Pallas kernel's own DMAs and semaphores."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from tpusim import lang as tl
from tpusim.errors import Error
from tpusim.importers.jaxpr.interpreter import KERNEL_RULES, SIGN_BLIND, unsupported
from tpusim.importers.jaxpr.refs import part
from tpusim.ir.graph import Buffer
from tpusim.ir.types import Shape
from tpusim.lang.copies import AsyncCopy

# The sizes in bytes of the copies traced so far, for each array of semaphores.
_STARTED: WeakKeyDictionary[Buffer, set[int]] = WeakKeyDictionary()


def _described(operands: Sequence[Any], tree: Any) -> AsyncCopy:
    source, target, semaphore, _, device = tree.unflatten(operands)
    _require_local(device)
    return AsyncCopy(part(source), part(target), part(semaphore))


def _size_bytes(kind: Shape) -> int:
    return kind.size * kind.format.itemsize


def dma_start(*operands: Any, tree: Any, add: bool, **_: Any) -> None:
    if add:
        raise unsupported("a copy that adds", "copy to scratch, and add from there")
    copy = _described(operands, tree)
    copy.start()
    _STARTED.setdefault(copy.semaphore.buffer, set()).add(_size_bytes(copy.target.type))


def dma_wait(*operands: Any, tree: Any, **_: Any) -> None:
    """Pallas waits for bytes and the machine for copies, so one wait may stand for several."""
    copy = _described(operands, tree)
    wanted = _size_bytes(copy.target.type)
    sizes = _STARTED.get(copy.semaphore.buffer, {wanted})
    each = wanted if wanted in sizes else min(sizes)
    if each != wanted and (len(sizes) > 1 or wanted % each):
        raise unsupported(
            f"a wait for {wanted} bytes, among copies of {sorted(sizes)} bytes,",
            "wait for each copy with its own description",
        )
    for _copy in range(wanted // each):
        copy.wait()


def semaphore_signal(*operands: Any, args_tree: Any, **_: Any) -> None:
    semaphore, transforms, amount, device, core = args_tree.unflatten(operands)
    _require_local(device)
    tl.semaphore_signal(part(semaphore, transforms), amount, core_index=core)


def semaphore_wait(*operands: Any, args_tree: Any, **_: Any) -> None:
    semaphores, transforms, amount, decrements = args_tree.unflatten(operands)
    semaphore = part(semaphores, transforms)
    tl.semaphore_wait(semaphore, amount)
    tl.when(np.logical_not(decrements))(lambda: tl.semaphore_signal(semaphore, amount))


def _require_local(device: Any) -> None:
    if device is not None:
        raise Error("a program runs on one chip, so it cannot reach a device_id; see tpusim.pod")


_RULES: dict[str, Any] = {
    rule.__name__: rule for rule in (dma_start, dma_wait, semaphore_signal, semaphore_wait)
}
KERNEL_RULES.update(_RULES)
SIGN_BLIND.update(_RULES)
