"""A collective names devices by number. Here those become places along the axes of a mesh."""

from collections.abc import Sequence

import numpy as np

from tpusim.errors import Error
from tpusim.importers.stablehlo.module import Devices, Operation
from tpusim.spmd.partition_specs import Axes, Mesh
from tpusim.spmd.per_chip import manual_axes

Rows = list[tuple[int, ...]]

GROUPED = ("all_reduce", "all_gather", "reduce_scatter")  # on a channel, across all partitions


def listed_ids(op: Operation) -> Rows:
    """Its groups, or its pairs of a source and a target. A group may be padded with -1."""
    given = op.attributes[
        "source_target_pairs" if op.name == "collective_permute" else "replica_groups"
    ]
    return [tuple(x for x in row if x >= 0) for row in given.tolist()] if given.size else []


def crosses_partitions(op: Operation) -> bool:
    return op.name == "partition_id" or op.attributes.get("channel_handle", 0) > 0


def device_rows(op: Operation, devices: Devices) -> Rows:
    """The same by the numbers of devices, as StableHLO's specification has it. Each replica's
    partitions are numbered in a run."""
    grid = np.arange(devices.count).reshape(devices.replicas, devices.partitions)
    if "use_global_device_ids" in op.attributes:
        lines = grid.reshape(1, -1)
    else:
        lines = grid if crosses_partitions(op) and op.name not in GROUPED else grid.T
    rows, count = listed_ids(op), lines.shape[1]
    if any(x >= count for row in rows for x in row):
        problem = f"{op.name} names device {max(map(max, rows))}, and there are only {count}"
        if count < devices.count and lines is not grid:
            needs = "a channel_handle" + " and use_global_device_ids" * (op.name in GROUPED)
            problem += f" replicas; to name partitions, give it {needs}"
        raise Error(problem)
    if not rows and op.name != "collective_permute":
        rows = [tuple(range(count))]
    if crosses_partitions(op) and op.name in GROUPED:
        return [tuple(lines[:, row].ravel().tolist()) for row in rows]
    return [tuple(line[[*row]].tolist()) for line in lines for row in rows]


def along_axes(rows: Sequence[tuple[int, ...]], mesh: Mesh) -> tuple[Axes, Rows]:
    """The fewest axes such that the rows repeat along the others, and the rows' places on them."""
    indices = {axis: mesh.axis_indices((axis,)) for axis in manual_axes(mesh)}
    moving = tuple(x for x, at in indices.items() if any(np.ptp(at[[*row]]) for row in rows))
    for axes in (moving, tuple(indices)):
        places = mesh.axis_indices(axes)
        own = list(dict.fromkeys(tuple(places[[*row]].tolist()) for row in rows))
        repeated = {
            tuple(line[[*row]].tolist()) for line in mesh.replica_groups(axes) for row in own
        }
        if repeated == set(rows):
            return axes, own
    raise Error("this collective reaches along an axis that is not manual; make that axis manual")
