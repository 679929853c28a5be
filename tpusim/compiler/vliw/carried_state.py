"""Finds state that a kernel carries along a `parallel` axis, which works only on one core.

It follows the body through the grid's first step, and through a step at which a second core would
start, knowing only the grid's indices. A buffer that only the latter uses before it can have been
written is one that the kernel resets along that axis. Whatever is unknown counts as innocent.
"""

import numpy as np

from tpusim.ir import Buffer, Kernel, Op, Region, Space, Trait, Value, ops
from tpusim.ir.evaluator import evaluate_op
from tpusim.ir.source_locations import cache_with_warnings, warn_portability
from tpusim.memory.layout import ceil_div
from tpusim.numerics.formats import HostArray


@cache_with_warnings(maxsize=128)
def warn_of_carried_state(kernel: Kernel) -> None:
    axes = [axis for axis, size in enumerate(kernel.grid) if kernel.parallel[axis] and size > 1]
    if not axes or not (buffers := _private_state(kernel)):
        return
    origin = [0] * len(kernel.grid)
    always = _Step(kernel, origin, buffers).used
    for axis in axes:
        start = [*origin[:axis], ceil_div(kernel.grid[axis], 2), *origin[axis + 1 :]]
        for buffer, load in _Step(kernel, start, buffers - always.keys()).used.items():
            warn_portability(
                f"in {kernel.name}, {buffer.name} carries a sum or other state along grid axis "
                f"{axis}, which is parallel, so a chip with two cores may start halfway along it "
                'with nothing there; mark that axis "arbitrary"',
                load.source,
            )


def _private_state(kernel: Kernel) -> set[Buffer]:
    """The buffers that the body reads and writes, and that only a core's own stores can fill."""
    body = list(kernel.body.walk())
    read = {op.windows[0].buffer for op in body if isinstance(op, ops.Load)}
    read &= {op.windows[0].buffer for op in body if isinstance(op, ops.Store)}
    read -= {op.windows[1].buffer for op in body if isinstance(op, ops.DmaStart)}
    return {x for x in read if x.role != "input" and x.space in (Space.VMEM, Space.SMEM)}


class _Step:
    """One grid step, from `unwritten` buffers that hold nothing."""

    def __init__(self, kernel: Kernel, indices: list[int], unwritten: set[Buffer]) -> None:
        self.unwritten = set(unwritten)
        self.used: dict[Buffer, Op] = {}  # with the load that read each too soon
        self._stale: dict[Value, Op] = {}  # what depends on such a load
        pairs = zip(kernel.body.parameters, indices, strict=True)
        # Of a block, this is the value of every element.
        self._known: dict[Value, HostArray] = {x: np.array(at, np.int32) for x, at in pairs}
        self._run(kernel.body)

    def _run(self, region: Region) -> None:
        for op in region.ops:
            if not (self.unwritten or self._stale):
                return
            sources = self._sources(op)
            load = next((self._stale[x] for x in sources if x in self._stale), None)
            if isinstance(op, ops.Load) and op.windows[0].buffer in self.unwritten:
                load = op
            if isinstance(op, ops.Store):
                self.unwritten.discard(op.windows[0].buffer)
                if load:
                    self.used.setdefault(load.windows[0].buffer, load)
            elif load:
                self._stale.update(dict.fromkeys(op.results, load))
            else:
                self._evaluate(op)

    def _sources(self, op: Op) -> list[Value]:
        """What an op's results depend on. This runs its regions."""
        flag = self._known.get(op.operands[0]) if op.operands else None
        if isinstance(op, ops.Select):
            return [] if flag is None else [op.operands[1 if flag else 2]]
        regions = op.regions
        if isinstance(op, ops.Cond) and flag is not None:
            regions = (op.regions[0 if flag else 1],)
        elif isinstance(op, ops.Loop) and flag is not None and not flag:
            regions = ()
        for region in regions:
            self._run(region)
        return [*op.operands, *(x for region in regions for x in region.results)]

    def _evaluate(self, op: Op) -> None:
        if len(op.results) != 1 or not all(x in self._known for x in op.operands):
            return
        operands = [self._known[x] for x in op.operands]
        if isinstance(op, ops.Broadcast | ops.Reshape):
            self._known[op.result] = operands[0]
        elif isinstance(op, ops.Constant) or op.has(Trait.ELEMENTWISE):
            self._known[op.result] = evaluate_op(op, operands)
