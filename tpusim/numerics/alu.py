"""Elementwise arithmetic on words. Each function is defined once, for every unit and engine.

A function is named after the NumPy ufunc that it stands for, which is how kernels reach it.
NumPy has none for `rsqrt` and `erf`, nor for those that only the compiler uses.
"""

import inspect
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from llvmlite import ir
from numba import types

from tpusim.jit import inlined, jitable, llvm
from tpusim.jit.numba_internals import Context, cgutils, emit_call
from tpusim.numerics import formats, transcendental
from tpusim.numerics.codec import decode, encode, narrowing, round_bf16
from tpusim.numerics.formats import Format
from tpusim.numerics.prng import threefry
from tpusim.numerics.words import Integer, as_float, canonical, float_to_int, float_to_uint, flushed

# A built-in or a ufunc is best, as Numba takes tens of milliseconds over each Python function.
Rule = Callable[..., object]

_WORD = ir.IntType(32)

# The functions of floats that run on the transcendental unit, each with its error bound in ULPs.
_TRANSCENDENTAL_RULES: dict[str, tuple[Rule, float]] = {
    "divide": (lambda x, y: x / y, 0.5),
    "sqrt": (np.sqrt, 0.5),
    "rsqrt": (lambda x: np.float32(1) / np.sqrt(x), 1.5),
    "exp": (transcendental.exp, 1),
    "exp2": (transcendental.exp2, 1),
    "expm1": (transcendental.expm1, 1),
    "log": (transcendental.log, 1),
    "log2": (transcendental.log2, 1),
    "log1p": (transcendental.log1p, 1),
    "tanh": (transcendental.tanh, 1.5),
    "erf": (transcendental.erf, 1),
    "sin": (transcendental.sin, 1),
    "cos": (transcendental.cos, 1),
    "power": (transcendental.power, 1),
}
TRANSCENDENTAL = frozenset(_TRANSCENDENTAL_RULES)

# These touch only the sign bit, if that, so they keep subnormals.
KEEPS_SUBNORMALS = frozenset({"copy", "negative", "absolute"})

# On float32 values. A rule that gives a float gives its canonical word. All but those above read a
# subnormal as zero, and give zero for one.
_FLOAT_RULES: dict[str, tuple[Rule, float]] = {
    "add": (operator.add, 0.5),
    "subtract": (operator.sub, 0.5),
    "multiply": (operator.mul, 0.5),
    "negative": (operator.neg, 0),
    "absolute": (abs, 0),
    "maximum": (lambda x, y: x if (x > y) | (x != x) else y, 0),
    "minimum": (lambda x, y: x if (x < y) | (x != x) else y, 0),
    "equal": (operator.eq, 0),
    "not_equal": (operator.ne, 0),
    "less": (operator.lt, 0),
    "less_equal": (operator.le, 0),
    "floor": (np.floor, 0),
    "ceil": (np.ceil, 0),
    "rint": (np.rint, 0),
    "trunc": (np.trunc, 0),
    "to_int": (lambda x: float_to_int(x), 0),
    "to_uint32": (lambda x: float_to_uint(x), 0),
    "copy": (operator.pos, 0),
    **_TRANSCENDENTAL_RULES,
}

# The formats that a word is rounded or wrapped to, by the name of the function that does it.
NARROWINGS = {f"to_{x.name}": x for x in formats.FORMATS if x.bits < 32 and x is not formats.BOOL}


@jitable
def _recode(code: int, encodes: np.bool_, word: np.int32) -> np.int32:
    """A call, so that the loops and the engines do not each compile every format again."""
    return np.int32(encode(code & 15, word)) if encodes else decode(code & 15, word)


# On int32 values, wrapping, or on any word's bits.
_WORD_RULES: dict[str, Rule] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "floor_divide": lambda x, y: np.int64(x) // y if y else 0,
    "remainder": lambda x, y: np.int64(x) % y if y else 0,
    "negative": operator.neg,
    "absolute": abs,
    "maximum": lambda x, y: max(x, y),
    "minimum": lambda x, y: min(x, y),
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less": operator.lt,
    "less_equal": operator.le,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "left_shift": lambda x, y: x << (y & 31) if np.uint32(y) < 32 else 0,
    "right_shift": lambda x, y: x >> min(np.uint32(y), np.uint32(31)),
    "logical_or": lambda x, y: (x | y) != 0,
    "select": lambda chosen, x, y: x if chosen else y,
    "copy": operator.pos,
    "to_float": lambda x: np.float32(x),
    **{name: narrowing(fmt) for name, fmt in NARROWINGS.items()},
    # Between an element's word and its bits, given the code of its format.
    "encode": lambda x, code: _recode(code, np.bool_(1), x),
    "decode": lambda x, code: _recode(code, np.bool_(0), x),
    "pack": lambda low, high, bits: low & ~(-1 << (bits & 31)) | high << (bits & 31),
    "pack_bf16": lambda low, high: round_bf16(low) | round_bf16(high) << 16,
    "random": lambda row, column_key, key: threefry(column_key, key, row, np.int32(0)),
}

# On uint32 values, where the function of int32 would give other bits.
_UNSIGNED_RULES: dict[str, Rule] = {
    "floor_divide": lambda x, y: x // y if y else np.uint32(0),
    "remainder": lambda x, y: x % y if y else np.uint32(0),
    "absolute": operator.pos,
    "maximum": lambda x, y: max(x, y),
    "minimum": lambda x, y: min(x, y),
    "less": operator.lt,
    "less_equal": operator.le,
    "right_shift": lambda x, y: np.int64(x) >> (y & 31) if y < 32 else 0,
    "to_float": lambda x: np.float32(x),
}


@dataclass(frozen=True, eq=False)
class Function:
    name: str
    on_floats: bool
    unsigned: bool
    code: int
    rule: Rule
    ulps: float  # its error bound, which `validate` holds it to

    @cached_property
    def arity(self) -> int:
        if isinstance(self.rule, np.ufunc):
            return self.rule.nin
        return len(inspect.signature(self.rule).parameters)

    def __reduce__(self) -> tuple[Callable[..., "Function"], tuple[str, bool, bool]]:
        return function, (self.name, self.on_floats, self.unsigned)

    def __repr__(self) -> str:
        return self.name + (".f32" if self.on_floats else ".u32" if self.unsigned else "")


_ENTRIES = [(name, True, False, rule, ulps) for name, (rule, ulps) in _FLOAT_RULES.items()]
_ENTRIES += [(name, False, False, rule, 0) for name, rule in _WORD_RULES.items()]
_ENTRIES += [(name, False, True, rule, 0) for name, rule in _UNSIGNED_RULES.items()]
FUNCTIONS = tuple(  # indexed by code
    Function(name, floats, unsigned, code, inlined(f) if inspect.isfunction(f) else f, ulps)
    for code, (name, floats, unsigned, f, ulps) in enumerate(_ENTRIES)
)
_BY_NAME = {(entry.name, entry.on_floats): entry for entry in FUNCTIONS if not entry.unsigned}
_UNSIGNED = {entry.name: entry for entry in FUNCTIONS if entry.unsigned}

FLOAT_CODES = len(_FLOAT_RULES)  # the functions of floats come first
SELECT, AND, LOGICAL_OR = (_BY_NAME[x, False].code for x in ("select", "bitwise_and", "logical_or"))


def has_function(name: str, on_floats: bool) -> bool:
    return (name, on_floats) in _BY_NAME


def function(name: str, on_floats: bool = False, unsigned: bool = False) -> Function:
    return _UNSIGNED[name] if unsigned and name in _UNSIGNED else _BY_NAME[name, on_floats]


def function_on(name: str, fmt: Format) -> Function:
    """The function for operands of a format."""
    return function(name, fmt.is_float, fmt is formats.UINT32)


@inlined
def decides(code: int, word: Integer) -> bool | np.bool:
    """Whether `word` is an absorbing operand, such as 0 for AND: the other cannot matter."""
    return (code == AND and word == 0) or (code == LOGICAL_OR and word != 0)


def _emit_one(context: Context, builder: ir.IRBuilder, code: ir.Value, *args: ir.Value) -> ir.Value:
    result = cgutils.alloca_once_value(builder, _WORD(0))
    for entry in _cases(builder, code):
        builder.store(_emit_rule(context, builder, entry, args), result)
    return builder.load(result)


@llvm(types.int32(*[types.int32] * 4), _emit_one)
def evaluate(code: int, a: Integer, b: Integer, c: Integer) -> np.int32:
    """Function number `code` of three words, of which it reads those that it needs."""


@jitable
def evaluate_run(code: int, out: int, a: int, b: int, c: int, count: int) -> None:
    """The same for `count` words at each of four addresses, in a vectorised loop.

    `out` may be one of the operands, but must not overlap one otherwise.
    """
    _loops(code, out, a, b, c, count)


def _emit_loops(context: Context, builder: ir.IRBuilder, *args: ir.Value) -> None:
    code, *addresses, count = args
    target, *sources = (builder.inttoptr(address, _WORD.as_pointer()) for address in addresses)
    # `noalias` drops LLVM's check for overlap, which would send a loop that works in place down
    # its scalar path. That is safe, as each store still depends on the loads of its own word.
    node = builder.module.add_metadata
    operands = node([node(["alu operands", node(["alu"])])])
    for entry in _cases(builder, code):
        with cgutils.for_range(builder, count) as loop:
            words = [builder.load(builder.gep(s, [loop.index])) for s in sources[: entry.arity]]
            for word in words:
                word.set_metadata("alias.scope", operands)
            result = _emit_rule(context, builder, entry, words)
            store = builder.store(result, builder.gep(target, [loop.index]))
            store.set_metadata("noalias", operands)


@llvm(types.void(types.int32, *[types.intp] * 5), _emit_loops)
def _loops(code: int, out: int, a: int, b: int, c: int, count: int) -> None:
    """A loop for each function. `evaluate_run` keeps them from being copied into every caller."""


def _cases(builder: ir.IRBuilder, code: ir.Value) -> Iterator[Function]:
    """Emit a switch on `code`, yielding each function with the builder inside its case."""
    end = builder.append_basic_block("end")
    switch = builder.switch(code, end)
    for entry in FUNCTIONS:
        block = builder.append_basic_block(entry.name)
        switch.add_case(code.type(entry.code), block)
        builder.position_at_end(block)
        yield entry
        builder.branch(end)
    builder.position_at_end(end)


def _emit_rule(
    context: Context, builder: ir.IRBuilder, entry: Function, words: Sequence[ir.Value]
) -> ir.Value:
    call = partial(emit_call, context, builder)
    operands = [(x, types.uint32 if entry.unsigned else types.int32) for x in words[: entry.arity]]
    flushes = entry.on_floats and entry.name not in KEEPS_SUBNORMALS
    if entry.on_floats:
        operands = [call(as_float, operand) for operand in operands]
    if flushes:
        operands = [call(flushed, operand) for operand in operands]
    result = call(entry.rule, *operands)
    if result[1] == types.float32:
        result = call(canonical, call(flushed, result) if flushes else result)
    return context.cast(builder, *result, types.int32)
