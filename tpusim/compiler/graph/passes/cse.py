"""Common subexpressions: what is computed twice, or captured twice, is kept once.

The tracer shares ops that are alike in every way, so tracing a graph again does most of this.
"""

import hashlib
from collections import Counter
from collections.abc import Hashable, Sequence

import numpy as np

from tpusim.compiler.graph.passes.rewriter import retrace
from tpusim.ir import Op, Region, Trait, Value, ops
from tpusim.ir.builder import active

_SAMPLED_ELEMENTS = 64


def eliminate_common_subexpressions(region: Region) -> Region:
    samples = Counter(_sample(op) for op in region.walk() if isinstance(op, ops.Literal))

    def share(op: Op) -> Sequence[Value] | None:
        key: Hashable
        if op.has(Trait.COMMUTATIVE):
            key = op.opcode, frozenset(op.operands)
        elif isinstance(op, ops.Literal) and samples[sample := _sample(op)] > 1:
            bits = np.ascontiguousarray(op.array).reshape(-1).view(np.uint8)
            key = sample, hashlib.sha256(bits.data).digest()
        else:
            return None
        builder = active()
        if key not in builder.known:
            builder.known[key] = builder.add(op)
        return builder.known[key]

    return retrace(region, share)


def _sample(literal: ops.Literal) -> Hashable:
    """Tells most literals apart without reading them whole."""
    array = literal.array
    return literal.result.type, array.flat[:: array.size // _SAMPLED_ELEMENTS + 1].tobytes()
