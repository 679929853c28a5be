"""Which buffers a kernel's own code writes, and which chips it reaches."""

import math
from collections import Counter

from tpusim.ir import ops
from tpusim.ir.graph import Buffer, Kernel, Region, Space


def written_buffers(region: Region) -> set[Buffer]:
    """The targets of its stores and of its own copies. The pipeline's copies do not count."""
    written = set()
    for op in region.walk():
        if isinstance(op, ops.Store):
            written.add(op.windows[0].buffer)
        elif isinstance(op, ops.DmaStart) and op.manual and not op.fence:
            written.add(op.windows[1].buffer)
    return written


def spans_chips(kernel: Kernel) -> bool:
    """Whether it copies to another chip, or signals one."""
    return any(isinstance(op, ops.DmaStart | ops.Signal) and op.across for op in kernel.body.walk())


def replicated_outputs(kernel: Kernel, cores: int) -> set[Buffer]:
    """Outputs in HBM to which every core copies the same data, so that their order is no matter.

    That is so if the kernel has a step for each core and cannot tell the steps apart, and if one
    copy is all that touches the output.
    """
    regions = [kernel.body, *(operand.index_map for operand in kernel.operands)]
    is_mesh = (
        all(kernel.parallel) and not kernel.grid_inputs and 1 < math.prod(kernel.grid) <= cores
    )
    if not is_mesh or any(map(_tells_cores_apart, regions)):
        return set()
    arrays = {kernel.inputs[i].array: kernel.outputs[o].array for i, o in kernel.aliases}
    windows = (window for op in kernel.body.walk() for window in op.windows)
    uses = Counter(arrays.get(window.buffer, window.buffer) for window in windows)
    uses.update(arrays.get(x.array, x.array) for x in kernel.operands if x.block is not x.array)
    written = {x for x in written_buffers(kernel.body) if x.space is Space.HBM}
    return written if all(uses[arrays.get(x, x)] == 1 for x in written) else set()


def _tells_cores_apart(region: Region) -> bool:
    """By its place in the grid, or by what depends on the other cores' timing."""
    used = {*region.results, *(value for op in region.ops for value in op.reads)}
    return not used.isdisjoint(region.parameters) or any(
        (isinstance(op, ops.DmaStart) and op.is_remote)
        or (isinstance(op, ops.Load) and op.windows[0].buffer.is_semaphore)
        or any(window.buffer.space is Space.CMEM for window in op.windows)
        for op in region.walk()
    )
