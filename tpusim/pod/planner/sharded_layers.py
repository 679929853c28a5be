"""A traced layer, differentiated and partitioned: one chip's steps, forward and backward."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import NamedTuple

from tpusim import host
from tpusim.autodiff.reverse_mode import Differentiated, differentiate
from tpusim.compiler.graph.flops import useful_flops
from tpusim.compiler.graph.passes.dce import eliminate_dead_code
from tpusim.ir import Op, Region, Value, ops
from tpusim.ir.ops import Collective
from tpusim.pod.constraints import MESH
from tpusim.pod.planner import model_layers
from tpusim.pod.planner.kernel_steps import kernel_steps
from tpusim.pod.planner.layer_patterns import Block
from tpusim.pod.planner.layer_tracer import Setting, TracedLayer, Tracer, Weight, trace_layer
from tpusim.pod.planner.remat_policies import INPUT
from tpusim.pod.sharded.segments import Step
from tpusim.spmd.partitioner import partition
from tpusim.trace.context import TARGET, Target, setting
from tpusim.trace.tracer import DuckArray

Kind = Block | str  # or "embedding" or "head"


@dataclass(frozen=True, eq=False)
class Layer:
    """The backward steps read the forward ones' values."""

    is_block: bool
    weights: list[Weight]
    gathers: list[Collective]  # of the weights
    forward: list[Step]
    backward: list[Step]
    reductions: dict[Collective, Weight]  # of the gradients
    names: dict[Value, str]  # of the checkpoints
    output: Value
    gradients: list[Value]  # before their reductions
    cotangents: list[Value]  # of its output, and of its input if it has one


def traced(kind: Kind, given: Setting) -> TracedLayer:
    ends: dict[Kind, Callable[[Tracer], DuckArray]] = {
        "embedding": model_layers.embedding,
        "head": model_layers.head,
    }
    write = partial(model_layers.block, kind=kind) if isinstance(kind, Block) else ends[kind]
    return trace_layer(write, given)


def both_passes(layer: TracedLayer, given: Setting) -> Differentiated:
    """The backward one gives the weights' gradients, and then the stream's cotangent."""
    inputs = [weight.value for weight in layer.weights] + [x for x in [layer.stream] if x]
    with setting(MESH, given.mesh), setting(TARGET, Target(given.chip, given.chip.cores)):
        forward, backward, names = differentiate(layer.graph, inputs)
    return Differentiated(eliminate_dead_code(forward), eliminate_dead_code(backward), names)


@lru_cache(maxsize=256)
def sharded_layer(kind: Kind, given: Setting) -> Layer:
    with host.fewer_collections():
        layer = traced(kind, given)
        passes, count = both_passes(layer, given), len(layer.weights)
        ahead = partition(
            passes.forward, given.mesh, layer.specs, [None] * len(passes.forward.results)
        )
        output_spec, *saved_specs = ahead.out_specs
        specs = [*layer.specs, *saved_specs, output_spec]
        back = partition(passes.backward, given.mesh, specs, [None] * len(passes.backward.results))
    forward, backward = ahead.region, back.region
    output, *saved = forward.results
    inputs = dict(zip(layer.graph.parameters, forward.parameters, strict=False))
    shared = dict(zip(backward.parameters, (*inputs.values(), *saved), strict=False))
    for op in backward.ops:
        op.rename(shared)
    names = dict(zip(saved, passes.checkpoints, strict=True))
    names |= {inputs[layer.stream]: INPUT} if layer.stream else {}

    shards = {inputs[weight.value] for weight in layer.weights}
    gathers = [op for op in forward.ops if isinstance(op, Collective) and op.operands[0] in shards]
    producers = {value: op for op in backward.ops for value in op.results}
    reductions, gradients = dict[Collective, Weight](), []
    for weight, value in zip(layer.weights[::-1], backward.results[:count][::-1], strict=True):
        chain = _collectives_behind(value, producers)
        reductions |= dict.fromkeys(chain, weight)
        gradients.append(chain[0].operands[0] if chain else value)
    return Layer(
        is_block=isinstance(kind, Block),
        weights=layer.weights,
        gathers=gathers,
        forward=kernel_steps(_without(forward, gathers, forward.results), names),
        backward=kernel_steps(
            _without(backward, reductions, (*gradients, *backward.results[count:]))
        ),
        reductions=reductions,
        names=names,
        output=output,
        gradients=gradients,
        cotangents=[backward.parameters[len(specs) - 1], *backward.results[count:]],
    )


def _collectives_behind(value: Value, producers: dict[Value, Op]) -> list[Collective]:
    op = producers.get(value)
    return (
        [*_collectives_behind(op.operands[0], producers), op] if isinstance(op, Collective) else []
    )


def _without(program: Region, apart: Collection[Op], results: Sequence[Value]) -> Region:
    """The collectives on weights are set apart, since they run during the neighbouring layers."""
    return replace(program, ops=[op for op in program.ops if op not in apart], results=(*results,))


class Size(NamedTuple):
    parameters: int
    flops: int  # of one sequence's forward pass


@lru_cache(maxsize=64)
def size_of(kind: Kind, given: Setting) -> Size:
    layer = traced(kind, given)
    flops = sum(
        op.kernel.useful_flops or 0 if isinstance(op, ops.KernelCall) else useful_flops(op)
        for op in layer.graph.walk()
    )
    parameters = sum(x.value.type.size for x in layer.weights if not x.is_borrowed)
    return Size(parameters, flops // given.microbatch)
