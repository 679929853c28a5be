"""A module that is one device's program: it has replicas, or collectives outside per-chip code.

It runs on every chip. As with `jax.pmap`, its results gain a first dimension that counts the
devices. An input with such a dimension is shared out, and any other is given to every chip.
"""

from collections.abc import Callable, Iterator, Sequence

from tpusim.errors import Error
from tpusim.importers.stablehlo.collective_rules import COLLECTIVES
from tpusim.importers.stablehlo.manual_regions import MANUAL
from tpusim.importers.stablehlo.module import Block, Devices, Operation
from tpusim.importers.stablehlo.replica_groups import GROUPED, crosses_partitions, listed_ids
from tpusim.ir.source_locations import located
from tpusim.ir.types import Shape
from tpusim.spmd.partition_specs import Mesh, Spec, replicated
from tpusim.spmd.per_chip import call_per_chip, needs_slice, sharding_slice
from tpusim.trace.data_movement import reshape
from tpusim.trace.tracer import Array

Body = Callable[[Devices, Sequence[Array]], list[Array]]


def is_per_device(main: Block) -> bool:
    return main.devices.replicas > 1 or any(True for _ in _bare_collectives(main, set()))


def on_each_device(
    main: Block, body: Body, inputs: Sequence[Array], types: Sequence[Shape], ranks: Sequence[int]
) -> list[Array]:
    """`types` are those of the module's inputs, and `ranks` those of its results."""
    bare, slice_ = list(_bare_collectives(main, set())), sharding_slice()
    devices = _devices(main.devices, bare, slice_.chips if slice_ else 1)
    if not slice_ and bare and devices.count > 1:
        raise located(needs_slice(f"this {bare[0].name}", devices.count), bare[0].source)
    count = slice_.chips if slice_ else 1
    for number, (x, kind) in enumerate(zip(inputs, types, strict=True), 1):
        if x.type != kind and len(x) != count:
            raise Error(
                f"input {number} is for {len(x)} devices, and the run has {count}; pass "
                f"topology={len(x)}, or one device's {kind}"
            )
    if not slice_:
        return body(Devices(), [reshape(x, t.shape) for x, t in zip(inputs, types, strict=True)])
    sizes = {"replica": devices.replicas, "partition": devices.partitions}
    mesh = Mesh({name: size for name, size in sizes.items() if size > 1} or {"replica": 1})
    mesh.require_slice(slice_)

    def stacked(ndim: int) -> Spec:
        return (tuple(mesh.sizes) if count > 1 else (), *replicated(ndim))

    def on_shards(shards: list[Array]) -> list[Array]:
        results = body(devices, [reshape(x, t.shape) for x, t in zip(shards, types, strict=True)])
        return [reshape(x, (1, *x.shape)) for x in results]

    pairs = zip(inputs, types, strict=True)
    specs = [replicated(t.ndim) if x.type == t else stacked(t.ndim) for x, t in pairs]
    return call_per_chip(on_shards, inputs, mesh, specs, list(map(stacked, ranks)))


def _devices(stated: Devices, bare: Sequence[Operation], chips: int) -> Devices:
    """A module that does not say how many it is for has those that it names, or else the run's."""
    if stated.count > 1:
        return stated
    lists = (listed_ids(op) for op in bare if op.operands)
    count = max([chips, *(x + 1 for rows in lists for row in rows for x in row)])
    # These ids count replicas even on a channel, unless they are global.
    by_partition = (
        crosses_partitions(op) and (op.name not in GROUPED or not any(map(any, listed_ids(op))))
        for op in bare
    )
    return Devices(1, count) if any(by_partition) else Devices(count, 1)


def _bare_collectives(block: Block, seen: set[Block]) -> Iterator[Operation]:
    seen.add(block)
    for op in block.operations:
        if op.name in COLLECTIVES:
            yield op
        for inner in () if op.name == MANUAL else op.blocks:
            if inner not in seen:
                yield from _bare_collectives(inner, seen)
