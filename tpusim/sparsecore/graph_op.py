"""A lookup as an op of a graph. Its options are one attribute, as in "sharding=hash hot_rows=8"."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from tpusim.errors import Error
from tpusim.host import require_memory
from tpusim.ir import Shape, ops
from tpusim.ir.builder import emit
from tpusim.numerics.formats import BOOL, HostArray
from tpusim.numerics.integers import is_integer
from tpusim.sparsecore import checks
from tpusim.sparsecore.job import COMBINERS, Lookup, Options
from tpusim.trace import hlo
from tpusim.trace.promotion import as_array
from tpusim.trace.tracer import Array, ArrayLike

_ON_TENSORCORES = "sparse_cores=0"


def layout_of(keywords: dict[str, object]) -> Options | None:
    """None if they ask for no SparseCores."""
    cores = keywords.get("sparse_cores")
    if is_integer(cores) and cores == 0:
        Options.of(keywords | {"sparse_cores": None})
        return None
    return Options.of(keywords)


def trace_lookup(operands: Sequence[Any], combiner: str, layout: Options | None) -> Any:
    """`operands` are the table, the ids, the offsets and perhaps the weights."""
    table, ids, offsets, *weights = operands
    combiner = checks.checked_word(combiner, "combiner", COMBINERS)
    if not isinstance(ids, Array) and not np.size(ids):
        table = as_array(table)
        checks.checked_table(table.type)
        if not isinstance(offsets, Array):
            checks.checked_bags(ids, offsets, table.shape[0])
        return np.zeros((len(offsets) - 1, table.shape[1]), np.float32, like=table)
    arrays = [as_array(table), *map(_in_int32, (ids, offsets))]
    arrays += [as_array(x).astype("f32") for x in weights]
    checks.checked_table(arrays[0].type)
    text = _ON_TENSORCORES
    if layout:
        usual = asdict(Options())
        text = " ".join(f"{key}={x}" for key, x in asdict(layout).items() if x != usual[key])
    return Array(emit(ops.Lookup(tuple(x.value for x in arrays), combiner=combiner, options=text)))


def _in_int32(places: ArrayLike) -> Array:
    """Anything but integers stays as it is, for the op to refuse."""
    fmt = (x := as_array(places)).type.format
    return x if fmt.is_float or fmt is BOOL else hlo.as_indices(x)


def options_of(op: ops.Lookup) -> Options | None:
    keywords: dict[str, object] = {}
    for pair in op.options.split():
        key, equals, word = pair.partition("=")
        if not equals:
            raise Error(f"a lookup's options are pairs such as sharding=hash, not {pair[:40]!r}")
        is_number = word.isascii() and word.isdigit() and len(word) < 20
        keywords[key] = int(word) if is_number else {"True": True, "False": False}.get(word, word)
    return layout_of(keywords)


def bags_of(op: ops.Lookup, operands: Sequence[HostArray | None]) -> Lookup:
    """An operand with no data is None. Uniform ids and bags of equal size stand in for those."""
    kinds = [value.type for value in op.operands]
    table, ids, offsets, *weights = (
        kind if array is None else array for array, kind in zip(operands, kinds, strict=True)
    )
    if isinstance(ids, Shape):
        require_memory(8 * ids.size, "drawing ids")
        ids = np.random.default_rng(0).integers(table.shape[0], size=ids.size)
    if isinstance(offsets, Shape):
        require_memory(8 * offsets.size, "drawing bags")
        offsets = np.arange(offsets.size) * ids.size // (offsets.size - 1)
    return Lookup(table, ids, offsets, weights[0] if weights else None, op.combiner)
