"""Traces a graph again, as part of another program."""

from collections.abc import Sequence

from tpusim.errors import Error
from tpusim.ir import Region, Value
from tpusim.ir.builder import inline


def replay(region: Region, values: Sequence[Value]) -> list[Value]:
    """The results of `region` on `values`, in the trace at hand. Each op keeps its source."""
    wanted, given = ([value.type for value in side] for side in (region.parameters, values))
    if wanted != given:
        raise Error(f"the graph takes {wanted}, and is given {given}")
    return list(inline(region, values))
