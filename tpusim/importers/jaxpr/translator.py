"""Translates a jaxpr to the IR, by tracing each equation with the rule for its primitive.

A rule takes the equation's operands, and as keywords its parameters and these:

- `avals_in` and `out`: the abstract values of the operands and of the first result;
- `context`: JAX's settings at the time that it traced the equation;
- `translator`: for a rule that has jaxprs of its own to translate.

Its results are cast to the types that JAX declares. A parameter that the rule's signature does not
name is an error, unless the `parameters` module lists it as harmless.

An equation that is refused gives placeholders and the translation goes on, so that one error can
list everything that a program lacks.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Flag, auto
from typing import Any, NamedTuple

import jax
from jax.core import Atom, ShapedArray
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from tpusim.errors import Error
from tpusim.importers.jaxpr import values
from tpusim.importers.jaxpr.jax_internals import AbstractRef, jaxprs_in_params
from tpusim.importers.jaxpr.parameters import require_known, unknown_parameters
from tpusim.importers.jaxpr.refusals import Refusals, misplaced, missing_rule, problems_of
from tpusim.importers.jaxpr.releases import parameters_of
from tpusim.importers.jaxpr.shardings import as_stated
from tpusim.importers.jaxpr.source_info import source_of
from tpusim.importers.jaxpr.tpu_lowering import warn_if_jax_refuses
from tpusim.importers.jaxpr.values import JaxValue, Key, cast_to_aval, is_empty
from tpusim.importers.jaxpr.weights import from_captured
from tpusim.ir import Source
from tpusim.ir.builder import active, recording, sourced_from
from tpusim.trace.tracer import Array

RuleFunction = Callable[..., Any]

_LAUNCHES = ("pallas_call", "mpmd_map", "core_map")  # whose jaxprs are kernels


class Traits(Flag):
    NONE = 0
    GRAPH_ONLY = auto()
    KERNEL_ONLY = auto()
    DATA_MOVEMENT = auto()  # only copies elements, so it is right for each word of random keys


class Rule(NamedTuple):
    function: RuleFunction
    traits: Traits = Traits.NONE


def rules(traits: Traits, /, *functions: RuleFunction, **named: RuleFunction) -> dict[str, Rule]:
    """A table of rules that share their traits. Each of `functions` has its primitive's name."""
    named |= {function.__name__: function for function in functions}
    return {name: Rule(function, traits) for name, function in named.items()}


def without_parameters(function: RuleFunction) -> RuleFunction:
    """The rule function of a primitive whose result depends on its operands alone."""
    return lambda *operands, **_: function(*operands)


@dataclass(frozen=True)
class Translator:
    rules: Mapping[str, Rule]
    placeholder_ref: Callable[[AbstractRef], JaxValue]
    is_survey: bool = False  # whether it only looks for problems, in a jaxpr that no rule reached

    def run(self, jaxpr: Jaxpr | ClosedJaxpr, arguments: Sequence[JaxValue | None]) -> list[Any]:
        """The results of `jaxpr`. If it is not closed, its constants come first in `arguments`."""
        constants: dict[Atom, Any] = {}
        if isinstance(closed := jaxpr, ClosedJaxpr):  # in a later JAX, every jaxpr is
            jaxpr = closed.jaxpr
            if len(arguments) == len(jaxpr.invars):
                constants = dict(zip(jaxpr.constvars, closed.consts, strict=True))
        inputs = jaxpr.invars if constants else (*jaxpr.constvars, *jaxpr.invars)
        known: dict[Atom, JaxValue | None] = dict(zip(inputs, arguments, strict=True))
        caller = active().pinned[-1] if active().pinned else None
        errors: list[tuple[Error, Source | None]] = []

        def read(atom: Atom) -> JaxValue | None:
            return from_captured(atom.val, atom.aval) if isinstance(atom, Literal) else known[atom]

        for variable, constant in constants.items():
            try:
                known[variable] = from_captured(constant, variable.aval)
            except Error as error:
                errors.append((error, caller))
                known[variable] = self._placeholder(variable)
        for equation in jaxpr.eqns:
            source = source_of(equation, caller)
            with sourced_from(source):
                try:
                    results = self._apply(equation, list(map(read, equation.invars)))
                    if equation.primitive.name in _LAUNCHES and not self.is_survey:
                        warn_if_jax_refuses(equation, source)
                except Exception as error:
                    if isinstance(error, Error):
                        errors += [(each, source) for each in self._all_errors(equation, error)]
                    elif not errors and not self.is_survey:  # or else a placeholder upset the rule
                        raise
                    results = list(map(self._placeholder, equation.outvars))
            known.update(zip(equation.outvars, results, strict=True))
        if errors:
            raise Refusals(problems_of(errors), jaxpr)
        return list(map(read, jaxpr.outvars))

    def call(
        self,
        function: Callable[..., object],
        operands: Sequence[JaxValue],
        types: Sequence[ShapedArray | jax.ShapeDtypeStruct],
    ) -> list[Any]:
        """The results of a JAX function, for a primitive that JAX defines by one."""
        return self.run(jax.make_jaxpr(function)(*types), operands)

    def _all_errors(self, equation: JaxprEqn, first: Error) -> Iterator[Error]:
        """A rule stops at its first error, so look for the equation's others."""
        yield first
        if rule := self.rules.get(equation.primitive.name):
            yield from unknown_parameters(
                equation.primitive.name, rule.function, parameters_of(equation)
            )
        yield from values.dtype_errors(x.aval for x in (*equation.invars, *equation.outvars))
        in_kernel, source = active().in_kernel, active().pinned[-1]
        in_kernel |= equation.primitive.name in _LAUNCHES
        for body in jaxprs_in_params(equation.params):
            if not isinstance(first, Refusals) or body is not first.jaxpr:
                yield from self._survey(body, in_kernel, source)

    def _survey(self, jaxpr: Jaxpr, in_kernel: bool, caller: Source | None) -> list[Error]:
        inputs = (*jaxpr.constvars, *jaxpr.invars)
        errors = values.dtype_errors(x.aval for x in inputs)
        with recording(in_kernel=in_kernel), sourced_from(caller):
            try:
                replace(self, is_survey=True).run(jaxpr, list(map(self._placeholder, inputs)))
            except Error as error:
                errors.append(error)
        return errors

    def _placeholder(self, variable: Atom) -> JaxValue | None:
        """A value that nothing computes, or `None` if the machine has no such type."""
        aval = variable.aval
        with suppress(Error):
            if isinstance(aval, AbstractRef):
                return self.placeholder_ref(aval)
            if isinstance(aval, ShapedArray):
                return values.placeholder(aval)
        return None

    def _apply(self, equation: JaxprEqn, operands: list[Any]) -> list[JaxValue | None]:
        name = equation.primitive.name
        avals_in = [atom.aval for atom in equation.invars]
        avals_out = [atom.aval for atom in equation.outvars]
        if avals_out and all(map(is_empty, avals_out)) and not equation.effects:
            return [cast_to_aval(None, aval) for aval in avals_out]
        function, traits = self._rule_for(equation)
        require_known(name, function, parameters := parameters_of(equation))
        # A survey has no grid for a rule such as that of `program_id` to ask about.
        if any(x is None for x in operands) or (self.is_survey and not operands):
            raise Refusals({})
        out = avals_out[0] if avals_out else None
        extras = dict(avals_in=avals_in, out=out, context=equation.ctx, translator=self)

        def call(*arguments: object) -> Any:
            results = function(*arguments, **parameters, **extras)
            is_list = equation.primitive.multiple_results and not isinstance(results, Array)
            return results if is_list else [results]

        if Traits.DATA_MOVEMENT in traits and any(isinstance(x, Key) for x in operands):
            words = (call(*(x[i] if isinstance(x, Key) else x for x in operands)) for i in (0, 1))
            results = list(map(Key, *words))
        else:
            results = call(*operands) or []
        pairs = zip(results, avals_out, strict=False)
        return [as_stated(cast_to_aval(x, aval), aval, parameters) for x, aval in pairs]

    def _rule_for(self, equation: JaxprEqn) -> Rule:
        name, in_kernel = equation.primitive.name, active().in_kernel
        if (rule := self.rules.get(name)) is None:
            raise missing_rule(equation, in_kernel)
        if (Traits.GRAPH_ONLY if in_kernel else Traits.KERNEL_ONLY) in rule.traits:
            raise misplaced(name, in_kernel)
        return rule
