"""The rendezvous at a kernel that reaches other chips: they run it together, on the links."""

from collections.abc import Sequence

from tpusim.engines import fast
from tpusim.ici.links import Links
from tpusim.runtime.execution import Execution


def is_at_spanning_kernel(execution: Execution) -> bool:
    return execution.is_at_kernel and execution._program().symbols.spans_chips


def run_together(executions: Sequence[Execution], links: Links, engine: str) -> None:
    """Every chip of the mesh, in its order, is at the same kernel."""
    computes = all(execution._computes() for execution in executions)
    if engine == "fast":
        launches = [execution.launch() for execution in executions]
        records = fast.run_on_slice(launches, links)
    else:
        from tpusim.engines import stepped

        launches = [execution.launch(zeros_for_shapes=True) for execution in executions]
        records = stepped.run_on_slice(launches, links, prints=computes)
    for execution, record in zip(executions, records, strict=True):
        execution.finish(record)
