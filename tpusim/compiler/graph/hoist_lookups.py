"""Moves lookups and updates as early as they can go, so that the SparseCores and the TensorCores
work at the same time."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from tpusim.ir import Op, Region, Value, ops

Producers = Mapping[Value, Op]


def hoist_lookups(region: Region) -> Region:
    """In place. The cheap ops that compute their ids and gradients move with them."""
    for op in region.ops:
        for inner in op.open_regions:
            hoist_lookups(inner)
    if not any(isinstance(op, ops.BagOp) for op in region.ops):
        return region
    producers = {value: op for op in region.ops for value in op.results}
    if readers := _earlier_readers(region):
        _put_gradients_first(region, producers, readers)
    keys = {op: (place, 0, 0) for place, op in enumerate(region.ops)}
    # An op that can move must follow its anchor: the last op that it needs and that cannot.
    anchors: dict[Op, int] = {}
    movable: set[Op] = set()
    for place, op in enumerate(region.ops):
        if _is_light(op) and not _waits(op, producers):
            movable.add(op)
            after = [anchors[producers[x]] for x in op.reads if x in producers]
            after += (
                anchors[x] if isinstance(x, ops.BagOp) else keys[x][0] for x in readers.get(op, ())
            )
            anchors[op] = max(after, default=-1)
        else:
            anchors[op] = place
    batches = _batches(region.ops)
    for first in sorted(batches, key=batches.__getitem__):
        waiting = [first]
        while waiting:
            if (op := waiting.pop()) in movable:
                movable.remove(op)
                rank = isinstance(op, ops.BagOp) + isinstance(op, ops.TableUpdate)
                keys[op] = anchors[op], batches[first], rank
                waiting += (producers[x] for x in op.operands if x in producers)
    region.ops.sort(key=keys.__getitem__)
    return region


def _earlier_readers(region: Region) -> dict[Op, list[Op]]:
    """For each update, the ops that it should follow, since otherwise its table is copied."""
    readers: dict[Value, list[Op]] = defaultdict(list)
    found: dict[Op, list[Op]] = {}
    for op in region.ops:
        if isinstance(op, ops.TableUpdate):
            found[op] = [reader for table in op.tables for reader in readers[table]]
        for value in op.reads:
            readers[value].append(op)
    return found


def _put_gradients_first(
    region: Region, producers: Producers, readers: Mapping[Op, list[Op]]
) -> None:
    """What an update does not need, such as the dense layers' own gradients, runs beside it."""
    due: dict[Op, float] = defaultdict(lambda: math.inf)
    for place, op in reversed(list(enumerate(region.ops))):
        is_fixed = isinstance(op, ops.TableUpdate | ops.KernelCall | ops.Expect) or op.open_regions
        due[op] = place if is_fixed else due[op]
        for needed in (*(producers[x] for x in op.reads if x in producers), *readers.get(op, ())):
            due[needed] = min(due[needed], due[op])
    region.ops.sort(key=due.__getitem__)


def _batches(body: Iterable[Op]) -> dict[Op, int]:
    """Ops on different tables can be one job. A table's lookups come before its update."""
    on_bags = [op for op in body if isinstance(op, ops.BagOp)]
    lookups = Counter(op.operands[0] for op in on_bags if isinstance(op, ops.Lookup))
    made, seen, batches = Counter[Value](), Counter[Value](), dict[Op, int]()
    for op in on_bags:
        if isinstance(op, ops.Lookup):
            seen[table := op.operands[0]] += 1
            batches[op] = made[table] + seen[table]
        else:
            batches[op] = max(made[x] + lookups[x] for x in op.tables) + 1
        made.update(dict.fromkeys(op.results, batches[op]))
    return batches


def _waits(op: Op, producers: Producers) -> bool:
    """Whether it reads what the SparseCores give, other than as the table of a later job."""
    queued = op.tables if isinstance(op, ops.BagOp) else ()
    return any(isinstance(producers.get(x), ops.BagOp) for x in op.reads if x not in queued)


def _is_light(op: Op) -> bool:
    if isinstance(op, ops.Fusion):
        return not any(isinstance(inner, ops.Contraction) for inner in op.body.ops)
    return isinstance(op, ops.BagOp | ops.Constant | ops.Preloaded | ops.Reshape)
