"""The rows of `Result.ops`: one for each kernel, lookup or collective, with its dependencies."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from tpusim.compiler.driver import Lowered
from tpusim.ir import Op, Region, Source, Trait, Value, ops

# What tells one fusion from another at a glance: a softmax has `exp`, and a norm has `rsqrt`.
_TELLING = {op.opcode for op in ops.having(Trait.TRANSCENDENTAL)} - {"divide", "power"}
_NORMS = {"sqrt", "rsqrt"}  # whose last step many a product takes in


@dataclass(frozen=True)
class OpRow:
    """The figures are totals over its calls, and are 0 until it has run."""

    name: str
    source: str
    members: tuple[str, ...]  # the ops of the graph that it does; none for a user's kernel
    results: tuple[str, ...]  # their types
    memory: str  # where its first result goes
    reads: tuple[int, ...]  # the rows whose results it needs
    not_fused: str  # why it is not one kernel with its reader, if that was tried
    calls: int = 0
    cycles: int = 0
    flops: int = 0
    hbm_bytes: int = 0
    scope: str = ""  # the module path or named scope of its main op
    product_depth: int = 0  # the terms in each sum of a fusion's dot or convolution


def op_label(row: Mapping[str, Any]) -> str:
    """How reports name a row of the JSON's `ops`: by its scope, or else by its line."""
    if scope := row.get("scope"):  # which a stored result may lack
        return f"{scope}: {op_name(row)}"
    return f"{op_name(row)} ({row['source']})" if row["source"] else op_name(row)


def op_name(row: Mapping[str, Any]) -> str:
    """A user's kernel's name, or a fusion's main op and what marks it, as in `dot_general+tanh`."""
    if not row["members"]:
        return str(row["name"])
    main = row["name"].replace("_fusion", "")
    telling = _TELLING - _NORMS if row.get("product_depth") else _TELLING
    marks = [name for name in row["members"] if name in telling and name != main]
    return "+".join([main, *marks[-1:]])


def main_result(row: Mapping[str, Any]) -> str:
    """The type of its largest result, which a reduction that is fused in may precede."""
    return str(max(row["results"], key=lambda kind: math.prod(shape_of(kind)), default=""))


def shape_of(kind: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", kind.partition("[")[2])))


def scope_of(source: Source | None) -> str:
    return source.scope.removesuffix(ops.LOW_PASS).rstrip("/") if source else ""


def op_rows(lowered: Lowered) -> dict[Op, OpRow]:
    rows: dict[Op, OpRow] = {}
    origins: dict[Value, set[int]] = {}

    def visit(region: Region) -> None:
        for op in region.ops:
            is_row = isinstance(op, ops.Fusion | ops.KernelCall | ops.BagOp | ops.Collective)
            for inner in () if is_row else op.regions:
                for parameter, value in zip(inner.parameters, op.operands[1:], strict=False):
                    origins[parameter] = origins.get(value, set())
                visit(inner)
            given = (x for inner in op.regions for x in inner.results)
            needs = (*op.operands, *given) if op.regions and not is_row else op.reads
            reads = set[int]().union(*(origins.get(x, ()) for x in needs))
            origins.update(dict.fromkeys(op.results, {len(rows)} if is_row else reads))
            if is_row:
                rows[op] = _row(op, lowered, tuple(sorted(reads)))

    visit(lowered.region)
    return rows


def _row(op: Op, lowered: Lowered, reads: tuple[int, ...]) -> OpRow:
    depth = 0
    if isinstance(op, ops.Fusion):
        name = op.name
        depth = max((x.depth for x in op.body.ops if isinstance(x, ops.Contraction)), default=0)
        members = tuple(x.opcode for x in op.body.ops if not isinstance(x, ops.Constant))
    elif isinstance(op, ops.KernelCall):
        name, members = op.kernel.name, ()
    else:
        name, members = op.opcode, (op.opcode,)
    results = tuple(str(x.type) for x in op.results)
    memory = next((space.name for space in lowered.plan.spaces(op.results)), "")
    source, reason = str(op.source or ""), lowered.reasons.get(op, "")
    row = OpRow(name, source, members, results, memory, reads, reason)
    return replace(row, scope=scope_of(op.source), product_depth=depth)
