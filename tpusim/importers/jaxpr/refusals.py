"""The errors for what a JAX program needs and the machine lacks, each with a remedy."""

from collections.abc import Iterable
from pathlib import Path

from jax.extend.core import Jaxpr, JaxprEqn

from tpusim.errors import Error
from tpusim.importers.jaxpr.jax_internals import AbstractRef
from tpusim.ir import Source

_FOLDERS_CITED = 2  # enough for `ragged_paged_attention/v3/kernel.py`

_ON_THE_HOST = "a program cannot call the host, so return the values and make the call afterwards"
_REMEDIES = {
    "psend precv": "they are for GPUs; use ppermute",
    "psum_start psum_invariant_start all_gather_start reduce_scatter_start all_to_all_start "
    "ppermute_start pbroadcast_start": "use the plain collective, which is started early anyway",
    "pure_callback io_callback debug_callback debug_print ffi_call": _ON_THE_HOST,
    "call_exported": "write the export's mlir_module() to a file, and read that with tpusim.load",
    "unvmap_any": "it comes from Equinox's error_if; set EQX_ON_ERROR=off in the environment",
    "dynamic_slice dynamic_update_slice": "store the value in a ref, and index that with pl.ds",
    "matmul_push_rhs matmul_acc_lhs matmul_pop": "the MXU has no accumulators here; use jnp.dot",
    "rng_bit_generator rng_uniform": "draw with jax.random, from a threefry2x32 key",
}


class Refusals(Error):
    """Every problem of one jaxpr and of those nested in it, with the first line that has it."""

    def __init__(self, problems: dict[str, Source | None], jaxpr: Jaxpr | None = None) -> None:
        self.problems, self.jaxpr = problems, jaxpr
        lines = [f"{_cited(at)}: {problem}" if at else problem for problem, at in problems.items()]
        heading = [f"{len(lines)} things keep this program from running:"] * (len(lines) > 1)
        super().__init__("\n  ".join([*heading, *lines]))
        self.cited = True  # so that `located` adds no line of its own

    def __reduce__(self) -> tuple[type[Error], tuple[object]]:
        return Refusals, (self.problems,)


def problems_of(errors: Iterable[tuple[Error, Source | None]]) -> dict[str, Source | None]:
    """Each problem once, in the order of the program."""
    problems: dict[str, Source | None] = {}
    for error, source in errors:
        own = {str(error): None if vars(error).get("cited") else source}
        for problem, at in (error.problems if isinstance(error, Refusals) else own).items():
            problems.setdefault(problem, at)
    return problems


def unsupported(what: str, fix: str) -> Error:
    return Error(f"{what} is not supported; {fix}")


def missing_rule(equation: JaxprEqn, in_kernel: bool) -> Error:
    name = equation.primitive.name
    if any(isinstance(x.aval, AbstractRef) for x in (*equation.invars, *equation.outvars)):
        fix = "do its work with loads, stores, copies and semaphores, in a Pallas kernel"
    elif equation.effects or not equation.outvars:
        fix = "leave it out, if no result depends on it"
    elif in_kernel:
        fix = "write it with other primitives"
    else:
        fix = "write it with other primitives, or compute it before the run and pass it in"
    return unsupported(f"the JAX primitive {name}", _remedy(name, fix))


def misplaced(name: str, in_kernel: bool) -> Error:
    place, other = ("in", "outside") if in_kernel else ("outside", "in")
    fix = _remedy(name, f"do this step {other} the kernel")
    return Error(f"the JAX primitive {name} is not supported {place} a Pallas kernel; {fix}")


def _remedy(name: str, otherwise: str) -> str:
    return next((fix for names, fix in _REMEDIES.items() if name in names.split()), otherwise)


def _cited(source: Source) -> str:
    """The path from the working directory or, for a file elsewhere, its last few folders."""
    path = Path(source.path)
    if path.is_relative_to(Path.cwd()):
        return f"{path.relative_to(Path.cwd())}:{source.line}"
    return f"{Path(*path.parts[-1 - _FOLDERS_CITED :])}:{source.line}"
