"""Prepares the body of a `shard_map` for devices that take different branches.

Devices meet for each launch, and one that never came would leave the rest waiting. So around a
kernel that reaches other chips, they first check that they agree on each branch. Any other kernel
that a branch may skip is marked, and each device launches it alone.
"""

from collections.abc import Collection, Hashable, Mapping
from functools import partial
from typing import Any

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Primitive, Var
from jax.interpreters import mlir

from tpusim.emulator.host_calls import Arrays, HostCall, Values, automatic_axes
from tpusim.errors import Error
from tpusim.importers.jaxpr.nested_jaxprs import walk, with_bodies
from tpusim.importers.jaxpr.source_info import source_of
from tpusim.ir import Source
from tpusim.ir.source_locations import located

_ALONE = "alone"  # the mark takes the place of `interpret`, which is otherwise ignored
_KERNELS = "pallas_call", "mpmd_map", "core_map"
_SENDERS = {"dma_start": ("tree", 4), "semaphore_signal": ("args_tree", 3)}  # and their device_id

_agree_p = Primitive("agree")
_agree_p.def_abstract_eval(lambda x, source: x)


def launches_alone(parameters: Mapping[str, object]) -> bool:
    return parameters["interpret"] is _ALONE


def guarded(jaxpr: Jaxpr, axes: Collection[Hashable], may_diverge: bool = False) -> Jaxpr:
    """`axes` are the mesh's."""
    if not any(x.primitive.name in _KERNELS for x in walk(jaxpr.eqns)):
        return jaxpr
    return jaxpr.replace(eqns=[y for x in jaxpr.eqns for y in _guarded(x, axes, may_diverge)])


def _guarded(equation: JaxprEqn, axes: Collection[Hashable], may_diverge: bool) -> list[JaxprEqn]:
    if equation.primitive.name in _KERNELS:
        mark = {"interpret": _ALONE} if may_diverge else {}
        return [equation.replace(params={**equation.params, **mark})]
    branches = equation.primitive.name in ("cond", "while")
    must_agree = branches and any(_reaches_chips(x, axes) for x in walk([equation]))
    may_diverge |= branches and not must_agree
    equation = with_bodies(equation, partial(guarded, axes=axes, may_diverge=may_diverge))
    if not must_agree:
        return [equation]
    if equation.primitive.name == "cond":
        check = _agreement(equation, equation.invars[0])
        return [check, equation.replace(invars=[*check.outvars, *equation.invars[1:]])]

    def checked(test: Jaxpr) -> Jaxpr:
        check = _agreement(equation, test.outvars[0])
        return test.replace(eqns=[*test.eqns, check], outvars=check.outvars)

    return [with_bodies(equation, checked, ["cond_jaxpr"])]


def _reaches_chips(equation: JaxprEqn, axes: Collection[Hashable]) -> bool:
    if equation.primitive.name not in _SENDERS:
        return False
    tree, place = _SENDERS[equation.primitive.name]
    device = equation.params[tree].unflatten(equation.invars)[place]
    if isinstance(device, dict):  # it may name only a core
        return any(x in axes for key in device for x in (key if type(key) is tuple else [key]))
    return device is not None


def _agreement(branch: JaxprEqn, choice: Any) -> JaxprEqn:
    return branch.replace(
        primitive=_agree_p,
        invars=[choice],
        outvars=[Var(choice.aval)],
        params={"source": source_of(branch, None)},
        effects=frozenset(),
    )


def _lower_agreement(
    context: mlir.LoweringRuleContext, choice: mlir.ir.Value, source: Source | None
) -> Values:
    """After an error each device gets 0, which also ends a loop."""

    def check(choices: list[Arrays]) -> list[Arrays]:
        for number, own in enumerate(choices):
            if not np.array_equal(own, choices[0]):
                problem = (
                    f"devices 0 and {number} go different ways here, around a kernel that reaches "
                    "other chips; launch it on every device, and branch inside it with pl.when"
                )
                raise located(Error(problem), source)
        return choices

    if automatic_axes(context):  # XLA cannot call the host from here
        return [choice]
    return HostCall(context, context.avals_in, context.avals_out).from_all(check, [choice])


mlir.register_lowering(_agree_p, _lower_agreement)
