"""Runs a program that was written for one chip of a mesh, on each chip's own arrays."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from tpusim.runtime.compiled import Argument, Compiled
from tpusim.runtime.execution import Execution
from tpusim.runtime.options import Options
from tpusim.runtime.result import Result
from tpusim.runtime.result_builder import summarize
from tpusim.runtime.slices.chip_inputs import ChipInputs, require_few
from tpusim.runtime.slices.slice_execution import SliceExecution
from tpusim.runtime.slices.slice_record import IDLE
from tpusim.runtime.slices.slice_result import join, summarize_slice
from tpusim.runtime.warning_log import WarningLog
from tpusim.spmd.partition_specs import Mesh


def run_per_chip(
    compiled: Compiled,
    mesh: Mapping[str, int],
    chip_args: Sequence[Sequence[Argument]],
    options: Options,
) -> Result:
    """The `output` is a list with each chip's own. Chips are in the mesh's row-major order."""
    grid, log = Mesh(dict(mesh)), WarningLog(options.strict, compiled._findings)
    require_few(grid.chips, timing_only=False)
    inputs = ChipInputs(grid, np.arange(grid.chips), dict(enumerate(map(list, chip_args))))
    with log.recording():
        finished = SliceExecution(compiled, inputs, options).run()
        output = finished.chip_outputs()
    return replace(summarize_slice(finished), output=output, warnings=tuple(map(str, log.findings)))


def run_chip(compiled: Compiled, number: int, args: Sequence[Argument], options: Options) -> Result:
    """One chip alone, of a program that reaches no other."""
    log = WarningLog(options.strict, compiled._findings)
    with log.recording():
        finished = Execution(compiled, args, options, number).run()
        output = finished.output()
    return replace(summarize(finished), output=output, warnings=tuple(map(str, log.findings)))


def joined(results: Mapping[int, Result], mesh: Mapping[str, int], options: Options) -> Result:
    """The results of `run_chip` as one. A chip that has none is idle, and its output is None."""
    chips = range(Mesh(dict(mesh)).chips)
    stand_ins = np.array([chip if chip in results else IDLE for chip in chips])
    own = {chip: replace(results[chip], output=None) for chip in sorted(results)}
    return replace(
        join(own, options, mesh, stand_ins),
        output=[results[chip].output if chip in results else None for chip in chips],
        warnings=tuple(dict.fromkeys(text for x in own.values() for text in x.warnings)),
    )
