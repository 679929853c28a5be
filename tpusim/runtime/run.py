"""`run`: a program's kernels, one after another, on either engine."""

from collections.abc import Sequence

from tpusim.runtime.compiled import Argument, Compiled, compile_for
from tpusim.runtime.execution import Execution
from tpusim.runtime.options import ChipLike, Options, check_options
from tpusim.runtime.rerun import Rerun
from tpusim.runtime.result import Result, summarize
from tpusim.trace.arguments import Program, admit_arguments, flat_program


def run(
    fn: Program,
    *args: object,
    chip: ChipLike = "v5e",
    engine: str = "fast",
    precision: str = "default",
    fuse: bool = True,
    cores: int | None = None,
) -> Result:
    """Run `fn(*args)` on a simulated chip.

    `engine` is "fast" or "stepped", and they agree in every bit and cycle. `precision` is
    "default", "high" or "highest": 1, 3 or 6 bf16 passes for f32 operands. Without `fuse`, each op
    of a NumPy function is a kernel of its own. `cores` is the number of TensorCores to use, all by
    default. An argument may be a tuple, list or dict of arrays. If any array is a `Shape`, the run
    gives timing alone.
    """
    fn, args = flat_program(fn, args)
    options, admitted = check_options(chip, engine, precision, fuse, cores), admit_arguments(args)
    return execute(compile_for(fn, admitted, options), admitted, options)


def execute(compiled: Compiled, args: Sequence[Argument], options: Options) -> Result:
    return result_of(Execution(compiled, args, options).run())


def result_of(finished: Execution) -> Result:
    return summarize(finished, Rerun(finished))
