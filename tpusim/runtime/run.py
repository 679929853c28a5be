"""`run`: a program's kernels, one after another, on either engine."""

from collections.abc import Sequence
from dataclasses import replace

from tpusim.chips import ChipLike
from tpusim.ici.topology import Topology
from tpusim.runtime.compiled import Argument, Compiled, compile_for
from tpusim.runtime.executions import AnyExecution, start, summed_up
from tpusim.runtime.options import Donate, Options, check_options
from tpusim.runtime.rerun import Rerun
from tpusim.runtime.result import Result
from tpusim.runtime.warning_log import WarningLog
from tpusim.trace.arguments import Program, admit_arguments, flat_program


def run(
    fn: Program,
    *args: object,
    chip: ChipLike = "v5e",
    engine: str = "fast",
    precision: str = "default",
    fuse: bool | str = True,
    cores: int | None = None,
    strict: bool = False,
    donate: Donate = (),
    topology: Topology | None = None,
) -> Result:
    """Run `fn(*args)` on a simulated chip, or on a slice of them.

    `engine` is "fast" or "stepped", and they agree in every bit and cycle. `precision` is
    "default", "high" or "highest": 1, 3 or 6 bf16 passes for f32 operands. `fuse` is "xla" to fuse
    as XLA would, "full" for our own best, or False for a kernel for each op; True means "xla" for
    imported programs, and "full" for NumPy. `cores` is the number of TensorCores to use, all by
    default. An argument may be a tuple, list or dict of arrays. If any array is a `Shape`, the run
    gives timing alone. With `strict`, each `PortabilityWarning` is an `Error`. `donate` has the
    positions of arguments whose HBM may be used for results, as JAX's `donate_argnums` has; the
    caller's arrays never change.

    With a `topology`, such as "2x4", a sharded program runs on every chip of that slice. Its
    arguments and its output are the whole arrays.
    """
    fn, args = flat_program(fn, args)
    options = check_options(chip, engine, precision, fuse, cores, strict, donate, topology)
    admitted = admit_arguments(args)
    return execute(compile_for(fn, admitted, options), admitted, options)


def execute(compiled: Compiled, args: Sequence[Argument], options: Options) -> Result:
    log = WarningLog(options.strict, compiled._findings)
    with log.recording():
        finished = start(compiled, args, options).run()
    return result_of(finished, log)


def result_of(finished: AnyExecution, log: WarningLog | None = None) -> Result:
    """`log` has the warnings of the execution so far."""
    log = log or WarningLog(finished.options.strict, finished.compiled._findings)
    with log.recording():
        result = summed_up(finished)
    rerun = Rerun(finished.compiled, finished.args, finished.options)
    return replace(result, warnings=tuple(map(str, log.findings)), _rerun=rerun)
