"""Translates a jaxpr to the IR, by tracing each equation with the rule for its primitive.

A rule takes the equation's operands, and as keywords its parameters and these:

- `avals_in` and `out`: the abstract values of the operands and of the first result;
- `context`: JAX's settings at the time that it traced the equation;
- `translator`: for a rule that has jaxprs of its own to translate.

Its results are cast to the types that JAX declares. A parameter that the rule's signature does not
name is an error, unless the `parameters` module lists it as harmless.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Flag, auto
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from jax.core import Atom
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from tpusim.errors import Error
from tpusim.importers.jaxpr import values
from tpusim.importers.jaxpr.parameters import require_known
from tpusim.importers.jaxpr.source_info import source_of
from tpusim.importers.jaxpr.values import JaxValue, Key, cast_to_aval, from_constant, is_empty
from tpusim.ir.builder import active, sourced_from
from tpusim.ir.source_locations import located
from tpusim.trace.numpy.float_bits import MAGNITUDE

RuleFunction = Callable[..., Any]


class Traits(Flag):
    NONE = 0
    GRAPH_ONLY = auto()
    KERNEL_ONLY = auto()
    SIGNLESS = auto()  # right for uint32 too, which is held as the int32 with the same bits
    DATA_MOVEMENT = auto()  # only copies elements, so it is right for uint32 and for random keys


class Rule(NamedTuple):
    function: RuleFunction
    traits: Traits = Traits.NONE
    index_operands: slice = slice(0)


def rules(traits: Traits, /, *functions: RuleFunction, **named: RuleFunction) -> dict[str, Rule]:
    """A table of rules that share their traits. Each of `functions` has its primitive's name."""
    named |= {function.__name__: function for function in functions}
    return {name: Rule(function, traits) for name, function in named.items()}


def without_parameters(function: RuleFunction) -> RuleFunction:
    """The rule function of a primitive whose result depends on its operands alone."""
    return lambda *operands, **_: function(*operands)


def unsupported(what: str, fix: str) -> Error:
    return Error(f"{what} is not supported; {fix}")


@dataclass(frozen=True)
class Translator:
    rules: Mapping[str, Rule]
    uint32_overrides: Mapping[str, RuleFunction]  # each also takes the `signed` rule function

    def run(self, jaxpr: Jaxpr | ClosedJaxpr, arguments: Sequence[JaxValue]) -> list[Any]:
        """The results of `jaxpr`. If it is not closed, its constants come first in `arguments`."""
        if isinstance(jaxpr, ClosedJaxpr):
            avals = [variable.aval for variable in jaxpr.jaxpr.constvars]
            return self.run(jaxpr.jaxpr, [*map(from_constant, jaxpr.consts, avals), *arguments])
        known = dict(zip((*jaxpr.constvars, *jaxpr.invars), arguments, strict=True))

        def read(atom: Atom) -> JaxValue:
            return from_constant(atom.val, atom.aval) if isinstance(atom, Literal) else known[atom]

        caller = active().pinned[-1] if active().pinned else None
        for equation in jaxpr.eqns:
            source = source_of(equation, caller)
            try:
                with sourced_from(source):
                    results = self._apply(equation, list(map(read, equation.invars)))
            except Error as error:
                located(error, source)
                raise
            known.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _apply(self, equation: JaxprEqn, operands: list[Any]) -> list[JaxValue]:
        name = equation.primitive.name
        avals_in = [atom.aval for atom in equation.invars]
        avals_out = [atom.aval for atom in equation.outvars]
        if name in values.LAYOUT_PRIMITIVES:
            avals_out = list(map(values.with_stand_in, avals_out))
        if avals_out and all(map(is_empty, avals_out)) and not equation.effects:
            return [cast_to_aval(None, aval) for aval in avals_out]
        function, traits, index_operands = self._rule_for(name)
        require_known(name, function, equation.params)
        for at in range(len(operands))[index_operands]:
            if values.is_uint32(avals_in[at]) and not is_empty(avals_in[at]):
                # An index of 2**31 or more looks negative as an int32. It is past any array's end.
                operands[at] = np.where(operands[at] < 0, MAGNITUDE, operands[at])
                avals_in[at] = avals_in[at].update(dtype=np.dtype(np.int32))
        moves_data = Traits.DATA_MOVEMENT in traits
        is_signless = moves_data or Traits.SIGNLESS in traits
        if not is_signless and any(map(values.is_uint32, avals_in)):
            if name not in self.uint32_overrides:
                raise unsupported(f"the JAX primitive {name} on uint32", "cast to int32 first")
            function = partial(self.uint32_overrides[name], signed=function)
        out = avals_out[0] if avals_out else None
        extras = dict(avals_in=avals_in, out=out, context=equation.ctx, translator=self)

        def call(*arguments: object) -> Any:
            results = function(*arguments, **equation.params, **extras)
            return results if equation.primitive.multiple_results else [results]

        if moves_data and any(isinstance(x, Key) for x in operands):
            words = (call(*(x[i] if isinstance(x, Key) else x for x in operands)) for i in (0, 1))
            return list(map(cast_to_aval, map(Key, *words), avals_out))
        return list(map(cast_to_aval, call(*operands) or (), avals_out))

    def _rule_for(self, name: str) -> Rule:
        if (rule := self.rules.get(name)) is None:
            raise unsupported(
                f"the JAX primitive {name}", "compute it before the run, or from others"
            )
        in_kernel = active().in_kernel
        if (Traits.GRAPH_ONLY if in_kernel else Traits.KERNEL_ONLY) in rule.traits:
            place = "in" if in_kernel else "outside"
            raise Error(f"the JAX primitive {name} is not supported {place} a Pallas kernel")
        return rule
