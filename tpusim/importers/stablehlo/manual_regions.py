"""HLO marks per-chip code by custom calls around it. Here it becomes a region, as in Shardy."""

from collections.abc import Iterator, Sequence

from tpusim.importers.stablehlo.module import Block, Operation, Variable

ENTER, LEAVE, MANUAL = "@SPMDFullToShardShape", "@SPMDShardToFullShape", "sdy.manual_computation"


def with_manual_regions(
    operations: Sequence[Operation], results: Sequence[Variable]
) -> tuple[Operation, ...]:
    """The calls that leave per-chip code together, with nothing computed between, share one."""
    if all(op.name not in (ENTER, LEAVE) for op in operations):
        return tuple(operations)
    done, leaving, moved = list[Operation](), list[Operation](), set[int]()
    for op in operations:
        is_next = any(x in each.results for x in op.operands for each in leaving)
        if leaving and (is_next or op.name not in (LEAVE, "@Sharding")):
            done.append(_region(done, leaving, moved))
            leaving = []
        (leaving if op.name == LEAVE else done).append(op)
    if leaving:
        done.append(_region(done, leaving, moved))
    shards = set[Variable]()  # what is left of per-chip code that gives nothing
    for op in done:
        if op.name == ENTER or not shards.isdisjoint(op.operands):
            shards.update(op.results)
            moved.add(id(op))
    needed, kept = set(results), []
    for op in reversed(done):  # a constant may be used on both sides
        if id(op) not in moved or needed.intersection(op.results):
            needed.update(_reads(op))
            kept.append(op)
    return tuple(reversed(kept))


def _region(
    before: Sequence[Operation], leaving: Sequence[Operation], moved: set[int]
) -> Operation:
    """It holds all that the results depend on, back to the calls that enter it."""
    results = tuple(x for op in leaving for x in op.operands)
    needed, body, entering = set(results), list[Operation](), list[Operation]()
    for op in reversed(before):
        if needed.intersection(op.results):
            moved.add(id(op))
            (entering if op.name == ENTER else body).insert(0, op)
            needed.update(() if op.name == ENTER else _reads(op))
    parameters = tuple(x for op in entering for x in op.results)
    block = Block(parameters, tuple(body), results, len(body))
    operands = tuple(x for op in entering for x in op.operands)
    whole = tuple(x for op in leaving for x in op.results)
    return Operation(MANUAL, operands, whole, {}, (block,), leaving[0].source)


def _reads(op: Operation) -> Iterator[Variable]:
    yield from op.operands
    for block in op.blocks if op.name not in ("func.call", "composite", MANUAL) else ():
        yield from block.results
        for inner in block.operations:
            yield from _reads(inner)
