"""The rules of StableHLO's collectives, and of the regions of per-chip code that hold them."""

from dataclasses import replace
from functools import reduce

import numpy as np

from tpusim.errors import Error
from tpusim.importers.stablehlo.manual_regions import ENTER, LEAVE, MANUAL
from tpusim.importers.stablehlo.module import Operation, Variable
from tpusim.importers.stablehlo.placements import hlo_mesh, placement
from tpusim.importers.stablehlo.reduction_rules import ufuncs_of
from tpusim.importers.stablehlo.replica_groups import Rows, along_axes, device_rows
from tpusim.importers.stablehlo.sharding_text import Placement, axis_names
from tpusim.importers.stablehlo.translator import HloValue, Rule, Translator
from tpusim.ir import ops
from tpusim.numerics.formats import BOOL
from tpusim.spmd.partition_specs import Axes, Mesh, replicated, without
from tpusim.spmd.per_chip import (
    auto_axes,
    axis_index,
    call_per_chip,
    collective,
    manual_axes,
    needs_slice,
    one_term,
    sharding_slice,
)
from tpusim.trace.context import MESH_AXES
from tpusim.trace.promotion import as_array
from tpusim.trace.tracer import Array

_ON_BOOLS = {"add": "bitwise_or", "multiply": "bitwise_and"}


def _manual_computation(ctx: Translator, op: Operation, *operands: HloValue) -> list[HloValue]:
    (body,) = op.blocks
    if "manual_axes" in op.attributes:
        texts = [*op.attributes["in_shardings"], *op.attributes["out_shardings"]]
    else:
        texts = [x.sharding for x in (*op.operands, *op.results)]
    variables = list(zip((*op.operands, *op.results), texts, strict=True))
    found = {at: _placement(ctx, *pair) for at, pair in enumerate(variables) if _has_data(pair[0])}
    mesh = next((x.mesh for x in found.values()), Mesh({}))
    inner = replace(ctx, devices=replace(ctx.devices, replicas=1, partitions=mesh.chips))
    if mesh.chips == 1 or not any(map(_has_data, op.results)):
        return inner.run(body, operands) if mesh.chips == 1 else [None] * len(op.results)
    manual = tuple(axis for axis in _manual_axes(ctx, op, mesh) if axis in auto_axes(mesh))
    if not (slice_ := sharding_slice()):
        raise needs_slice("this manual computation", mesh.chips)
    mesh.require_slice(slice_)
    if not all(x.is_in_order for x in found.values()):
        raise Error("per-chip code needs its mesh's devices in row-major order; export it so")
    others = tuple(axis for axis in mesh.sizes if axis not in manual)
    ins = [x for at, x in found.items() if at < len(operands)]
    outs = [x for at, x in found.items() if at >= len(operands)]

    def on_shards(shards: list[Array]) -> list[Array]:
        terms = (one_term(x, mesh, own.unreduced) for x, own in zip(shards, ins, strict=True))
        arguments = [next(terms) if _has_data(x) else None for x in body.parameters]
        for x, parameter in zip(arguments, body.parameters, strict=True):
            if x is not None and x.shape != parameter.tensor.shape:
                raise Error(f"a shard has the shape {x.shape}, not {parameter.tensor.shape}")
        return [x for x in inner.run(body, arguments) if isinstance(x, Array)]

    arrays = [x for x in operands if isinstance(x, Array)]
    specs = [[without(x.spec, others) for x in side] for side in (ins, outs)]
    partial = [x.unreduced for x in outs]
    results = iter(call_per_chip(on_shards, arrays, mesh, specs[0], specs[1], manual, partial))
    return [next(results) if _has_data(x) else None for x in op.results]


def _stray(ctx: Translator, op: Operation, *operands: HloValue) -> list[HloValue]:
    """The reader has made regions of the others."""
    raise Error(f"this shard never becomes whole; pass what it gives to {LEAVE} in the same block")


def _has_data(variable: Variable) -> bool:
    return variable.type is not None and not variable.tensor.is_empty


def _placement(ctx: Translator, variable: Variable, text: str) -> Placement:
    ndim = len(variable.tensor.shape)
    return placement(text, ndim, ctx.devices) or Placement(hlo_mesh(ctx.devices), replicated(ndim))


def _manual_axes(ctx: Translator, op: Operation, mesh: Mesh) -> Axes:
    if "manual_axes" in op.attributes:
        return axis_names(op.attributes["manual_axes"], mesh)
    marked = [x for x in (*op.blocks[0].parameters, *op.blocks[0].results) if x.sharding]
    return _placement(ctx, marked[0], marked[0].sharding).manual if marked else tuple(mesh.sizes)


def _mesh() -> Mesh:
    return Mesh(dict(MESH_AXES.get({"replica": 1})))


def _among(ctx: Translator, op: Operation) -> tuple[Mesh, Axes, Rows]:
    rows = device_rows(op, ctx.devices)
    if "has_dynamic_root" in op.attributes:
        raise Error(f"a {op.name} whose root is an operand is not supported; use an all_gather")
    if op.name == "collective_broadcast":
        rows = [(row[0], target) for row in rows for target in row]
    elif op.name != "collective_permute" and sum(map(len, rows)) != ctx.devices.count:
        raise Error(
            f"the groups of {op.name} hold {sum(map(len, rows))} devices, and the run has "
            f"{ctx.devices.count} chips; give it a slice of that many"
        )
    return _mesh(), *along_axes(rows, _mesh())


def _reduced(ctx: Translator, op: Operation, x: Array, result: Variable) -> Array:
    """With a reducer that the links lack, each chip gathers the terms and combines them itself."""
    x, among = x.astype(result.tensor.format), _among(ctx, op)
    split = op.attributes.get("scatter_dimension")
    if names := ufuncs_of(op.blocks[0]):
        fold = _ON_BOOLS.get(names[0], names[0]) if x.type.format is BOOL else names[0]
        kind = ops.AllReduce if split is None else ops.ReduceScatter
        return collective(kind, x, *among, fold=fold, split=split)
    if split is None:
        terms = collective(ops.AllGather, as_array(x[None]), *among, join=0)
    else:
        terms = collective(ops.AllToAll, as_array(x[None]), *among, join=0, split=split + 1)
    return reduce(lambda *pair: ctx.run_vectorized(op.blocks[0], pair)[0], map(as_array, terms))


def _all_reduce(ctx: Translator, op: Operation, *operands: Array | None) -> list[HloValue]:
    pairs = zip(operands, op.results, strict=True)
    return [None if x is None else _reduced(ctx, op, x, result) for x, result in pairs]


def _exchange(ctx: Translator, op: Operation, *operands: Array | None) -> list[HloValue]:
    get, among = op.attributes.get, _among(ctx, op)
    kind = ops.AllGather if op.name == "all_gather" else ops.AllToAll
    join, split = get("all_gather_dim", get("concat_dimension")), get("split_dimension")
    return [
        None if x is None else collective(kind, x, *among, join=join, split=split) for x in operands
    ]


def _permute(ctx: Translator, op: Operation, *operands: Array | None) -> list[HloValue]:
    mesh, axes, pairs = _among(ctx, op)
    return [
        None if x is None else collective(ops.Permute, x, mesh, axes, None, pairs=tuple(pairs))
        for x in operands
    ]


def _own_number(ctx: Translator, op: Operation) -> Array:
    """Along an axis that is not manual, it is the first chip's."""
    mesh = _mesh()
    names, manual = list(mesh.sizes), manual_axes(mesh)
    number = axis_index(mesh, manual)
    if mesh.size(manual) < mesh.chips:
        terms = (axis_index(mesh, (x,)) * mesh.size(names[names.index(x) + 1 :]) for x in manual)
        number = as_array(sum(terms, np.int32(0)))
    replica, partition = divmod(number, ctx.devices.partitions)
    return as_array(replica if op.name == "replica_id" else partition)


COLLECTIVES = {
    **dict.fromkeys(("all_reduce", "reduce_scatter"), Rule(_all_reduce)),
    **dict.fromkeys(("all_gather", "all_to_all"), Rule(_exchange)),
    **dict.fromkeys(("collective_permute", "collective_broadcast"), Rule(_permute)),
    **dict.fromkeys(("replica_id", "partition_id"), Rule(_own_number)),
}
RULES = {
    **COLLECTIVES,
    MANUAL: Rule(_manual_computation),
    **dict.fromkeys((ENTER, LEAVE), Rule(_stray)),
}
