"""Reads a module's text into plain data, refusing unsupported operations and types by line."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import repeat
from pathlib import Path
from typing import Any

from tpusim.errors import Error
from tpusim.importers.stablehlo.attribute_names import names_to_read
from tpusim.importers.stablehlo.attributes import read_attribute, read_tensor_type, read_type
from tpusim.importers.stablehlo.control_flow_rules import CONSTRAINTS
from tpusim.importers.stablehlo.manual_regions import MANUAL, with_manual_regions
from tpusim.importers.stablehlo.mlir_bindings import ir, new_context
from tpusim.importers.stablehlo.module import Block, Operation, Variable
from tpusim.importers.stablehlo.rule_table import RULES
from tpusim.importers.stablehlo.sharding_attributes import Shardings
from tpusim.importers.stablehlo.sharding_text import read_groups
from tpusim.ir import Source
from tpusim.ir.source_locations import located_errors, warn

MAX_OPERATIONS = 1_000_000  # with every call inlined
DEEPEST = 50  # calls and regions within one another
MAX_BRACKETS = 100  # within one another: MLIR's parser recurses, with no limit of its own

_TOKEN = re.compile(r'"(?:[^"\\\n]++|\\.)*+"|//.*|->|(?:#[\w.$-]++\s*=\s*)?\bloc\(|[(\[{<>}\])]')
_ESCAPES = re.compile(r"\\(?:\\|[89a-fA-F][0-9a-fA-F](?:\\[89a-fA-F][0-9a-fA-F])*+)")

# These depend on how many bits a number has, so they cannot take an i64 narrowed to 32.
_ON_BITS = ("bitcast_convert", "count_leading_zeros", "popcnt", "shift_left", "shift_right_logical")
# These may give an i64 that does not fit in 32 bits, from operands that do.
_GROWING = {"add", "subtract", "multiply", "power", "negate", "abs", "chlo.square"}
_GROWING |= {"dot", "dot_general", "convolution"}
# The machine has a shorter way than their bodies.
_OWN_COMPOSITES = ("chlo.erf", "chlo.ragged_dot", "chlo.top_k")
_DONOR = re.compile(r"[{ ](tf\.aliasing_output = |jax\.buffer_donor = true)")
_NESTED_ATTRIBUTES = ("composite_attributes", "mhlo.attributes")


def read_main(text: str, path: Path) -> Block:
    """The function `main`, or else the only public one, with all that it calls."""
    with _parsed(text, path) as module:
        reader = _Reader(module, text, path)
        public = [
            name
            for name, function in reader.functions.items()
            if "private" not in str(dict(function.attributes).get("sym_visibility"))
        ]
        if "main" not in reader.functions and len(public) != 1:
            others = f"{len(public)} public functions" if public else "no public function"
            raise Error(f"{path} has {others}, and no @main; give that name to the one to run")
        name = "main" if "main" in reader.functions else public[0]
        main = _with_donors(reader.function(name), reader.functions[name])
        main = replace(main, devices=reader.shardings.devices)
    if reader.narrowed:
        warn(
            "this computes in i64, which the machine narrows to i32, so a value past 2^31 comes "
            "out wrong; cast to i32 before you export",
            reader.narrowed,
        )
    return main


def _with_donors(main: Block, function: ir.Operation) -> Block:
    attributes: Any = dict(function.attributes).get("arg_attrs", ())
    marks = zip(main.parameters, attributes, strict=False)
    return replace(main, donated=frozenset(x for x, own in marks if _DONOR.search(str(own))))


@contextmanager
def _parsed(text: str, path: Path) -> Iterator[ir.Module]:
    """The verified module, in which each operation's location is its line of `text`."""
    with new_context():
        try:
            module = ir.Module.parse(_without_locations(_with_readable_names(text), path))
        except ir.MLIRError as error:
            first = error.error_diagnostics[0]
            problem = " ".join(first.message.split())[:300]
            source = _source_of(first.location, path)
            raise Error(f"{source}: not valid StableHLO: {problem}") from None
        yield module


def _source_of(location: ir.Location, path: Path) -> Source:
    found = re.search(r":(\d+):", str(location))
    return Source(str(path), int(found[1]) if found else 1)


def _with_readable_names(text: str) -> str:
    """Escaped bytes that are not UTF-8 become text: in a name, they can abort the bindings."""

    def readable(escapes: re.Match[str]) -> str:
        try:
            bytes.fromhex(escapes[0].replace("\\", "")).decode()
        except UnicodeDecodeError:
            return escapes[0].replace("\\", "\\\\")
        return escapes[0]

    return _ESCAPES.sub(readable, text)


def _without_locations(text: str, path: Path) -> str:
    """Drop each `loc(...)`, which would hide the line of the file, and keep every line's number."""
    kept, copied, depth, inside = [], 0, 0, None
    for token in _TOKEN.finditer(text):
        if text[token.start()] in '"/-':
            continue
        if text[token.end() - 1] in "([{<":
            if inside is None and token[0].endswith("loc("):
                inside, start = depth, token.start()
            if (depth := depth + 1) > MAX_BRACKETS:
                line = text.count("\n", 0, token.start()) + 1
                raise Error(f"{Source(str(path), line)}: brackets nest over {MAX_BRACKETS} deep")
        elif (depth := max(depth - 1, 0)) == inside:
            kept += [text[copied:start], "\n" * text.count("\n", start, token.end())]
            copied, inside = token.end(), None
    return "".join([*kept, text[copied:]])


class _Reader:
    def __init__(self, module: ir.Module, text: str, path: Path) -> None:
        self.text, self.path, self.shardings = text, path, Shardings(module)
        self.functions = {
            _string(op, "sym_name"): op
            for op in (each.operation for each in module.body.operations)
            if op.name == "func.func"
        }
        self.read: dict[str, Block | None] = {}  # `None` while it is being read
        self.depths: dict[Block, int] = {}
        self.variables: dict[ir.Value[ir.Type], Variable] = {}
        self.depth = 0
        self.narrowed: Source | None = None  # the first operation that needs its 64 bits

    def function(self, name: str) -> Block:
        if name not in self.read:
            self.read[name] = None
            with located_errors(_source_of(self.functions[name].location, self.path)):
                inputs, outputs = self.shardings.of_signature(self.functions[name])
                self.read[name] = self.block(self.functions[name].regions[0], inputs, outputs)
        if (block := self.read[name]) is None:
            raise Error(f"@{name} calls itself, which is not supported; use a while loop")
        return block

    def block(
        self, region: ir.Region, inputs: Sequence[str] = (), outputs: Sequence[str] = ()
    ) -> Block:
        """A function may give the shardings of its `inputs` and `outputs`."""
        if len(region.blocks) != 1:
            raise Error(f"a body of {len(region.blocks)} blocks is not supported; it needs one")
        self.depth += 1
        _require_shallow(self.depth)
        (own,) = region.blocks
        parameters = self.defined(own.arguments, inputs)
        *body, last = (each.operation for each in own.operations)
        operations = tuple(self.operation(op) for op in body if not self.is_skipped(op))
        if last.name not in ("func.return", "stablehlo.return", "sdy.return"):
            self.operation(last)
        inner = [block for op in operations for block in op.blocks]
        size = len(operations) + sum(block.size for block in inner)
        if size > MAX_OPERATIONS:
            raise Error(f"with its calls written out, this has over {MAX_OPERATIONS:,} operations")
        results = self.used(last.operands)
        operations = with_manual_regions(operations, results)
        block = Block(parameters, operations, results, size, result_shardings=tuple(outputs))
        self.depths[block] = 1 + max(map(self.depths.__getitem__, inner), default=0)
        _require_shallow(self.depths[block])
        self.depth -= 1
        return block

    def is_skipped(self, op: ir.Operation) -> bool:
        """A scalar's constraint says nothing, and would hide which reducer a region is."""
        if _key(op) not in CONSTRAINTS or len(op.results) != 1:
            return False
        kind = op.results[0].type
        is_scalar = isinstance(kind, ir.RankedTensorType) and not kind.rank
        if is_skipped := is_scalar and [x.type for x in op.operands] == [kind]:
            self.variables[op.results[0]] = self.variables[op.operands[0]]
        return is_skipped

    def operation(self, op: ir.Operation) -> Operation:
        source = _source_of(op.location, self.path)
        with located_errors(source):
            name, shardings = _name(op), self.shardings.of(op.attributes, len(op.results))
            results, given = self.defined(op.results, shardings), _attributes(name, op)
            if name in _ON_BITS and any("i64>" in str(x.type) for x in (*op.operands, *op.results)):
                raise Error(f"{op.name} is not supported on i64, which narrows to 32 bits; use i32")
            if _may_outgrow_32_bits(name, op):
                self.narrowed = self.narrowed or source
            attributes = {
                x: read_attribute(given[x], self.resource) for x in names_to_read(name, given)
            }
            if isinstance(groups := attributes.get("replica_groups"), str):
                attributes["replica_groups"] = read_groups(self.shardings.with_meshes(groups))
            if name == MANUAL:
                attributes |= {
                    x: self.shardings.listed(given[x]) for x in given if "shardings" in x
                }
            if name in ("func.call", "composite"):
                callee = _string(op, "callee" if name == "func.call" else "decomposition")
                blocks: tuple[Block, ...] = (self.function(callee),)
            else:
                blocks = tuple(map(self.block, op.regions))
            return Operation(name, self.used(op.operands), results, attributes, blocks, source)

    def defined(
        self, values: Iterable[ir.Value[ir.Type]], shardings: Sequence[str]
    ) -> tuple[Variable, ...]:
        pairs = zip(values, shardings or repeat(""), strict=False)
        self.variables.update((x, Variable(read_type(x.type), sharding)) for x, sharding in pairs)
        return self.used(values)

    def used(self, values: Iterable[ir.Value[ir.Type]]) -> tuple[Variable, ...]:
        return tuple(self.variables[value] for value in values)

    def resource(self, name: str) -> bytes:
        if name not in self.blobs:
            raise Error(f"the data of the constant {name} is missing; export it with its weights")
        return bytes.fromhex(self.text[slice(*self.blobs[name])])

    @cached_property
    def blobs(self) -> dict[str, tuple[int, int]]:
        """Where each resource's digits are, past its alignment. The bindings do not give them."""
        pattern = re.compile(r'("[^"\n]*+"|(?<![\w.$])[\w.$]++): *"0x\w{8}(\w*+)"')
        start = self.text.rfind("{-#")
        return {found[1]: found.span(2) for found in pattern.finditer(self.text, max(start, 0))}


def _key(op: ir.Operation) -> str:
    """The operation's key in the table of rules."""
    name = op.name.removeprefix("stablehlo.")
    if name == "custom_call":
        return "@" + _string(op, "call_target_name")
    is_own = name == "composite" and _string(op, "name") in _OWN_COMPOSITES
    return _string(op, "name") if is_own else name


def _name(op: ir.Operation) -> str:
    if (name := _key(op)) not in RULES:
        is_custom = op.name == "stablehlo.custom_call"
        shown = f"{op.name} {ir.FlatSymbolRefAttr.get(name[1:])}" if is_custom else op.name
        raise Error(f"{shown} is not supported; docs/importing.md lists the operations that are")
    return name


def _string(op: ir.Operation, name: str) -> str:
    """An attribute that is a string or a symbol."""
    attribute: Any = op.attributes[name]
    return str(attribute.value)


def _attributes(name: str, op: ir.Operation) -> dict[str, ir.Attribute]:
    """Its attributes. A custom call, or a composite with its own rule, nests more in a dict."""
    given = dict(op.attributes)
    for key in _NESTED_ATTRIBUTES if name != "composite" else ():
        if isinstance(nested := given.get(key), ir.DictAttr):
            given |= {nested[i].name: nested[i].attr for i in range(len(nested))}
    return given


def _may_outgrow_32_bits(name: str, op: ir.Operation) -> bool:
    if name not in (*_GROWING, "convert") or "i64>" not in str(op.results[0].type):
        return False
    return name != "convert" or read_tensor_type(op.operands[0].type).format.is_float


def _require_shallow(depth: int) -> None:
    if depth > DEEPEST:
        raise Error(f"calls and regions nest over {DEEPEST} deep; inline some before you export")
