"""From an exported graph of ATen operators to the IR, a node at a time."""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import fx
from torch.export.graph_signature import InputKind, OutputKind

from tpusim.errors import Error
from tpusim.importers.pytorch import complex_rules
from tpusim.importers.pytorch.complex_rules import Complex
from tpusim.importers.pytorch.exporter import Export
from tpusim.importers.pytorch.rule_table import name_of, rule_for
from tpusim.importers.pytorch.tensors import format_for, has_format, to_array
from tpusim.importers.xla.arithmetic_ops import convert
from tpusim.ir import Source
from tpusim.ir.builder import sourced_from, weight
from tpusim.ir.source_locations import located, user_source, warn
from tpusim.ir.types import Shape
from tpusim.numerics.casts import admit
from tpusim.trace.data_movement import broadcast_to
from tpusim.trace.promotion import as_array
from tpusim.trace.tracer import Array, ArrayLike, DuckArray

_NAMED_MODULES = 3  # for each operator that is not supported
_WRITES_TO_THE_MODULE = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)


def translate(exported: Export, inputs: Sequence[DuckArray]) -> list[DuckArray]:
    """The results of the call. What it writes to its arguments and buffers is not kept."""
    program, caller = exported.program, user_source()
    _require_rules(exported, caller)
    given, state = iter(inputs), program.state_dict | program.constants
    weights: dict[int, DuckArray | Complex] = {}  # tied ones are one tensor
    operands: list[object] = []
    with sourced_from(None):
        for spec in program.graph_signature.input_specs:
            if spec.kind is InputKind.USER_INPUT:
                operands.append(next(given))
            elif spec.kind is InputKind.TOKEN:
                operands.append(np.empty(0, np.float32))
            else:
                tensor = state[spec.target]
                if id(tensor) not in weights:
                    weights[id(tensor)] = _weight(exported.path(spec.target), tensor)
                operands.append(weights[id(tensor)])
    results = _run(exported, caller, program.graph_module, *operands)
    if any(isinstance(x, Complex) for x in results):
        raise located(Error("a result is complex; return torch.view_as_real of it"), caller)
    specs = program.graph_signature.output_specs
    if written := [exported.path(x.target) for x in specs if x.kind in _WRITES_TO_THE_MODULE]:
        names = ", ".join(written[:_NAMED_MODULES]) + ", ..." * (len(written) > _NAMED_MODULES)
        fix = "to carry state from run to run, take it as an argument and return it"
        warn(f"the module writes to {names}, and a run does not keep that; {fix}", caller)
    return [x for x, s in zip(results, specs, strict=True) if s.kind is OutputKind.USER_OUTPUT]


def _weight(name: str, tensor: torch.Tensor) -> DuckArray | Complex:
    if tensor.is_complex():
        return complex_rules.view_as_complex(
            Array(weight(name, to_array(torch.view_as_real(tensor))))
        )
    values = to_array(tensor)
    if isinstance(values, Shape):
        return Array(weight(name, values))
    if not values.size:
        return values
    if (array := admit(values)) is not values:
        array.flags.writeable = False  # a copy, which nothing will change
    return Array(weight(name, array))


def _run(exported: Export, caller: Source | None, module: fx.GraphModule, *operands: object) -> Any:
    values: dict[fx.Node, Any] = {}
    given = iter(operands)
    for node in module.graph.nodes:
        args, keywords = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
        if node.op == "output":
            return args[0]
        if node.op == "placeholder":
            values[node] = next(given)
        elif node.op == "get_attr":  # the body of a branch or a loop
            values[node] = partial(_run, exported, caller, getattr(module, node.target))
        else:
            source = exported.source_of(node, caller)
            try:
                with sourced_from(source):
                    values[node] = _applied(node, args, keywords)
            except Error as error:
                raise located(error, source) from None
    raise AssertionError("a graph ends in its output")


def _applied(node: fx.Node, args: Any, keywords: Any) -> object:
    wanted = node.meta.get("val")
    if isinstance(wanted, torch.Tensor) and not wanted.numel():
        return np.empty(wanted.shape, format_for(wanted.dtype).dtype)
    if node.target is operator.getitem:
        if args[1] >= len(args[0]):
            raise Error(f"result {args[1]} of {name_of(node.args[0].target)} is not supported")
        found = args[0][args[1]]
        found = found() if callable(found) else found  # a rule may put off one that is seldom used
    else:
        rule = _rule_of(node)
        assert rule
        found = rule(node, args, keywords)
    return _conformed(found, wanted) if isinstance(wanted, torch.Tensor) else found


def _conformed(found: Any, wanted: torch.Tensor) -> Array | Complex:
    def part(x: ArrayLike) -> Array:
        fmt = format_for(wanted.dtype.to_real())
        return broadcast_to(convert(as_array(x), fmt), tuple(wanted.shape))

    return Complex(part(found.real), part(found.imag)) if wanted.is_complex() else part(found)


def _rule_of(node: fx.Node) -> Callable[..., object] | None:
    rule, made = rule_for(node.target), _tensors(node)
    if not any(x.is_complex() for x in (*made, *_operands(node))):
        return rule.apply if rule else None
    name = name_of(node.target).removeprefix("aten.")
    if rule and name in complex_rules.MOVING and made[0].is_complex():
        return partial(complex_rules.on_each_part, rule)
    return complex_rules.RULES[name].apply if name in complex_rules.RULES else None


def _require_rules(exported: Export, caller: Source | None) -> None:
    """Names every operator that cannot run, and not only the first."""
    missing: dict[str, dict[str, None]] = defaultdict(dict)
    for node in _calls(exported.program.graph_module):
        if problem := _why_unsupported(node):
            source = exported.source_of(node, caller)
            place = f"{source.scope} ({source})" if source and source.scope else str(source)
            missing[problem][place] = None
    lines = []
    for problem, places in missing.items():
        more = len(places) - _NAMED_MODULES
        named = ", ".join([*places][:_NAMED_MODULES]) + f" and {more} more" * (more > 0)
        lines.append(f"\n  {problem}, in {named}")
    if lines:
        count = f"{len(lines)} operators are" if len(lines) > 1 else "an operator is"
        fix = "\nReplace those modules, or run the parts before and after them"
        raise located(Error(f"{count} not supported:{''.join(lines)}{fix}"), caller)


def _calls(root: fx.GraphModule) -> Iterator[fx.Node]:
    for module in root.modules():
        if isinstance(module, fx.GraphModule):
            yield from (x for x in module.graph.nodes if x.op == "call_function")


def _why_unsupported(node: fx.Node) -> str | None:
    if node.target is operator.getitem:
        return None
    name, made = name_of(node.target), _tensors(node)
    if _has_unknown_size(made) and not _has_unknown_size(_operands(node)):
        return f"{name}, whose result's size depends on values"
    if not _rule_of(node):
        return name + " of complex numbers" * bool(rule_for(node.target))
    return next((f"{name} of {x.dtype}" for x in made if not has_format(x.dtype.to_real())), None)


def _operands(node: fx.Node) -> list[torch.Tensor]:
    return [x for operand in node.all_input_nodes for x in _tensors(operand)]


def _tensors(node: fx.Node) -> list[torch.Tensor]:
    value = node.meta.get("val")
    values = value if isinstance(value, list | tuple) else [value]
    return [x for x in values if isinstance(x, torch.Tensor)]


def _has_unknown_size(tensors: Sequence[torch.Tensor]) -> bool:
    return any(not isinstance(size, int) for x in tensors for size in x.shape)
