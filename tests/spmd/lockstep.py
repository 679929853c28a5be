"""A reference for a slice, with no machine: NumPy runs each chip's program, from one collective to
the next."""

from collections import Counter

import numpy as np

import tpusim
from tpusim.ici.topology import slice_of
from tpusim.ir import ops
from tpusim.ir.evaluator import evaluate_op
from tpusim.ir.verifier import verified
from tpusim.spmd.sharded_program import shard
from tpusim.trace.arguments import admit_arguments, flat_program
from tpusim.trace.context import SLICE, Target, setting
from tpusim.trace.graph_tracer import trace


def partitioned(fn, *args, chips=8):
    """The partition, its flat arguments, and how to rebuild its results."""
    chip = tpusim.chip("v5e")
    slice_, (fn, args) = slice_of(chip, chips), flat_program(fn, args)
    with setting(SLICE, slice_):
        graph, rebuild = trace(fn, args := admit_arguments(args), Target(chip, 1))
    partition = shard(graph, slice_)
    verified(partition.region)
    return partition, args, rebuild


def collectives(fn, *args, chips=8):
    """How many there are of each kind over each set of axes. One in a loop counts once."""
    found = _live(partitioned(fn, *args, chips=chips)[0].region)
    return Counter(
        f"{op.opcode} {'+'.join(op.axes)}" for op in found if isinstance(op, ops.Collective)
    )


def _live(region, needed=None):
    needed = set() if needed is None else needed
    needed.update(region.results)
    for op in reversed(region.ops):
        if needed.intersection(op.results):
            needed.update(op.operands)
            yield op
            for inner in op.regions:
                yield from _live(inner, needed)


def run(fn, *args, chips=8):
    partition, args, rebuild = partitioned(fn, *args, chips=chips)
    mesh = partition.mesh
    columns = list(map(mesh.shard_array, args, partition.in_specs))
    columns += [mesh.axis_indices(axes).astype(np.int32) for axes in partition.axis_indices]
    columns += [mesh.shard_array(op.array, spec) for op, spec in partition.weights]
    programs = [
        _steps(partition.region, [np.asarray(x[chip]) for x in columns], {})
        for chip in range(mesh.chips)
    ]
    ready, waiting, results = dict.fromkeys(range(mesh.chips)), {}, {}
    while ready:
        chip, received = ready.popitem()
        try:
            op, _ = waiting[chip] = programs[chip].send(received)
        except StopIteration as end:
            results[chip] = end.value
            continue
        along = next(row for row in mesh.replica_groups(op.axes) if chip in row)
        group = next(
            x for x in (along[[*y]] for y in op.groups or [range(len(along))]) if chip in x
        )
        if all(waiting.get(member, [None])[0] is op for member in group):
            ready.update(zip(group, op.exchange([waiting.pop(x)[1] for x in group]), strict=True))
    assert not waiting, "a collective waits for a chip that never reaches it"
    shards = zip(*(results[chip] for chip in range(mesh.chips)), strict=True)
    return rebuild(list(map(mesh.assemble, shards, partition.out_specs)))


def _steps(region, arguments, known):
    known.update(zip(region.parameters, arguments, strict=True))
    for op in region.ops:
        found = [known[value] for value in op.operands]
        match op:
            case ops.Collective():
                found = [(yield op, found[0])]
            case ops.Outlined():
                found = yield from _steps(op.body, found, known)
            case ops.Cond():
                found = yield from _steps(op.regions[0 if found[0] else 1], [], known)
            case ops.Loop():
                while found[0]:
                    found = yield from _steps(op.body, found[1:], known)
                found = found[1:]
            case ops.Expect():
                found = []
            case _:
                found = [evaluate_op(op, found)]
        known.update(zip(op.results, found, strict=True))
    return [known[value] for value in region.results]
