"""Reads the text that `graph_text` prints. docs/graphs.md describes it."""

import base64
from collections.abc import Callable
from typing import Any

import numpy as np

from tpusim.errors import Error, suggest
from tpusim.ir.graph import Op, Region, Source, Value
from tpusim.ir.graph_ops import FOLDS, LOW_PASS
from tpusim.ir.lexer import Tokens, shown
from tpusim.ir.meanings import Plain
from tpusim.ir.ops import OPS
from tpusim.ir.printer import HEADER, REGION_TITLES, VERSION
from tpusim.ir.signatures import SIGNATURES, check_operands
from tpusim.ir.types import Shape
from tpusim.numerics import alu
from tpusim.numerics.formats import BOOL, F32, INT32, NAN_WORD

MAX_CHARACTERS = 1 << 28
MAX_LINES = 500_000
MAX_DEPTH = 32

_ATTRIBUTES: dict[str, Callable[[Tokens], Any]] = {
    **dict.fromkeys(("axes", "starts", "steps", "window", "strides", "dilations"), Tokens.wholes),
    **dict.fromkeys(("widths", "padding"), lambda t: t.listed(lambda: t.pair(t.whole))),
    **dict.fromkeys(("contracting", "batch"), lambda t: t.pair(t.wholes)),
    **dict.fromkeys(("axis", "groups"), Tokens.whole),
    "ulps": lambda tokens: tokens.whole(0, 2**64),
    "useful_taps": lambda tokens: tokens.whole(1, 2**64),
    "low_pass": lambda tokens: tokens.whole(0, 1),
    "tolerance": Tokens.real,
    **dict.fromkeys(("name", "combiner", "options"), Tokens.string),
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
        constants: dict[Any, Value] = {}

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

    def constant(self, number: Any, region: Region, known: dict[Any, Value]) -> Value:
        kind = Shape((), {bool: BOOL, int: INT32, float: F32}[type(number)])
        word = int(_array([number], kind).astype(kind.format.wide.dtype).view(np.int32))
        word = word if number == number else NAN_WORD
        if (kind, word) not in known:
            value = known[kind, word] = Value(kind, word)
            attributes, source = {"type": kind, "word": word}, Source(self.name, self.line)
            region.ops.append(Op("constant", (), (value,), attributes, source=source))
        return known[kind, word]

    def op(
        self, tokens: Tokens, operand: Callable[[], Value], names: dict[str, Value], depth: int
    ) -> Op:
        has_results, line = tokens.next.startswith("%"), self.line
        results = tokens.separated(lambda: _declared(tokens), "=") if has_results else ()
        types = [kind for _, kind in results]
        op = _arguments(tokens, operand, types)
        inside = {} if op.name == "fusion" else names
        titles = REGION_TITLES.get(op.name, ())
        op.regions = tuple(self.region(title, inside, depth + 1) for title in titles)
        attributes = dict(op.attributes)
        scope = LOW_PASS if attributes.pop("low_pass", 0) else ""
        self.line, op.source, op.attributes = line, Source(self.name, line, scope), attributes
        check_operands(op)
        if (given := list(OPS[op.name].result_types(op))) != types:
            raise Error(f"this {op.name} gives {given}, not {types}")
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


def _arguments(tokens: Tokens, operand: Callable[[], Value], types: list[Shape]) -> Op:
    """An op with its operands, and its attributes in the order of its signature."""
    name = tokens.take()
    if name == "kernel":
        raise Error("a kernel prints, but cannot be read back; run the Python that defines it")
    if name not in SIGNATURES:
        raise Error(f"unknown op {shown(name)}; {suggest(name[:40], sorted(SIGNATURES))}")
    if name not in (*REGION_TITLES, "expect") and len(types) != 1:
        raise Error(f"{name} has one result, as in '%y: f32[8] = {name} ...'")
    required, operands, found = SIGNATURES[name].attributes, [], {}
    keys = (*required, *SIGNATURES[name].optional)
    for kind in types[:1]:
        found = {"type": kind, "shape": kind.shape, "format": kind.format}

    def argument() -> None:
        if (key := tokens.next) not in keys or key in ("type", "shape", "format"):
            if not (key.startswith("%") or tokens.is_scalar()):
                tokens.fail(" or ".join(["an operand", *(f"{k}=" for k in keys if k not in found)]))
            operands.append(operand())
            return
        if key in found:
            raise Error(f"{key} is given twice")
        tokens.expect(key, "=")
        if key == "array":
            found[key] = _literal(tokens, types[0])
        elif key == "function":
            found[key] = _function(tokens, name, types[0])
        else:
            found[key] = _ATTRIBUTES[key](tokens)

    tokens.separated(argument, "")
    if missing := [f"{key}=" for key in required if key not in found]:
        raise Error(f"{name} needs {' and '.join(missing)}")
    return Op(name, tuple(operands), attributes={key: found[key] for key in keys if key in found})


def _function(tokens: Tokens, op: str, kind: Shape) -> Any:
    if tokens.next not in (known := (*FOLDS, "copy") if op == "scatter" else FOLDS):
        tokens.fail(f"one of {', '.join(known)}")
    return alu.function(tokens.take(), kind.format.is_float) if op == "reduce" else tokens.take()


def _literal(tokens: Tokens, kind: Shape) -> Plain:
    fmt = kind.format
    if tokens.next == "...":
        raise Error("this literal's data was left out; print the graph in full, not in brief")
    if tokens.next == "[":
        if fmt.is_float or fmt is BOOL:
            return _array(tokens.listed(tokens.truth if fmt is BOOL else tokens.real), kind)
        limits = np.iinfo(fmt.dtype)
        return _array(tokens.listed(lambda: tokens.whole(limits.min, limits.max)), kind)
    try:
        data = base64.b64decode(tokens.string(), validate=True)
    except ValueError:
        raise Error("a literal is a list of numbers, or base64 in double quotes") from None
    if len(data) != kind.size * fmt.itemsize:
        raise Error(f"{kind} takes {kind.size * fmt.itemsize} bytes, and the data has {len(data)}")
    bits = np.frombuffer(data, f"<u{fmt.itemsize}").astype(f"u{fmt.itemsize}").reshape(kind.shape)
    if fmt is BOOL and bits.max() > 1:
        raise Error("each byte of a bool literal is 0 or 1")
    return bits.view(fmt.dtype)


def _array(numbers: Any, kind: Shape) -> Plain:
    if len(numbers) != kind.size:
        raise Error(f"{kind} has {kind.size} elements, and the list has {len(numbers)}")
    with np.errstate(all="ignore"):
        array = np.array(numbers, kind.format.wide.dtype).astype(kind.dtype)
    for number in np.array(numbers)[np.isfinite(numbers) & ~np.isfinite(array)][:1]:
        raise Error(f"{number} is too large for {kind.format}")
    return array.reshape(kind.shape)
