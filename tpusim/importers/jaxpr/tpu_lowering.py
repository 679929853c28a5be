"""Asks JAX's own TPU lowering about a Pallas kernel, and warns of what it refuses.

The lowering runs on a CPU, and stops short of Mosaic's compiler. `compiler.mosaic_rules` has the
rules of that compiler.
"""

import re
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any
from weakref import WeakKeyDictionary

import jax
from jax.core import ShapedArray
from jax.extend.core import Jaxpr, JaxprEqn

from tpusim.importers.jaxpr.jax_internals import AbstractRef, jaxprs_in_params, traceback_filtering
from tpusim.importers.jaxpr.repeated_equations import without_repeats
from tpusim.importers.jaxpr.source_info import raised_at, source_of
from tpusim.ir import Source
from tpusim.ir.source_locations import warn_portability, warnings_are_ignored
from tpusim.trace.context import TARGET

Refusal = tuple[str, Source | None]

_LOWERING = "jax._src.pallas.mosaic.lowering"
_AS_FOR_A_TPU = {"interpret": False, "debug": False}
# Faults of asking about one kernel, apart from the mesh and the device that it is meant for.
_NOT_THE_KERNELS = re.compile("TPU device kind|TPU generation is not|shard_map|Mesh context")
_PREAMBLE = re.compile(r".*Error details: |The Pallas TPU lowering currently ")
_UNIMPLEMENTED = re.compile(r"Unimplemented primitive.*: (\w+)\.")
_FIXES = {  # by a pattern of the reason
    "collective_id has to be specified": "give pltpu.CompilerParams a collective_id",
    "collective_id": "leave it out, or start the kernel with pltpu.get_barrier_semaphore",
    "device ids": "give device_id an index for each axis of the mesh, or make it a dict",
    "scalars to VMEM": "put the ref in SMEM, or store a block such as ref[0:1, 0:1]",
    "scalars (from|to) SMEM": "index every dimension, or put the ref in VMEM",
    "acc to be 32-bit": "pass preferred_element_type=jnp.float32 or jnp.int32, and cast the result",
    "dot precision": "use the default precision, or the highest",
    "block shape|rank >= 1": "change the block's shape",
    "buffering|Lookahead": "use pl.Buffered(2), or pltpu.emit_pipeline",
    "int indexing": "index with a scalar or pl.ds, in a loop",
    "gather": "index a ref with pl.ds, or use jnp.take_along_axis on one of the last two axes",
    "Unsigned|unsigned": "cast to a signed type first",
    "bitwidths": "use pltpu.bitcast",
    "no rule for dynamic_": "store the value in a ref, and index that with pl.ds",
    "float32|32-bit|Reductions over|cast|must be": "compute it in float32 or int32, and cast back",
}
_PLAIN_NAMES = {"get": "load", "swap": "store", "dma_start": "copy"}
_ANY_FIX = "write it with other operations, or do it outside the kernel"

# JAX keeps the jaxpr of a jitted function's kernel, so the last answer for each is kept.
_answers: WeakKeyDictionary[Jaxpr, tuple[object, Refusal | None]] = WeakKeyDictionary()


def warn_if_jax_refuses(launch: JaxprEqn, source: Source | None) -> None:
    """`launch` calls a kernel. JAX's device must look like the chip in use."""
    if warnings_are_ignored():
        return
    body = next(iter(jaxprs_in_params(launch.params)))
    question = TARGET.get(None), *map(launch.params.get, ("grid_mapping", "compiler_params"))
    if body not in _answers or _answers[body][0] != question:
        _answers[body] = question, _refusal(launch)
    if refusal := _answers[body][1]:
        warn_portability(refusal[0], refusal[1] or source)


def lowering_error(
    function: Callable[..., object], avals: Sequence[ShapedArray]
) -> Exception | None:
    """What JAX raises on a TPU for a kernel that `function` launches, if it refuses one."""
    error = _attempt(function, avals)
    return error if error and _explained(error) else None


def _attempt(function: Callable[..., object], avals: Sequence[ShapedArray]) -> Exception | None:
    types = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals]
    with warnings.catch_warnings(action="ignore"), traceback_filtering("off"):
        try:
            with _on_its_mesh(function) as whole:
                jax.jit(whole).trace(*types).lower(lowering_platforms=("tpu",))
        except Exception as error:
            return error
    return None


@contextmanager
def _on_its_mesh(function: Callable[..., object]) -> Iterator[Callable[..., object]]:
    """A kernel that was traced in a `shard_map` can only be lowered in one."""
    inner = jax.sharding.get_abstract_mesh()
    if not inner.manual_axes:
        yield function
        return
    mesh = inner.update_axis_types(dict.fromkeys(inner.axis_names, jax.sharding.AxisType.Auto))
    with jax.sharding.use_abstract_mesh(mesh):
        yield jax.shard_map(function, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)


def _refusal(launch: JaxprEqn) -> Refusal | None:
    with suppress(Exception):  # only the kernel itself can confirm a refusal
        if not _lower(without_repeats(launch)):
            return None
    error = _lower(launch)
    return _explained(error) if error else None


def _lower(launch: JaxprEqn) -> Exception | None:
    avals = [operand.aval for operand in launch.invars]
    params = {name: _AS_FOR_A_TPU.get(name, x) for name, x in launch.params.items()}

    def alone(*arrays: jax.Array) -> Any:
        pairs = zip(arrays, avals, strict=True)
        operands = [_as_operand(x, aval) for x, aval in pairs]
        results = launch.primitive.bind(*operands, **params)
        return results, [x[...] for x in operands if isinstance(x, jax.Ref)]

    with launch.ctx.manager:
        return _attempt(alone, avals)


def _as_operand(x: jax.Array, aval: object) -> object:
    return jax.new_ref(x, memory_space=aval.memory_space) if isinstance(aval, AbstractRef) else x


def _explained(error: Exception) -> Refusal | None:
    """None for a failure that is no verdict on the kernel."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    frames = [frame for frame in frames if frame.f_globals.get("__name__") == _LOWERING]
    if not (frames or "collective_id" in str(error)) or _NOT_THE_KERNELS.search(str(error)):
        return None
    source, primitive = None, "kernel"
    for frame in frames:  # from the outermost equation in, as a rule may lower a jaxpr of its own
        if isinstance(equation := frame.f_locals.get("eqn"), JaxprEqn):
            source, primitive = source_of(equation, source), equation.primitive.name
    reason, what = _reason(error), _PLAIN_NAMES.get(primitive, primitive)
    fix = next((fix for pattern, fix in _FIXES.items() if re.search(pattern, reason)), _ANY_FIX)
    problem = f"JAX's TPU lowering refuses this {what}{f' ({reason})' * bool(reason)}; {fix}"
    return problem, source or raised_at(error)


def _reason(error: Exception) -> str:
    """The first sentence of JAX's message."""
    line = str(error).strip().partition("\n")[0]
    if missing := _UNIMPLEMENTED.match(line):
        return f"it has no rule for {missing[1]}"
    return _PREAMBLE.sub("", line).partition(". ")[0].rstrip(".")
