"""`pod.run`: trace a program, partition it, run its segments on the emulator, and time it all."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

import tpusim
from tpusim import host
from tpusim.compiler.graph.flops import useful_flops
from tpusim.errors import Error, format_bytes
from tpusim.ir import ops
from tpusim.ir.builder import inline
from tpusim.ir.graph import Op, Region
from tpusim.ir.printer import region_text
from tpusim.ir.types import Shape
from tpusim.numerics.formats import INT32
from tpusim.pod.fabric import Fabric
from tpusim.pod.ici.link_faults import Link, with_faults
from tpusim.pod.ici.topology import Topology, compact_shape, make_slice
from tpusim.pod.spmd import step_schedule
from tpusim.pod.spmd.collective_order import Segment, Step, steps_of
from tpusim.pod.spmd.constraints import MESH
from tpusim.pod.spmd.partition_specs import Mesh, Spec, spec_text
from tpusim.pod.spmd.partitioner import Partition, partition
from tpusim.pod.spmd.shard_executor import MOST_COMPUTING_CHIPS, Cost, Execution, Held
from tpusim.pod.spmd.sharded_result import Run
from tpusim.pod.task_timeline import length
from tpusim.runtime.options import ChipLike, check_options
from tpusim.trace import rule_table  # noqa: F401
from tpusim.trace.arguments import admit_arguments, flat_program
from tpusim.trace.context import setting
from tpusim.trace.graph_tracer import trace
from tpusim.trace.tracer import Array


def run(
    fn: Callable[..., Any],
    *args: Any,
    mesh: Mapping[str, int],
    specs: Sequence[Any] | None = None,
    out_specs: Sequence[Any] | None = None,
    chip: ChipLike = "v5e",
    topology: Topology | None = None,
    overlap: bool = True,
    dead_links: Iterable[Link] = (),
    slow_links: Mapping[Any, float] | None = None,
    **run_options: Any,
) -> Run:
    """Run `fn(*args)` on a mesh of chips, such as `{"data": 4, "model": 2}`.

    `specs` has a spec for each array, such as `("data", None)`: the mesh axes that cut each of its
    dimensions. A result that `out_specs` leaves at None keeps the sharding that reaches it. The
    slice is the most compact one unless `topology` is given. If an argument is a `Shape`, the run
    gives timing alone. `run_options` are those of `tpusim.run`.
    """
    fn, args = flat_program(fn, args)
    options, admitted = check_options(chip, **run_options), admit_arguments(args)
    grid = Mesh.of(mesh)
    shape = compact_shape(options.chip, grid.chips) if topology is None else topology
    fabric = Fabric(with_faults(make_slice(options.chip, shape), dead_links, slow_links), mesh)
    timing_only = any(isinstance(arg, Shape) for arg in admitted)
    if not timing_only and grid.chips > MOST_COMPUTING_CHIPS:
        raise Error(
            f"shards are computed on at most {MOST_COMPUTING_CHIPS} chips; for a mesh of "
            f"{grid.chips:,}, pass tpusim.Shape inputs (or --timing-only)"
        )

    with setting(MESH, grid):
        graph, rebuild = trace(fn, admitted, options.target)
    cuts = [
        grid.fitted(spec, graph.parameters[number].type, f"input {number + 1}")
        for number, spec in enumerate(grid.specs(specs, len(args), "input"))
    ]
    joins = [
        spec if spec is None else grid.fitted(spec, graph.results[n].type, f"result {n + 1}")
        for n, spec in enumerate(grid.specs(out_specs, len(graph.results), "result"))
    ]
    made = partition(graph, grid, cuts, joins)
    steps = steps_of(made.region, made.ticks)
    hbm_bytes = step_schedule.peak_bytes(made.region, steps)
    if hbm_bytes > options.chip.hbm_bytes:
        raise Error(
            f"each chip needs {format_bytes(hbm_bytes)} of HBM and {options.chip.name} has "
            f"{format_bytes(options.chip.hbm_bytes)}; shard more of the arrays, or use more chips"
        )
    if not timing_only:
        host.require_memory(hbm_bytes * grid.chips, "holding every chip's shards")

    runner = partial(_run_segment, {"chip": options.chip, **run_options})
    arguments = [
        _shards(arg, spec, grid, timing_only) for arg, spec in zip(admitted, cuts, strict=True)
    ]
    arguments += [_positions(grid, axes) for axes in made.positions]
    results, costs = Execution(grid, runner, timing_only).run(made.region, steps, arguments)
    outputs = (
        grid.joined(x, spec)
        for x, spec in zip(results, made.out_specs, strict=True)
        if isinstance(x, list)
    )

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
        utilization=_useful_seconds(made, costs) / (seconds or 1),
        breakdown={
            "compute": computing - bubble,
            "communication": max(seconds - computing, 0.0),
            "bubble": bubble,
        },
        hbm_bytes=hbm_bytes,
        out_specs=list(map(spec_text, made.out_specs)),
        collectives=[
            {
                "op": step.opcode,
                "axes": list(step.axes),
                "bytes": step_schedule.array_bytes(step, fabric),
                "seconds": span.end - span.start,
                "source": step.source and str(step.source),
            }
            for step, span in zip(steps, spans, strict=True)
            if not isinstance(step, Segment)
        ],
        unsharded=list(dict.fromkeys(map(step_schedule.op_name, made.unsharded))),
        program=region_text(_in_order(made.region, steps)),
        _spans=step_schedule.by_stage(steps, spans),
    )


def _shards(arg: Any, spec: Spec, mesh: Mesh, timing_only: bool) -> Held:
    kind = Shape(arg.shape, arg.dtype)
    if isinstance(arg, Shape) or (timing_only and kind.format is not INT32):
        return mesh.shard_type(kind, spec)
    return mesh.cut(arg, spec)


def _positions(mesh: Mesh, axes: tuple[str, ...]) -> Held:
    scalars = [np.array(position, np.int32) for position in range(mesh.size(axes))]
    return [scalars[position] for position in mesh.positions(axes)]


def _run_segment(options: dict[str, Any], region: Region, args: Sequence[Any]) -> tuple[Any, Cost]:
    def program(*inputs: Array) -> list[Array]:
        return list(map(Array, inline(region, [x.value for x in inputs])))

    result = tpusim.run(program, *args, **options)
    return result.output, Cost(result.seconds, result.seconds * result.utilization)


def _useful_seconds(made: Partition, costs: Mapping[Step, Cost]) -> float:
    """The MXUs' time at their peak, less what chips repeat and what the bubble wastes."""
    total = 0.0
    for step, cost in costs.items():
        body = step.region.ops if isinstance(step, Segment) else []
        products = {op: sum(map(_flops, Region((), [op]).walk())) for op in body}
        useful = sum(count * made.useful.get(op, 1) for op, count in products.items())
        total += cost.mxu_seconds * useful / (sum(products.values()) or 1)
    return total


def _flops(op: Op) -> int:
    if isinstance(op, ops.KernelCall):
        # One that does not state its FLOPs counts only where it is alone.
        return int(op.kernel.useful_flops or 2)
    return useful_flops(op)


def _in_order(program: Region, steps: Sequence[Step]) -> Region:
    body = (
        op for step in steps for op in (step.region.ops if isinstance(step, Segment) else [step])
    )
    return Region(program.parameters, list(dict.fromkeys(body)), program.results)
