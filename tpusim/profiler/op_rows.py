"""The rows of `Result.ops`: one for each kernel or lookup of a graph, with its dependencies."""

from dataclasses import dataclass

from tpusim.compiler.driver import Lowered
from tpusim.ir import Op, Region, Value, ops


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


def op_rows(lowered: Lowered) -> dict[Op, OpRow]:
    rows: dict[Op, OpRow] = {}
    origins: dict[Value, set[int]] = {}

    def visit(region: Region) -> None:
        for op in region.ops:
            is_row = isinstance(op, ops.Fusion | ops.KernelCall | ops.Lookup)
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
    if isinstance(op, ops.Fusion):
        name = op.name
        members = tuple(x.opcode for x in op.body.ops if not isinstance(x, ops.Constant))
    elif isinstance(op, ops.KernelCall):
        name, members = op.kernel.name, ()
    else:
        name, members = op.opcode, (op.opcode,)
    results = tuple(str(x.type) for x in op.results)
    memory = next((space.name for space in lowered.plan.spaces(op.results)), "")
    source = str(op.source or "")
    return OpRow(name, source, members, results, memory, reads, lowered.reasons.get(op, ""))
