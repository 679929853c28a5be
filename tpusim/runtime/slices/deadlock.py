"""The error for chips that wait for one another, which names the line that each is at."""

from collections import defaultdict
from collections.abc import Mapping

from tpusim.errors import Error
from tpusim.ir import ops
from tpusim.report.text import chips_text
from tpusim.runtime.execution import Execution
from tpusim.runtime.slices.collective_queue import CollectiveQueue

_MAX_LINES = 16


def deadlock(executions: Mapping[int, Execution], queue: CollectiveQueue) -> Error:
    states: dict[str, list[int]] = defaultdict(list)
    for chip, execution in executions.items():
        states[_state(chip, execution, queue)].append(chip)
    lines = [f"  {chips_text(chips)}: {state}" for state, chips in states.items()]
    if len(lines) > _MAX_LINES:
        lines[_MAX_LINES:] = [f"  and {len(lines) - _MAX_LINES:,} more"]
    problem = (
        "deadlock: the chips wait for one another; every member of a collective, and every chip of "
        "a kernel that spans them, must reach it, so take the same branches and loop as often"
    )
    return Error("\n".join([problem, *lines]))


def _state(chip: int, execution: Execution, queue: CollectiveQueue) -> str:
    op = execution.op
    if op is None:
        return "at the end of the program"
    where = f" at {op.source}" if op.source else ""
    if isinstance(op, ops.KernelCall):
        return f"waiting for every chip to start the kernel {op.kernel.name}{where}"
    assert execution.awaited
    absent = chips_text(queue.absent(chip, execution.awaited))
    return f"waiting for {absent} in the {op.opcode}{where}"
