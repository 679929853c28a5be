"""When the steps of a sharded program run, and how much HBM they need at their peak."""

from collections.abc import Iterable, Mapping, Sequence

from tpusim.ir import Op, Region, Value, ops
from tpusim.memory.layout import hbm_bytes
from tpusim.pod.fabric import Fabric
from tpusim.pod.sharded.segments import Segment, Step
from tpusim.pod.sharded.shard_executor import Cost, last_uses
from tpusim.pod.task_timeline import Task, play
from tpusim.report.spans import COMPUTE, Span
from tpusim.spmd.collective_order import is_costly

_MAX_NAMED = 3


def timeline(
    steps: Sequence[Step], costs: Mapping[Step, Cost], fabric: Fabric, overlap: bool
) -> list[Span]:
    """A span for each step."""
    tasks = {
        step: Task(_segment_name(step.region), COMPUTE, costs[step].seconds)
        if isinstance(step, Segment)
        else fabric.task(step.opcode, step.array_bytes, step.axes, getattr(step, "pairs", None))
        for step in steps
    }
    return play(chained(steps, tasks, overlap))


def chained(steps: Sequence[Step], tasks: Mapping[Step, Task], overlap: bool = True) -> list[Task]:
    """Each task, after those that it waits for. A step with no task takes no time.

    A chip starts a collective when it comes to it, and goes on.
    """
    found: list[Task] = []
    producers, blocking = dict[Value, tuple[int, ...]](), tuple[int, ...]()
    for step in steps:
        after = tuple(number for value in step.operands for number in producers.get(value, ()))
        if step in tasks:
            found.append(tasks[step]._replace(after=after + blocking))
            after = (len(found) - 1,)
            blocking = after if isinstance(step, Segment) or not overlap else blocking
        producers.update(dict.fromkeys(step.results, after))
    return found


def by_stage(steps: Sequence[Step], spans: Sequence[Span]) -> list[Span]:
    """Where there is a pipeline, the same timeline for each stage, with its bubble marked."""
    ticks = [step.tick if isinstance(step, Segment) else None for step in steps]
    stages = max((tick.stages for tick in ticks if tick), default=0)
    found = []
    for stage in range(stages):
        for tick, span in zip(ticks, spans, strict=True):
            if tick and (microbatch := tick.microbatch(stage % tick.stages)) is not None:
                span = span._replace(name=f"microbatch {microbatch}: {span.name}")
            elif tick:
                span = span._replace(name="bubble", kind="idle")
            found.append(span._replace(group=f"stage {stage}"))
    return found or list(spans)


def peak_bytes(program: Region, steps: Sequence[Step]) -> int:
    """The most that a chip holds of its inputs and of what passes from step to step."""
    peak = live = total_bytes(value for value in program.parameters if not value.is_scalar)
    for step, dead in zip(steps, last_uses(program, steps), strict=True):
        live += total_bytes(step.results)
        peak = max(peak, live)
        live -= total_bytes(dead)
    return peak


def total_bytes(values: Iterable[Value]) -> int:
    return sum(hbm_bytes(value.type.shape, value.type.format) for value in values)


def _segment_name(region: Region) -> str:
    named = [op for op in region.ops if is_costly(op)] or region.ops[-1:]
    names = list(dict.fromkeys(map(op_name, named)))
    return ", ".join(names[:_MAX_NAMED]) + ", ..." * (len(names) > _MAX_NAMED)


def op_name(op: Op) -> str:
    name = op.kernel.name if isinstance(op, ops.KernelCall) else op.opcode
    return f"{name} at {op.source}" if op.source else name
