"""Starts a compiled program, and sums it up when it has finished, on one chip or on a slice."""

from collections.abc import Sequence
from dataclasses import replace

from tpusim.runtime.compiled import Argument, Compiled
from tpusim.runtime.execution import Execution
from tpusim.runtime.offload import Watch
from tpusim.runtime.options import Options
from tpusim.runtime.result import Result
from tpusim.runtime.result_builder import summarize
from tpusim.runtime.slices.chip_inputs import sharded_inputs
from tpusim.runtime.slices.slice_execution import SliceExecution
from tpusim.runtime.slices.slice_result import summarize_slice

AnyExecution = Execution | SliceExecution


def start(
    compiled: Compiled, args: Sequence[Argument], options: Options, watch: Watch | None = None
) -> AnyExecution:
    if compiled._partition:
        return SliceExecution(compiled, sharded_inputs(compiled, args), options, watch)
    return Execution(compiled, args, options, watch=watch)


def summed_up(finished: AnyExecution) -> Result:
    """It has no warnings yet, and gives no advice."""
    output = finished.output()
    if isinstance(finished, Execution):
        return replace(summarize(finished), output=output)
    whole_types = tuple(value.type for value in finished.compiled._region.results)
    return replace(summarize_slice(finished), output=output, _output_types=whole_types)
