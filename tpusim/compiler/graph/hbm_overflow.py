"""The error for a program that does not fit in HBM, with the arrays that are to blame."""

from collections import Counter
from collections.abc import Mapping, Sequence

from tpusim.chips import Chip
from tpusim.compiler.graph.fusion.launches import Launch
from tpusim.compiler.graph.live_ranges import LiveRange, peak
from tpusim.compiler.graph.memory_plan import MemoryPlan
from tpusim.errors import Error, format_bytes
from tpusim.ir import Op, Region, Space, Value, ops

NO_ARGUMENT = -1  # for what a chip of a slice is given besides: shards of weights, and its place

_MAX_LISTED = 8


class OutOfHbm(Error):
    """A program's arrays do not fit in the chip's HBM."""


def require_hbm(
    region: Region,
    launches: Mapping[Op, Launch],
    plan: MemoryPlan,
    chip: Chip,
    owners: Sequence[int],
) -> None:
    """`owners` has, for each parameter, the position of the caller's argument that holds it,
    or `NO_ARGUMENT`."""
    if (needed := plan.used_bytes[Space.HBM]) <= chip.hbm_bytes:
        return
    sizes = {x.live: x.live.size_bytes for x in plan.places.values() if x.space is Space.HBM}
    # A table that only the SparseCores read is stored row by row, and not padded to tiles.
    tables = {x for op in region.walk() if isinstance(op, ops.BagOp) for x in op.tables}
    for table in tables - {x for op in launches for x in op.operands}:
        live = plan.places[table].live
        needed, sizes[live] = needed - sizes[live] + _data_bytes(table), _data_bytes(table)
    if needed <= chip.hbm_bytes:
        return
    _, at = peak(sizes, sizes.values())
    held = sorted((x for x in sizes if x.first <= at <= x.last), key=lambda x: -sizes[x])
    arguments = dict(zip(region.parameters, owners, strict=True))
    fix = "use smaller arrays, a narrower dtype or a larger chip"
    if donors := _donors(region, plan, set(held), arguments):
        fix = f"pass donate={donors} so that results can take the place of arguments, or {fix}"
    lines = [
        f"the arrays take {format_bytes(needed)} of HBM and {chip.name} has "
        f"{format_bytes(chip.hbm_bytes)}; {fix}. The largest at the peak are:"
    ]
    origins = _origins(region, arguments)
    lines += [_line(x.value, sizes[x], origins[x.value]) for x in held[:_MAX_LISTED]]
    if rest := held[_MAX_LISTED:]:
        lines.append(f"  {format_bytes(sum(sizes[x] for x in rest)):>10}  in {len(rest):,} more")
    raise OutOfHbm("\n".join(lines))


def _data_bytes(value: Value) -> int:
    return value.type.format.nbytes(value.type.size)


def _line(value: Value, size_bytes: int, origin: str) -> str:
    padding = size_bytes - _data_bytes(value)
    padded = f"{format_bytes(padding)} of it padding" if padding else "no padding"
    return f"  {format_bytes(size_bytes):>10}  {value.type}, {origin}; {padded}"


def _origins(region: Region, arguments: Mapping[Value, int]) -> dict[Value, str]:
    origins = {
        value: "a weight's shard" if position == NO_ARGUMENT else f"argument {position}"
        for value, position in arguments.items()
    }
    for op in region.walk():
        name = op.kernel.name if isinstance(op, ops.KernelCall) else getattr(op, "name", op.opcode)
        carries = (x for inner in op.open_regions for x in inner.parameters)
        where = f" at {op.source}" if op.source else ""
        origins |= dict.fromkeys((*op.results, *carries), f"from {name}{where}")
    return origins


def _donors(
    region: Region, plan: MemoryPlan, held: set[LiveRange], arguments: Mapping[Value, int]
) -> tuple[int, ...]:
    """The arguments to donate, if at the peak one is held beside a result that could replace it.

    Of several that are alike, a result is likeliest to be the new value of the first.
    """
    ranges = {value: place.live for value, place in plan.places.items()}
    results = [x for x in region.results if x in ranges and ranges[x].value not in arguments]
    wanted, donors = Counter(x.type for x in results), set[int]()
    if not any(ranges[x] in held for x in results):
        return ()
    for value, position in arguments.items():
        if position != NO_ARGUMENT and wanted[value.type] and not ranges[value].is_overwritten:
            wanted[value.type] -= 1
            donors.add(position)
    return tuple(sorted(donors))
