"""Checks a JAX program that has Pallas kernels, and no reference, against Pallas' interpreter."""

from tpusim.errors import Error
from tpusim.runtime.options import Options
from tpusim.trace.arguments import Program
from tpusim.trace.context import TARGET, setting
from tpusim.validator.differential import DifferentialTest
from tpusim.validator.graph_checks import check_function
from tpusim.validator.user_functions import user_function
from tpusim.validator.verdict import Verdict, check_outputs


def check_interpreted(
    fn: Program, output: object, test: DifferentialTest, options: Options
) -> tuple[Verdict, str]:
    """The verdict, and the outcome of the comparison in words.

    The interpreter rounds as a CPU does, so it can only vouch for the program's formula. The
    machine's outputs are held to that formula in float64.
    """
    from tpusim.importers.jaxpr.pallas_interpreter import first_gap

    program = test.program
    with setting(TARGET, options.target):
        if gap := first_gap(lambda: fn(*program.args)):
            raise _no_reference(gap)
        verdict = check_outputs(
            test.outputs,
            lambda *arrays: program.run(args=arrays),
            program.args,
            test.mxu,
            program=program,
            is_imported=True,
        )
        function = user_function(fn, program.args, output, is_jax=True)
        verdict, outcome = check_function(
            verdict, test, function._replace(runner="Pallas' interpreter")
        )
    _, has_raised, exception = outcome.partition(" raised ")
    if has_raised:
        raise _no_reference(f"it raised {exception}")
    return verdict, outcome


def _no_reference(why: str) -> Error:
    return Error(f"Pallas' interpreter cannot give a reference: {why}; pass reference=")
