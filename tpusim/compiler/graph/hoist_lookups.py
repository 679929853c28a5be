"""Moves lookups as early as they can go, so that the SparseCores work ahead of the TensorCores."""

from tpusim.ir import Op, Region, Value, ops


def hoist_lookups(region: Region) -> Region:
    """In place. The cheap ops that compute a lookup's ids move with it."""
    for op in region.ops:
        for inner in op.open_regions:
            hoist_lookups(inner)
    if not any(isinstance(op, ops.Lookup) for op in region.ops):
        return region
    producers = {value: op for op in region.ops for value in op.results}
    # An op that can move must follow its anchor: the last op that it needs and that cannot.
    anchors: dict[Op, int] = {}
    movable: set[Op] = set()
    for place, op in enumerate(region.ops):
        needed = [producers[x] for x in op.reads if x in producers]
        if _is_light(op) and not any(isinstance(x, ops.Lookup) for x in needed):
            movable.add(op)
            anchors[op] = max((anchors[x] for x in needed), default=-1)
        else:
            anchors[op] = place
    keys = {op: (place, 0, False) for place, op in enumerate(region.ops)}
    tables: set[Value] = set()
    batch = 1  # lookups in different tables are one batch, and can be one job
    for lookup in (op for op in region.ops if isinstance(op, ops.Lookup) and op in movable):
        if lookup.operands[0] in tables:
            batch, tables = batch + 1, set()
        tables.add(lookup.operands[0])
        waiting: list[Op] = [lookup]
        while waiting:
            if (op := waiting.pop()) in movable:
                movable.remove(op)
                keys[op] = anchors[op], batch, op is lookup
                waiting += (producers[x] for x in op.operands if x in producers)
    region.ops.sort(key=keys.__getitem__)
    return region


def _is_light(op: Op) -> bool:
    if isinstance(op, ops.Fusion):
        return not any(isinstance(inner, ops.Contraction) for inner in op.body.ops)
    return isinstance(op, ops.Lookup | ops.Constant | ops.Preloaded | ops.Reshape)
