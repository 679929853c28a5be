"""The rules of JAX's mutable arrays.

Outside a kernel, JAX discharges them: a ref becomes a chain of values, and a `core_map` becomes a
kernel whose outputs alias the refs that it writes. Inside one, they are scratch.
"""

from collections.abc import Sequence

from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Jaxpr

from tpusim import lang as tl
from tpusim.importers.jaxpr import ref_rules
from tpusim.importers.jaxpr.jax_internals import (
    AbstractRef,
    JaxprEqnContext,
    discharge_state,
    extend_axis_env_nd,
    internal_mutable_array_effect,
)
from tpusim.importers.jaxpr.mesh_rules import device_axes
from tpusim.importers.jaxpr.translator import Traits, Translator, rules
from tpusim.importers.jaxpr.values import JaxValue, format_for
from tpusim.ir import Shape, ops
from tpusim.ir.builder import emit
from tpusim.trace.tracer import Array


def without_refs(program: ClosedJaxpr) -> ClosedJaxpr:
    """The same program, with no `jax.new_ref` or `jax.empty_ref` outside its kernels."""
    return discharge_state(program) if internal_mutable_array_effect in program.effects else program


def run_state(
    *operands: JaxValue,
    jaxpr: Jaxpr,
    is_initialized: Sequence[bool],
    which_linear: object,
    context: JaxprEqnContext,
    translator: Translator,
    **_: object,
) -> list[JaxValue]:
    """It gives the last value of each of its refs."""
    with context.manager, extend_axis_env_nd(device_axes(context).items()):
        pure = discharge_state(ClosedJaxpr(jaxpr, ()))
    given, states = iter(operands), zip(is_initialized, pure.in_avals, strict=True)
    return translator.run(pure, [next(given) if is_set else _empty(x) for is_set, x in states])


def _empty(aval: ShapedArray) -> Array:
    return Array(emit(ops.Empty(type=Shape(aval.shape, format_for(aval)))))


def empty_ref(
    out: AbstractRef, ty: object = None, memory_space: object = None, **_: object
) -> tl.Ref:
    return ref_rules.as_declared(ref_rules.allocate("empty_ref", ref_rules.scratch_for(out)), out)


def new_ref(
    value: Array, out: AbstractRef, memory_space: object, kind: object, **_: object
) -> tl.Ref:
    ref_rules.store(ref := empty_ref(out), (), value)
    return ref


RULES = (
    rules(Traits.GRAPH_ONLY, run_state)
    | rules(Traits.DATA_MOVEMENT, pin=lambda x, to, **_: x, unpin=lambda x, **_: x)
    | rules(
        Traits.KERNEL_ONLY,
        *(empty_ref, new_ref),
        freeze=lambda ref, **_: ref_rules.load(ref, ()),
        free_ref=lambda ref, **_: None,
    )
)
