"""What a layer is written with: inputs and weights with their shardings, and products.

Arrays are whole, with a row for each token of every replica's microbatch.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

from tpusim.autodiff.markers import checkpoint, with_gradient
from tpusim.chips import Chip
from tpusim.ir import Region, Shape, Source, Value, ops
from tpusim.ir.builder import emit, recording, sourced_from
from tpusim.memory.layout import ceil_div
from tpusim.numerics.formats import BF16, Format
from tpusim.pod.constraints import MESH, constrain
from tpusim.pod.planner.fp8_products import fp8_dot
from tpusim.pod.planner.remat_policies import ELEMENTWISE, GATHERED
from tpusim.pod.planner.transformer import Model
from tpusim.spmd.partition_specs import Axes, Mesh, Spec, axes_of, with_dim
from tpusim.trace.context import TARGET, Target, setting
from tpusim.trace.promotion import as_array
from tpusim.trace.tracer import Array, DuckArray

REPLICAS = ("data", "fsdp", "expert")  # each chip along these has sequences of its own
FULLY_SHARDED = ("fsdp", "expert")
TOKENS = (*REPLICAS, "tensor")

# Tensor parallelism includes sequence parallelism: between a layer's parts, it shards the tokens.
STREAM, WHOLE_ROWS = (TOKENS, None), (REPLICAS, None)
BY_COLUMNS, BY_ROWS = (None, "tensor"), ("tensor", None)  # of a matrix


class Setting(NamedTuple):
    """All that a layer's graph depends on."""

    model: Model
    chip: Chip
    mesh: Mesh
    sequence: int
    microbatch: int
    dtype: str = "bf16"


class Weight(NamedTuple):
    value: Value
    axes: Axes  # that shard it between its uses
    is_borrowed: bool  # it belongs to another layer


class TracedLayer(NamedTuple):
    graph: Region
    specs: list[Spec]  # of its parameters
    stream: Value | None  # its input from the layer before
    weights: list[Weight]


def trace_layer(write: Callable[["Tracer"], DuckArray], given: Setting) -> TracedLayer:
    target = Target(given.chip, given.chip.cores)
    with recording(in_kernel=False) as graph, setting(MESH, given.mesh), setting(TARGET, target):
        tracer = Tracer(given, graph)
        graph.results = (as_array(write(tracer)).value,)
    return TracedLayer(graph, tracer.specs, tracer.stream_value, tracer.weights)


def resharded(x: DuckArray, before: object, after: object) -> Array:
    """Its cotangent goes the other way, so a gather's gradient is a reduce-scatter."""
    return with_gradient(constrain(x, after), lambda g: [constrain(g, before)], [x])


def part(name: str) -> AbstractContextManager[None]:
    """Timelines show the ops inside, and their gradients, under this name."""
    return sourced_from(Source(__file__, 1, name))


def part_of(segment: Region) -> str:
    source = segment.ops[-1].source
    return source.scope if source else "layer"


class Tracer:
    def __init__(self, given: Setting, graph: Region) -> None:
        self.model, self.mesh, self._graph = given.model, given.mesh, graph
        self._is_fp8, self.tensor = given.dtype == "fp8", given.mesh.sizes["tensor"]
        self.sequences = given.microbatch * self.mesh.size(REPLICAS)
        is_even = given.microbatch * given.sequence % self.tensor == 0
        self.sequence = given.sequence if is_even else self.padded(given.sequence)
        self.tokens = self.sequences * self.sequence
        self.specs: list[Spec] = []
        self.weights: list[Weight] = []
        self.stream_value: Value | None = None

    def padded(self, size: int) -> int:
        """So that tensor parallelism divides it."""
        return ceil_div(size, self.tensor) * self.tensor

    def input(self, shape: Sequence[int], fmt: Format, spec: object = None) -> Array:
        self._graph.parameters += (value := Value(Shape(shape, fmt)),)
        self.specs.append(self.mesh.even_spec(spec, value.type, "a layer's input"))
        return Array(value)

    def stream(self) -> Array:
        x = self.input((self.tokens, self.model.hidden), BF16, STREAM)
        self.stream_value = x.value
        return x

    def weight(self, *shape: int, spec: object = None, is_borrowed: bool = False) -> Array:
        """Sharded by `spec` while in use, and fully sharded otherwise."""
        used = self.mesh.spec(spec, len(shape), "a weight")
        choices = list(self._further_sharded(shape, used))
        stored = max(choices, key=lambda choice: len(axes_of(choice)), default=used)
        w = self.input(shape, BF16, stored)
        self.weights.append(Weight(w.value, axes_of(stored), is_borrowed))
        return checkpoint(resharded(w, stored, used), GATHERED)

    def _further_sharded(self, shape: Sequence[int], spec: Spec) -> Iterator[Spec]:
        free = tuple(x for x in self.mesh.axes(FULLY_SHARDED, "a weight") if x not in axes_of(spec))
        for dim in sorted(range(len(shape)), key=spec.__getitem__):
            for axes in (spec[dim] + free, spec[dim] + free[:1]):
                if shape[dim] % self.mesh.size(axes) == 0:
                    yield with_dim(spec, dim, axes)

    def dot(self, x: Array, w: Array, *, transposed: bool = False, wide: bool = False) -> Array:
        """`x @ w` in f32, perhaps for each expert. A `wide` one is in bf16 even in an FP8 step."""
        batch = tuple(range(w.ndim - 2))
        contracting = (x.ndim - 1,), (w.ndim - 2 + transposed,)
        op = ops.DotGeneral((x.value, w.value), contracting=contracting, batch=(batch, batch))
        if self._is_fp8 and not wide:
            return fp8_dot(op)
        return Array(emit(op.on(checkpoint(x, ELEMENTWISE).value, w.value)))

    def widening(self, x: Array, width: int, *, bias: bool) -> Array:
        """A linear layer whose columns are sharded. It takes whole rows."""
        y = self.dot(x, self.weight(x.shape[-1], width, spec=BY_COLUMNS))
        return as_array(y + self.weight(width, spec=["tensor"]) if bias else y, BF16.dtype)

    def narrowing(self, x: Array, *, bias: bool) -> Array:
        """A linear layer whose rows are sharded. It gives a part of the stream."""
        w = self.weight(x.shape[-1], self.model.hidden, spec=BY_ROWS)
        y = resharded(self.dot(x, w).astype(BF16), WHOLE_ROWS, STREAM)
        return as_array(y + self.weight(self.model.hidden)) if bias else y
