"""The flags of a window that follow from its op alone."""

from tpusim.compiler.vliw.addresses import moving_starts
from tpusim.ir import Op, Space, ops
from tpusim.lang.copies import BARRIER
from tpusim.memory import windows


def access_flags(op: Op, side: int) -> int:
    window, copies = op.windows[side], isinstance(op, ops.DmaStart)
    space, manual = window.buffer.space, not isinstance(op, ops.DmaStart) or bool(op.manual)
    is_fence = isinstance(op, ops.DmaStart) and bool(op.fence)
    writes = side == 1 and not is_fence if copies else isinstance(op, ops.Store)
    # A DMA takes a reshaped buffer's rows as they come.
    is_folded = window.seen.type.shape[-1] != window.buffer.type.shape[-1]
    in_vregs = not is_folded if copies else bool(window.kept and moving_starts(window)[1])
    shared_write = manual and writes and space in (Space.HBM, Space.CMEM) and not is_folded
    conditions = {
        windows.WRITES: writes,
        windows.MANUAL: manual,
        windows.CLIPS: not manual and space is Space.HBM,
        windows.PADDED: copies
        and space is Space.HBM
        and op.windows[1 - side].buffer.space is Space.VMEM,
        windows.RELEASES: not manual and side == 0 and space is not Space.HBM,
        windows.ALIGNED: shared_write or (space is Space.VMEM and in_vregs),
        windows.WHOLE_LANES: shared_write,
        windows.OVERRUNS: space is Space.SMEM
        and isinstance(op, ops.Load)
        and op.steps_ahead is None,
        windows.FENCE: is_fence,
        windows.FENCED: side == 0 and isinstance(op, ops.DmaStart) and op.is_remote,
        windows.BARRIER: window.buffer.name == BARRIER,
        windows.TIMER: isinstance(op, ops.Signal) and op.timer,
    }
    return sum(flag for flag, holds in conditions.items() if holds)
