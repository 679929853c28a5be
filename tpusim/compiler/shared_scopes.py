"""Lets layers that differ only in their scopes share a kernel and its program.

Caches number the scopes in their keys. What they hold has the scopes of the layer that came first,
and each launch says what those stand for in its own.
"""

import copy
from collections.abc import Hashable, Iterable
from dataclasses import replace

from tpusim.compiler.vliw.program import Program
from tpusim.ir import Kernel, Op, Operand, Source, ops

Renaming = tuple[tuple[str, str], ...]  # a shared kernel's scope, and what it is in one launch


def numbered(sources: Iterable[Source | None]) -> tuple[Hashable, tuple[str, ...]]:
    """The sources with a number in place of each scope, and the scope of each number."""
    numbers: dict[str, int] = {}
    lines = tuple(
        x and (*x[:2], numbers.setdefault(x.scope, len(numbers)), x.scope.endswith(ops.LOW_PASS))
        for x in sources
    )
    return lines, tuple(numbers)


def sources_in(kernel: Kernel) -> list[Source | None]:
    parts: list[Kernel | Operand | Op] = [kernel, *kernel.operands, *kernel.body.walk()]
    parts += (op for operand in kernel.operands for op in operand.index_map.walk())
    return [part.source for part in parts]


def renaming(old: Iterable[str], new: Iterable[str]) -> Renaming:
    return tuple((a, b) for a, b in zip(old, new, strict=True) if a != b)


def renamed(source: Source | None, scopes: Renaming) -> Source | None:
    return source and source._replace(scope=dict(scopes).get(source.scope, source.scope))


def with_scopes(program: Program, scopes: Renaming) -> Program:
    """The same code, whose ops are in other scopes."""
    if not scopes:
        return program
    symbols = copy.copy(program.symbols)
    own = {op: op.on(*op.operands) for op in symbols.ops}
    sources = {source: renamed(source, scopes) for source in {op.source for op in own}}
    for op in own.values():
        op.source = sources[op.source]
    symbols.ops = list(own.values())
    symbols.sources = symbols.sources | {own[op]: at for op, at in symbols.sources.items()}
    windows = symbols.first_window
    symbols.first_window = windows | {own[op]: at for op, at in windows.items()}
    kernel = replace(program.kernel, source=renamed(program.kernel.source, scopes))
    return replace(program, kernel=kernel, symbols=symbols)
