"""Each chip's arguments, and which chips need not be simulated because others stand for them."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tpusim.compiler.vliw.program import Program
from tpusim.errors import Error
from tpusim.ici.topology import Ints
from tpusim.ir import Shape, ops
from tpusim.runtime.compiled import Argument, Compiled
from tpusim.spmd.partition_specs import Axes, Mesh, Spec, axes_of

MAX_DISTINCT_CHIPS = 256


class ChipInputs(NamedTuple):
    """Chips are numbered in the mesh's row-major order."""

    mesh: Mesh
    stand_ins: Ints  # for each chip, the one that is simulated in its place, which may be itself
    args: dict[int, list[Argument]]  # of each chip that is simulated
    whole: Sequence[Argument] = ()  # the arrays that they are shards of, if they are


def sharded_inputs(
    compiled: Compiled, args: Sequence[Argument], *, every_chip: bool = False
) -> ChipInputs:
    """Shards the whole arrays. Chips that cannot differ share a stand-in, unless `every_chip`."""
    partition = compiled._partition
    assert partition
    mesh = partition.mesh
    timing_only = any(isinstance(arg, Shape) for arg in args) or compiled._lacks_weights
    given = list(zip(args, partition.in_specs, strict=True))
    weights = list(_weights(compiled, timing_only))
    varying = [*map(_varies_along, given), *partition.axis_indices, *map(_varies_along, weights)]
    axes = tuple(mesh.sizes) if every_chip else _telling_axes(compiled, varying, timing_only)
    require_few(mesh.size(axes), timing_only)
    others = mesh.replica_groups(tuple(axis for axis in mesh.sizes if axis not in axes))
    stand_ins = np.empty(mesh.chips, np.int64)
    stand_ins[others] = others[:, :1]
    columns = [_shards(*pair, mesh) for pair in given]
    columns += _index_arguments(mesh, partition.axis_indices)
    columns += [_shards(*pair, mesh) for pair in weights]
    chips = sorted(others[:, 0].tolist())
    own = {chip: [column[chip] for column in columns] for chip in chips}
    return ChipInputs(mesh, stand_ins, own, args)


def _index_arguments(mesh: Mesh, wanted: Iterable[Axes]) -> list[list[Argument]]:
    """For each tuple of axes, every chip's place along them."""
    return [[np.array(at, np.int32) for at in mesh.axis_indices(axes).tolist()] for axes in wanted]


def require_few(chips: int, timing_only: bool) -> None:
    if chips <= MAX_DISTINCT_CHIPS:
        return
    if timing_only:
        raise Error(
            f"{chips:,} chips may each take their own time here, since their places or their data "
            f"decide a branch or an address, and at most {MAX_DISTINCT_CHIPS} are simulated one by "
            "one; use a smaller slice, or tpusim.pod.run, which times one chip"
        )
    raise Error(
        f"values are computed on at most {MAX_DISTINCT_CHIPS} chips; for {chips:,}, pass "
        "tpusim.Shape inputs (or --timing-only)"
    )


def _weights(compiled: Compiled, timing_only: bool) -> Iterator[tuple[Argument, Spec]]:
    """The program's own arrays that are sharded, and so are its chips' last arguments."""
    assert compiled._partition
    weights, parameters = compiled._partition.weights, compiled._lowered.region.parameters
    shards = parameters[len(parameters) - len(weights) :]
    for (op, spec), value in zip(weights, shards, strict=True):
        is_needed = not timing_only or value in compiled._control_dependent
        yield op.array if is_needed and op.array is not None else op.result.type, spec


def _varies_along(sharded: tuple[Argument, Spec]) -> Axes:
    arg, spec = sharded
    return () if isinstance(arg, Shape) else axes_of(spec)


def _shards(arg: Argument, spec: Spec, mesh: Mesh) -> list[Argument]:
    if isinstance(arg, Shape):
        return [mesh.shard_type(arg, spec)] * mesh.chips
    shards = mesh.shard_array(arg, spec)
    distinct = {id(shard): shard for shard in shards}
    dense = {key: np.asarray(shard, order="C") for key, shard in distinct.items()}
    return [dense[id(shard)] for shard in shards]


def _telling_axes(compiled: Compiled, varying: Sequence[Axes], timing_only: bool) -> Axes:
    """Those along which chips may differ: in time, or in a run with values, in anything.

    `varying` has those along which each of a chip's arguments does.
    """
    partition, region = compiled._partition, compiled._lowered.region
    assert partition
    if any(map(_tells_chips_apart, compiled._programs.values())):
        return tuple(partition.mesh.sizes)
    sources = list(zip(region.parameters, varying, strict=True))
    collectives = [op for op in region.walk() if isinstance(op, ops.Collective)]
    sources += [(op.result, op.axes) for op in collectives]
    # The host may prepare a value that controls the program from any of its arguments.
    prepared = (op.result for op in region.walk() if isinstance(op, ops.Prepared))
    sources += [(value, axes) for value in prepared for axes in varying]
    matters = compiled._control_dependent
    found = {axis for x, axes in sources if not timing_only or x in matters for axis in axes}
    if found:  # listed groups need not be alike along any one axis
        found.update(axis for op in collectives if op.groups for axis in op.axes)
    return tuple(axis for axis in partition.mesh.sizes if axis in found)


def _tells_chips_apart(program: Program) -> bool:
    symbols = program.symbols
    prints = any(isinstance(op, ops.Print) for op in symbols.ops)
    return symbols.spans_chips or symbols.reads_chip_index or prints
