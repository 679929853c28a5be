"""Keeps running the kernels that update an array in place while they still fetch from it.

Attention over a KV cache does that to the word that holds both old and new tokens. The old ones
are written back unchanged, so either order gives the same result.
"""

import copy
from contextlib import suppress
from dataclasses import replace

from tpusim.engines import faults
from tpusim.engines.fast.timing_pass import Timing
from tpusim.engines.kernel_launch import KernelLaunch
from tpusim.errors import Error
from tpusim.ir import Buffer, Op, ops
from tpusim.ir.source_locations import collected_warnings, warn_portability
from tpusim.memory.windows import MANUAL


def with_ordered_updates(launch: KernelLaunch) -> KernelLaunch:
    """The launch as it is, unless a DMA to an aliased array meets an earlier one from it. Then a
    core's DMAs on that array are ordered by their pipe, as the pipeline's are."""
    symbols = launch.program.symbols

    def updated(op: Op, side: int) -> Buffer | None:
        if not isinstance(op, ops.DmaStart) or not op.manual or op.trusted:
            return None
        memory = symbols.aliased.get(buffer := op.windows[side].buffer, buffer)
        return memory if memory in symbols.aliased.values() else None

    read, written = ({updated(op, side) for op in symbols.ops} for side in range(2))
    if not read & written - {None} or symbols.spans_chips:
        return launch
    timing = Timing(launch)
    with collected_warnings(), suppress(Error):
        timing.advance()
    fault = timing.control.fault[0]
    if fault["kind"] != faults.IN_FLIGHT:
        return launch
    update, fetch = symbols.ops[fault["source"]], symbols.ops[fault["detail"] // faults.MAX_CORES]
    array = updated(update, 1)
    is_target = fault["window"] == symbols.first_window[update] + 1
    if array is None or not is_target or array is not updated(fetch, 0):
        return launch
    warn_portability(
        f"in {launch.program.kernel.name}, a copy to {array.name} starts while an earlier one may "
        "still read those elements. Here that one gets the old values, but on a TPU it may get "
        "either; wait for it first, unless either will do",
        update.source,
    )
    ordered = copy.copy(symbols)
    ordered.windows = windows = symbols.windows.copy()
    windows["flags"][windows["buffer"] == symbols.buffers[array]] &= ~MANUAL
    return launch._replace(program=replace(launch.program, symbols=ordered))
