"""Lookups and updates as ops of a graph. Their options are one attribute, such as "hot_rows=8"."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from tpusim.errors import Error
from tpusim.host import require_memory
from tpusim.ir import Shape, ops
from tpusim.ir.builder import active, emit
from tpusim.numerics.formats import BOOL, HostArray
from tpusim.numerics.integers import is_integer
from tpusim.sparsecore import checks
from tpusim.sparsecore.job import COMBINERS, Lookup, Options, Update, require_owners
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
    attributes, table = _attributes(combiner, layout), _table(operands[0])
    if (bags := _bags(table, *operands[1:3])) is None:
        return np.zeros((len(operands[2]) - 1, table.shape[1]), np.float32, like=table)
    arrays = table, *bags, *map(_in_f32, operands[3:])
    return Array(emit(ops.Lookup(tuple(x.value for x in arrays), **attributes)))


def trace_update(
    optimizer: type[ops.TableUpdate], operands: Sequence[Any], combiner: str, layout: Options | None
) -> list[Any]:
    """`operands` are in the op's order. Gives the table, and the accumulator if there is one."""
    attributes, table = _attributes(combiner, layout), _table(operands[0])
    require_owners(layout or Options())
    if not isinstance(rate := operands[4], Array):
        checks.checked_rate(rate)
    if (bags := _bags(table, *operands[1:3])) is None:
        return [table.copy(), *(_in_f32(operands[at]).copy() for at in optimizer.table_places[1:])]
    arrays = table, *bags, *map(_in_f32, operands[3:])
    return list(map(Array, active().add(optimizer(tuple(x.value for x in arrays), **attributes))))


def _attributes(combiner: str, layout: Options | None) -> dict[str, Any]:
    text = _ON_TENSORCORES
    if layout:
        usual = asdict(Options())
        text = " ".join(f"{key}={x}" for key, x in asdict(layout).items() if x != usual[key])
    return {"combiner": checks.checked_word(combiner, "combiner", COMBINERS), "options": text}


def _table(given: ArrayLike) -> Array:
    if active().in_kernel:
        raise Error("a kernel cannot look bags up or update them; do it in the calling program")
    checks.checked_table((table := as_array(given)).type)
    return table


def _bags(table: Array, ids: Any, offsets: Any) -> tuple[Array, Array] | None:
    """None if there are no ids, since a graph has no empty arrays."""
    if isinstance(ids, Array) or np.size(ids):
        return _in_int32(ids), _in_int32(offsets)
    if not isinstance(offsets, Array):
        checks.checked_bags(ids, offsets, table.shape[0])
    return None


def _in_int32(places: ArrayLike) -> Array:
    """Anything but integers stays as it is, for the op to refuse."""
    fmt = (x := as_array(places)).type.format
    return x if fmt.is_float or fmt is BOOL else hlo.as_indices(x)


def _in_f32(values: ArrayLike) -> Array:
    return as_array(values).astype("f32")


def options_of(op: ops.BagOp) -> Options | None:
    keywords: dict[str, object] = {}
    for pair in op.options.split():
        key, equals, word = pair.partition("=")
        if not equals:
            raise Error(f"{op.noun}'s options are pairs such as sharding=hash, not {pair[:40]!r}")
        is_number = word.isascii() and word.isdigit() and len(word) < 20
        keywords[key] = int(word) if is_number else {"True": True, "False": False}.get(word, word)
    return layout_of(keywords)


def bags_of(op: ops.BagOp, operands: Sequence[HostArray | None]) -> Lookup:
    """An operand with no data is None. Uniform ids and bags of equal size stand in for those."""
    given = _or_shapes(op, operands)
    (table, ids, offsets), weights = given[:3], given[op.arity :]
    if isinstance(ids, Shape):
        require_memory(8 * ids.size, "drawing ids")
        ids = np.random.default_rng(0).integers(table.shape[0], size=ids.size)
    if isinstance(offsets, Shape):
        require_memory(8 * offsets.size, "drawing bags")
        offsets = np.arange(offsets.size) * ids.size // (offsets.size - 1)
    return Lookup(table, ids, offsets, weights[0] if weights else None, op.combiner)


def work_of(op: ops.BagOp, operands: Sequence[HostArray | None]) -> Lookup | Update:
    """The op's part in a job. It has no values unless it has all of its operands but the ids'."""
    if isinstance(op, ops.Lookup):
        return bags_of(op, operands)
    gradients, rate, *accumulator = _or_shapes(op, operands)[3 : op.arity]
    if isinstance(rate, Shape):
        gradients, rate = op.operands[3].type, np.zeros(())
    return Update(bags_of(op, operands), gradients, op.opcode, float(rate), *accumulator)


def _or_shapes(op: ops.BagOp, operands: Sequence[HostArray | None]) -> list[checks.Operand]:
    return [kind if x is None else x for x, kind in zip(operands, op.operand_types, strict=True)]
