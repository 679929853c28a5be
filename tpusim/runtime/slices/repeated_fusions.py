"""Times a fusion once for all the chips that reach it with the same scalars.

Chips that differ at all, as by their place in the mesh, still run most of their kernels alike.
"""

from collections.abc import Hashable

from tpusim.engines import fast
from tpusim.ir import ops
from tpusim.numerics.formats import HostArray
from tpusim.runtime.execution import Execution
from tpusim.runtime.offload import RetiredKernel

_MAX_KEPT_ELEMENTS = 1024  # in an operand or a result


class RepeatedFusions:
    """For timing alone, on the fast engine."""

    def __init__(self) -> None:
        self._earlier: dict[Hashable, tuple[RetiredKernel, list[HostArray | None]]] = {}

    def run_kernel(self, execution: Execution) -> None:
        op, device = execution.op, execution.device
        if not isinstance(op, ops.Fusion) or not (key := _key(execution, op)):
            execution.run_kernel("fast")
        elif key in self._earlier:
            execution.repeat(*self._earlier[key])
        else:
            launch = execution.launch()
            record = (fast.run if execution._computes() else device.time)(launch)
            results = list(map(device.read, op.results))
            is_idle = device.dma_queues.are_idle(device.cycle + record.cycles)
            shadows = filter(None, launch.shadows.of_arrays if launch.shadows else ())
            is_repeatable = is_idle and not any(shadow.is_dirty for shadow in shadows)
            for array in (x for x in results if x is not None):
                array.flags.writeable = False  # since other chips will hold it too
            execution.finish(record)
            if is_repeatable:
                self._earlier[key] = device.kernels[-1], results


def _key(execution: Execution, op: ops.Fusion) -> Hashable:
    """All that its time and its results depend on, or None if that is too much to keep."""
    device, computes = execution.device, execution._computes()
    if not (device.dma_queues.are_idle(device.cycle) and execution._garbage.are_clean(op.operands)):
        return None
    controls = execution.compiled._control_dependent
    arrays = [device.read(x) for x in op.operands if x in controls]
    sizes = [x.size for x in arrays if x is not None] + [x.type.size for x in op.results] * computes
    if max(sizes, default=0) > _MAX_KEPT_ELEMENTS:
        return None
    return op, device.offer, *(None if x is None else x.tobytes() for x in arrays)
