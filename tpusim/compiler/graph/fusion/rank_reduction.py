"""Lets a fusion read and write arrays that have more dimensions than a DMA does.

Only the last two dimensions are tiled in memory, so merging the leading ones moves nothing.
"""

import math
from dataclasses import replace

from tpusim.ir import Op, Region, Shape, Source, Trait, Value, ops
from tpusim.memory.layout import MAX_RANK

_MAX_NDIM = MAX_RANK - 1


def exceeds_rank(fusion: ops.Fusion) -> bool:
    is_tiled = not any(op.has(Trait.INDIRECT) for op in fusion.body.ops)
    return is_tiled and any(x.type.ndim > _MAX_NDIM for x in (*fusion.operands, *fusion.results))


def within_rank(fusion: ops.Fusion) -> list[Op]:
    """Views of its operands, a fusion that takes those, and views of that one's results."""
    (body,), source = fusion.regions, fusion.source
    operands, results = _merged(fusion.operands), _merged(fusion.results)
    parameters, returned = _merged(body.parameters), _merged(body.results)
    reshaped = [
        *_reshapes(parameters, body.parameters, source),
        *body.ops,
        *_reshapes(body.results, returned, source),
    ]
    inner = Region(parameters, reshaped, returned)
    return [
        *_reshapes(fusion.operands, operands, source),
        replace(fusion, operands=operands, results=results, regions=(inner,)),
        *_reshapes(results, fusion.results, source),
    ]


def _merged(values: tuple[Value, ...]) -> tuple[Value, ...]:
    def merged(kind: Shape) -> Value:
        leading, kept = kind.shape[: 1 - _MAX_NDIM], kind.shape[1 - _MAX_NDIM :]
        return Value(Shape((math.prod(leading), *kept), kind.format))

    return tuple(merged(x.type) if x.type.ndim > _MAX_NDIM else x for x in values)


def _reshapes(old: tuple[Value, ...], new: tuple[Value, ...], source: Source | None) -> list[Op]:
    return [
        ops.Reshape((x,), results=(y,), shape=y.type.shape, source=source)
        for x, y in zip(old, new, strict=True)
        if x is not y
    ]
