"""Reads the text that `graph_text` prints. docs/graphs.md describes it."""

import base64
from collections.abc import Callable, Sequence
from dataclasses import Field, fields
from typing import Any

import numpy as np

from tpusim.errors import Error, suggest
from tpusim.ir import ops
from tpusim.ir.graph import IN_THE_RESULT_TYPE, Op, Region, Source, Value, attributes_of_type
from tpusim.ir.lexer import Tokens, shown
from tpusim.ir.printer import HEADER, VERSION
from tpusim.ir.traits import Trait
from tpusim.ir.types import Ints, Padding, Shape
from tpusim.ir.verifier import verify_op
from tpusim.numerics import alu
from tpusim.numerics.formats import BOOL, E2M1, F32, INT32, NAN_WORD, HostArray

MAX_CHARACTERS = 1 << 28
MAX_LINES = 500_000
MAX_DEPTH = 32

# A constant is written as a number, and a kernel cannot be read back.
READABLE = {
    opcode: definition
    for opcode, definition in ops.DEFINITIONS.items()
    if not definition.has(Trait.KERNEL_ONLY) and definition not in (ops.Constant, ops.KernelCall)
}
# By the type that an op's definition gives the attribute.
_READERS: dict[object, Callable[[Tokens], object]] = {
    int: Tokens.whole,
    float: Tokens.real,
    str: Tokens.string,
    str | None: Tokens.string,
    tuple[str, ...]: lambda tokens: tokens.listed(tokens.string),
    Ints: Tokens.wholes,
    **dict.fromkeys(
        (tuple[Ints, ...], tuple[Ints, ...] | None), lambda tokens: tokens.listed(tokens.wholes)
    ),
    Padding: lambda tokens: tokens.listed(lambda: tokens.pair(tokens.whole)),
    tuple[Ints, Ints]: lambda tokens: tokens.pair(tokens.wholes),
}


def parse_graph(text: str, name: str = "graph") -> Region:
    """Each op's source, and each error, is `name` and a line of the text."""
    if not isinstance(text, str):
        raise Error(f"a graph's text is a str, not {type(text).__name__}; decode it as UTF-8")
    if len(text) > MAX_CHARACTERS or max(text.count("\n"), text.count("\r")) > MAX_LINES:
        raise Error(
            f"{name}: a graph's text has at most {MAX_LINES:,} lines and {MAX_CHARACTERS:,} "
            "characters; use loops for layers that repeat, and pass weights as inputs"
        )
    parser = _Parser(text, str(name))
    try:
        return parser.graph()
    except Error as error:
        raise Error(f"{name}:{parser.line}: {error}") from None


class _Parser:
    def __init__(self, text: str, name: str) -> None:
        lines = text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n").split("\n")
        self.lines = enumerate(lines, 1)
        self.name, self.line = name, 1

    def advance(self, wanted: str | None) -> Tokens:
        """The next line that holds anything. If nothing is `wanted`, there need be none."""
        for number, text in self.lines:
            self.line = number
            if (tokens := Tokens(text)).next:
                return tokens
        if wanted:
            raise Error(f"the text ends before {wanted}")
        return Tokens("")

    def graph(self) -> Region:
        tokens = self.advance(first := f"its first line, '{HEADER} {VERSION}'")
        if not all(map(tokens.accept, HEADER.split())):
            raise Error(f"this is not a graph's text, which starts with {first}")
        if (version := tokens.whole()) != VERSION:
            raise Error(
                f"the text has format {version}, and this tpusim reads {VERSION}; upgrade tpusim"
            )
        tokens.expect("")
        region = self.region("main", {}, 0)
        if (tokens := self.advance(None)).next:
            tokens.fail("the end of the text")
        return region

    def region(self, title: str, names: dict[str, Value], depth: int) -> Region:
        if depth > MAX_DEPTH:
            raise Error(f"branches, loops and calls nest at most {MAX_DEPTH} deep")
        tokens, outside = self.advance(f"'{title}(...) {{'"), len(names)
        tokens.expect(title, "(")
        region = Region(_define(tokens.separated(lambda: _declared(tokens), ")"), names))
        tokens.expect("{", "")
        constants: dict[tuple[Shape, int], Value] = {}

        def operand() -> Value:
            if tokens.is_scalar():
                return self.constant(tokens.scalar(), region, constants)
            if tokens.next not in names:
                tokens.fail("a number, or a value that is defined above and in reach")
            return names[tokens.take()]

        while (tokens := self.advance(f"the '}}' of {title}")).next not in ("}", "return"):
            region.ops.append(self.op(tokens, operand, names, depth))
        if tokens.accept("return"):
            region.results = tokens.separated(operand, "")
            tokens = self.advance(f"the '}}' of {title}")
        tokens.expect("}", "")
        for _ in range(len(names) - outside):
            names.popitem()
        return region

    def constant(
        self, number: float, region: Region, known: dict[tuple[Shape, int], Value]
    ) -> Value:
        kind = Shape((), {bool: BOOL, int: INT32, float: F32}[type(number)])
        word = int(_array([number], kind).astype(kind.format.wide.dtype).view(np.int32))
        word = word if number == number else NAN_WORD
        if (kind, word) not in known:
            known[kind, word] = Value(kind, word)
            region.ops.append(ops.constant_op(known[kind, word], Source(self.name, self.line)))
        return known[kind, word]

    def op(
        self, tokens: Tokens, operand: Callable[[], Value], names: dict[str, Value], depth: int
    ) -> Op:
        has_results, line = tokens.next.startswith("%"), self.line
        results = tokens.separated(lambda: _declared(tokens), "=") if has_results else ()
        types = [kind for _, kind in results]
        op = _op(tokens, operand, types, Source(self.name, line))
        inside = {} if op.has(Trait.ISOLATED) else names
        op.regions = tuple(self.region(title, inside, depth + 1) for title in op.region_titles)
        self.line = line
        verify_op(op)
        if (given := op.result_types()) != types:
            raise Error(f"this {op.opcode} gives {given}, not {types}")
        op.results = _define(results, names)
        return op


def _declared(tokens: Tokens) -> tuple[str, Shape]:
    if len(tokens.next) < 2 or tokens.next[0] != "%":
        tokens.fail("a name such as %x")
    name = tokens.take()
    tokens.expect(":")
    return name, tokens.type()


def _define(declared: tuple[tuple[str, Shape], ...], names: dict[str, Value]) -> tuple[Value, ...]:
    for name, kind in declared:
        if name in names:
            raise Error(f"{shown(name)} is defined twice")
        names[name] = Value(kind)
    return tuple(names[name] for name, _ in declared)


def _op(tokens: Tokens, operand: Callable[[], Value], types: list[Shape], source: Source) -> Op:
    """An op with its operands and its attributes."""
    opcode = tokens.take()
    if opcode == ops.KernelCall.opcode:
        raise Error("a kernel prints, but cannot be read back; run the Python that defines it")
    if (definition := READABLE.get(opcode)) is None:
        raise Error(f"unknown op {shown(opcode)}; {suggest(opcode[:40], sorted(READABLE))}")
    is_single = not definition.region_titles and definition not in (ops.Expect, ops.Adagrad)
    if is_single and len(types) != 1:
        raise Error(f"{opcode} has one result, as in '%y: f32[8] = {opcode} ...'")
    declared = {x.name: x for x in fields(definition) if x.name in definition.attribute_names}
    keys = [*declared, *["low_pass"] * issubclass(definition, ops.Contraction)]
    operands: list[Value] = []
    found: dict[str, Any] = {}
    for kind in types[:1]:
        found = {key: value for key, value in attributes_of_type(kind).items() if key in declared}

    def argument() -> None:
        if (key := tokens.next) not in keys or key in IN_THE_RESULT_TYPE:
            if not (key.startswith("%") or tokens.is_scalar()):
                tokens.fail(" or ".join(["an operand", *(f"{k}=" for k in keys if k not in found)]))
            operands.append(operand())
            return
        if key in found:
            raise Error(f"{key} is given twice")
        tokens.expect(key, "=")
        is_declared = key in declared
        found[key] = _attribute(tokens, declared[key], types) if is_declared else tokens.whole(0, 1)

    tokens.separated(argument, "")
    required = (key for key, attribute in declared.items() if attribute.default is not None)
    if missing := [f"{key}=" for key in required if key not in found]:
        raise Error(f"{opcode} needs {' and '.join(missing)}")
    if found.pop("low_pass", 0):
        source = source._replace(scope=ops.LOW_PASS)
    return definition(tuple(operands), source=source, **found)


def _attribute(tokens: Tokens, attribute: Field[object], types: list[Shape]) -> object:
    if attribute.name == "array":
        return _literal(tokens, types[0])
    if limits := attribute.metadata.get("range"):
        return tokens.whole(*limits)
    if choices := attribute.metadata.get("choices"):
        if tokens.next not in choices:
            tokens.fail(f"one of {', '.join(choices)}")
        name = tokens.take()
        return name if attribute.type is str else alu.function(name, types[0].format.is_float)
    return _READERS[attribute.type](tokens)


def _literal(tokens: Tokens, kind: Shape) -> HostArray:
    fmt = kind.format
    if tokens.next == "...":
        raise Error("this literal's data was left out; print the graph in full, not in brief")
    if tokens.next == "[":
        if fmt.is_float or fmt is BOOL:
            return _array(tokens.listed(tokens.truth if fmt is BOOL else tokens.real), kind)
        return _array(tokens.listed(lambda: tokens.whole(fmt.minimum, fmt.maximum)), kind)
    try:
        data = base64.b64decode(tokens.string(), validate=True)
    except ValueError:
        raise Error("a literal is a list of numbers, or base64 in double quotes") from None
    if len(data) != kind.size * fmt.itemsize:
        raise Error(f"{kind} takes {kind.size * fmt.itemsize} bytes, and the data has {len(data)}")
    bits = np.frombuffer(data, f"<u{fmt.itemsize}").astype(f"u{fmt.itemsize}").reshape(kind.shape)
    if fmt is BOOL and bits.max() > 1:
        raise Error("each byte of a bool literal is 0 or 1")
    if fmt.bits == 4 and bits.max() > 0xF:
        raise Error(f"each byte of a literal of {fmt} holds one element, in its low four bits")
    return bits.view(fmt.dtype)


def _array(numbers: Sequence[float], kind: Shape) -> HostArray:
    if len(numbers) != kind.size:
        raise Error(f"{kind} has {kind.size} elements, and the list has {len(numbers)}")
    with np.errstate(all="ignore"):
        array = np.array(numbers, kind.format.wide.dtype).astype(kind.dtype)
    is_lost = np.isfinite(numbers) & ~np.isfinite(array.astype(np.float64))
    if kind.format is E2M1:  # which has no inf or NaN
        is_lost = ~(np.abs(numbers) < 7)
    for number in np.array(numbers)[is_lost][:1]:
        raise Error(f"{number} is too large for {kind.format}")
    return array.reshape(kind.shape)
