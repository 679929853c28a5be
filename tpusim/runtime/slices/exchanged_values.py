"""What each member of a collective receives: its elements, and the garbage among them."""

from collections.abc import Sequence

import numpy as np

from tpusim.engines.garbage_causes import Cause
from tpusim.engines.shadows import Shadow
from tpusim.ir import ops
from tpusim.memory.poison import FIRST_INHERITED, FIRST_TAGGED
from tpusim.numerics.formats import HostArray
from tpusim.runtime.exchanges import Exchange
from tpusim.runtime.garbage import Garbage


def deliver(op: ops.Collective, members: Sequence[Exchange]) -> None:
    """Replace what each member has sent with what it receives."""
    sent = [x.array for x in members if x.array is not None]
    if len(sent) < len(members):
        for member in members:
            member.array = member.garbage = None
        return
    garbage = _exchanged_garbage(op, [x.garbage for x in members])
    for member, array, own in zip(members, op.exchange(sent), garbage, strict=True):
        member.array, member.garbage = _shared(array), own


def _shared(array: HostArray) -> HostArray:
    """Several chips may hold this one array, so none may update it in place."""
    array = np.asarray(array, order="C")
    array.flags.writeable = False
    return array


def _exchanged_garbage(op: ops.Collective, sent: Sequence[Garbage | None]) -> list[Garbage | None]:
    """Each chip has its own codes, so they are numbered afresh, with bugs highest, which win."""
    if not any(sent):
        return list(sent)
    found = dict.fromkeys(cause for x in sent if x for cause in x.causes.values())
    ranked = sorted(found, key=lambda cause: cause.kind.is_bug)
    # Past so many causes at once, one stands for several.
    codes = {x: min(FIRST_INHERITED + n, FIRST_TAGGED - 1) for n, x in enumerate(ranked)}
    kind = op.operands[0].type
    arrays = [
        x.recoded(codes.__getitem__).shadow.codes if x else np.zeros(kind.size, np.uint8)
        for x in sent
    ]
    arrays = [x.reshape(kind.shape) for x in arrays]
    if not op.fold:
        received = op.exchange(arrays)
    elif op.split is None:
        received = [np.max(arrays, axis=0)] * len(sent)
    else:
        received = np.split(np.max(arrays, axis=0), len(sent), op.split)
    return [_garbage_in(x, {code: cause for cause, code in codes.items()}) for x in received]


def _garbage_in(codes: HostArray, causes: dict[int, Cause]) -> Garbage | None:
    if not codes.any():
        return None
    shadow = Shadow(codes.size)
    shadow.codes_to_write()[:] = codes.ravel()
    return Garbage(shadow, {code: causes[code] for code in np.unique(codes).tolist() if code})
