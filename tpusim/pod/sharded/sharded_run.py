"""`pod.run`: trace a program, partition it, run its segments on the emulator, and time it all."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from tpusim import host
from tpusim.chips import ChipLike
from tpusim.compiler.graph.flops import useful_flops
from tpusim.errors import Error, format_bytes
from tpusim.ici.link_faults import Link, SlowLinks, with_faults
from tpusim.ici.topology import Topology, compact_shape, make_slice
from tpusim.ir import Op, Region, Shape, ops
from tpusim.ir.ops import lacks_weights
from tpusim.ir.printer import region_text
from tpusim.numerics.formats import HostArray
from tpusim.pod.constraints import MESH
from tpusim.pod.fabric import Fabric
from tpusim.pod.sharded import step_schedule
from tpusim.pod.sharded.event_limits import require_own_mesh, require_segments
from tpusim.pod.sharded.segments import Segment, Step, steps_of
from tpusim.pod.sharded.shard_executor import (
    MAX_COMPUTING_CHIPS,
    Cost,
    ShardExecutor,
    Shards,
)
from tpusim.pod.sharded.shard_executor import run_segment as _run_segment
from tpusim.pod.sharded.sharded_result import Run
from tpusim.pod.task_timeline import length
from tpusim.runtime.options import check_options
from tpusim.runtime.timing_inputs import holds_indices
from tpusim.spmd.partition_specs import Mesh, Spec, spec_text
from tpusim.spmd.partitioner import Partition, partition
from tpusim.trace.arguments import Program, admit_arguments, flat_program
from tpusim.trace.context import setting
from tpusim.trace.graph_tracer import trace


def run(
    fn: Program,
    *args: Any,
    mesh: Mapping[str, int],
    specs: Sequence[object] | None = None,
    out_specs: Sequence[object] | None = None,
    chip: ChipLike = "v5e",
    topology: Topology | None = None,
    overlap: bool = True,
    dead_links: Iterable[Link] = (),
    slow_links: SlowLinks | None = None,
    **run_options: Any,
) -> Run:
    """Run `fn(*args)` on a mesh of chips, such as `{"data": 4, "model": 2}`.

    `specs` has a spec for each array, such as `("data", None)`: the mesh axes that shard each of
    its dimensions. A result that `out_specs` leaves at None keeps the sharding that reaches it. The
    slice is the most compact one unless `topology` is given. If an argument is a `Shape`, the run
    gives timing alone. `run_options` are those of `tpusim.run`.
    """
    fn, args = flat_program(fn, args)
    options, admitted = check_options(chip, **run_options), admit_arguments(args)
    if options.donate:
        raise Error("a run on a slice keeps every argument until it ends; leave out donate")
    grid = Mesh.of(mesh)
    shape = compact_shape(options.chip, grid.chips) if topology is None else topology
    fabric = Fabric(with_faults(make_slice(options.chip, shape), dead_links, slow_links), mesh)
    with setting(MESH, grid):
        graph, rebuild = trace(fn, admitted, options.target)
    require_own_mesh(graph, grid)
    timing_only = any(isinstance(arg, Shape) for arg in admitted) or lacks_weights(graph)
    if not timing_only and grid.chips > MAX_COMPUTING_CHIPS:
        raise Error(
            f"shards are computed on at most {MAX_COMPUTING_CHIPS} chips; for a mesh of "
            f"{grid.chips:,}, pass tpusim.Shape inputs (or --timing-only)"
        )
    in_specs = [
        grid.even_spec(spec, graph.parameters[number].type, f"input {number + 1}")
        for number, spec in enumerate(grid.specs(specs, len(args), "input"))
    ]
    wanted = [
        spec if spec is None else grid.even_spec(spec, graph.results[n].type, f"result {n + 1}")
        for n, spec in enumerate(grid.specs(out_specs, len(graph.results), "result"))
    ]
    spmd = partition(graph, grid, in_specs, wanted)
    require_segments(spmd.region)
    steps = steps_of(spmd.region, spmd.ticks)
    hbm_bytes = step_schedule.peak_bytes(spmd.region, steps)
    if hbm_bytes > options.chip.hbm_bytes:
        raise Error(
            f"each chip needs {format_bytes(hbm_bytes)} of HBM and {options.chip.name} has "
            f"{format_bytes(options.chip.hbm_bytes)}; shard more of the arrays, or use more chips"
        )
    if not timing_only:
        host.require_memory(hbm_bytes * grid.chips, "holding every chip's shards")

    runner = partial(_run_segment, options)
    arguments = [_shards(*pair, grid, timing_only) for pair in zip(admitted, in_specs, strict=True)]
    arguments += [_axis_indices(grid, axes) for axes in spmd.axis_indices]
    results, costs = ShardExecutor(grid, runner, timing_only).run(spmd.region, steps, arguments)
    shards = zip(results, spmd.out_specs, strict=True)
    outputs = (grid.assemble(x, spec) for x, spec in shards if isinstance(x, list))

    spans = step_schedule.timeline(steps, costs, fabric, overlap)
    seconds, computing = length(spans), sum(cost.seconds for cost in costs.values())
    bubble = sum(
        cost.seconds * (1 - step.tick.busy_share)
        for step, cost in costs.items()
        if isinstance(step, Segment) and step.tick
    )
    return Run(
        output=None if timing_only else rebuild(list(outputs)),
        chip=options.chip.name,
        topology=fabric.slice.name,
        mesh=grid.sizes,
        placement=fabric.placement(),
        seconds=seconds,
        utilization=_useful_seconds(spmd, costs) / (seconds or 1),
        breakdown={
            "compute": computing - bubble,
            "communication": max(seconds - computing, 0.0),
            "bubble": bubble,
        },
        hbm_bytes=hbm_bytes,
        out_specs=list(map(spec_text, spmd.out_specs)),
        collectives=[
            {
                "op": step.opcode,
                "axes": list(step.axes),
                "bytes": step.array_bytes,
                "seconds": span.end - span.start,
                "source": step.source and str(step.source),
            }
            for step, span in zip(steps, spans, strict=True)
            if not isinstance(step, Segment)
        ],
        unsharded=list(dict.fromkeys(map(step_schedule.op_name, spmd.unsharded))),
        program=region_text(_in_order(spmd.region, steps)),
        _spans=step_schedule.by_stage(steps, spans),
    )


def _shards(arg: HostArray | Shape, spec: Spec, mesh: Mesh, timing_only: bool) -> Shards:
    kind = Shape(arg.shape, arg.dtype)
    if isinstance(arg, Shape) or (timing_only and not holds_indices(kind.format)):
        return mesh.shard_type(kind, spec)
    return mesh.shard_array(arg, spec)


def _axis_indices(mesh: Mesh, axes: tuple[str, ...]) -> Shards:
    scalars = [np.array(index, np.int32) for index in range(mesh.size(axes))]
    return [scalars[index] for index in mesh.axis_indices(axes)]


def _useful_seconds(spmd: Partition, costs: Mapping[Step, Cost]) -> float:
    """The MXUs' time at their peak, less what chips repeat and what the bubble wastes."""
    total = 0.0
    for step, cost in costs.items():
        body = step.region.ops if isinstance(step, Segment) else []
        flops = {op: sum(map(_flops, Region((), [op]).walk())) for op in body}
        useful = sum(count * spmd.useful.get(op, 1) for op, count in flops.items())
        total += cost.mxu_seconds * useful / (sum(flops.values()) or 1)
    return total


def _flops(op: Op) -> int:
    if isinstance(op, ops.KernelCall):
        # One that does not state its FLOPs counts only where it is alone.
        return int(op.kernel.useful_flops or 2)
    return useful_flops(op)


def _in_order(program: Region, steps: Sequence[Step]) -> Region:
    body = (op for x in steps for op in (x.region.ops if isinstance(x, Segment) else [x]))
    return Region(program.parameters, list(dict.fromkeys(body)), program.results)
