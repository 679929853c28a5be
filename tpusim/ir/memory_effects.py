"""Which buffers a kernel's own code writes."""

from tpusim.ir import ops
from tpusim.ir.graph import Buffer, Region


def written_buffers(region: Region) -> set[Buffer]:
    """The targets of its stores and of its own copies. The pipeline's copies do not count."""
    written = set()
    for op in region.walk():
        if isinstance(op, ops.Store):
            written.add(op.windows[0].buffer)
        elif isinstance(op, ops.DmaStart) and op.manual and not op.fence:
            written.add(op.windows[1].buffer)
    return written
