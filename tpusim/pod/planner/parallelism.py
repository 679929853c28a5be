"""A training job, a way to shard it, and the memory that each chip then needs."""

import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from itertools import product

from tpusim.chips import Chip
from tpusim.ici.topology import Slice
from tpusim.memory.layout import ceil_div
from tpusim.pod.planner.layer_phases import buffers_of, phases_of
from tpusim.pod.planner.layer_tracer import REPLICAS, Setting, Weight
from tpusim.pod.planner.optimizer_programs import STATE_BYTES
from tpusim.pod.planner.remat_policies import KEEP_ALL, OPTIMIZER, Remat
from tpusim.pod.planner.sharded_layers import Kind, Layer, Size, sharded_layer, size_of
from tpusim.pod.planner.transformer import Model
from tpusim.pod.sharded.step_schedule import total_bytes
from tpusim.spmd.partition_specs import Mesh

# The later an axis comes, the more it communicates, and the nearer its chips are laid.
AXES = ("pipeline", "data", "fsdp", "expert", "tensor")
WEIGHT_BYTES = 2  # of a weight, or of its gradient


@dataclass(frozen=True)
class Job:
    model: Model
    chip: Chip
    slice: Slice
    batch: int
    sequence: int
    overlap: bool
    dtype: str = "bf16"  # of the blocks' products
    weight_dtype: str = "f32"  # of the optimizer's state

    @cached_property
    def kinds(self) -> list[Kind]:
        """Of its layers, in order."""
        return ["embedding", *(x.within(self.sequence) for x in self.model.blocks), "head"]

    @cached_property
    def size(self) -> Size:
        """On one chip, with so many sequences that the experts share them evenly."""
        alone = Mesh(dict.fromkeys(AXES[1:], 1))
        given = Setting(self.model, self.chip, alone, self.sequence, self.model.experts)
        sizes = [size_of(kind, given) for kind in self.kinds]
        return Size(*map(sum, zip(*sizes, strict=True)))

    @property
    def flops(self) -> int:
        """The backward pass counts as two forward ones, and nothing recomputed counts."""
        return 3 * self.batch * self.size.flops


@dataclass(frozen=True)
class Layout:
    job: Job
    sizes: tuple[int, ...]  # of `AXES`
    microbatch: int = 1  # sequences
    remat: Remat = KEEP_ALL

    @cached_property
    def mesh(self) -> dict[str, int]:
        return dict(zip(AXES, self.sizes, strict=True))

    @property
    def sequences(self) -> int:
        """For each replica. If they do not share the batch evenly, all wait for the fullest."""
        return ceil_div(self.job.batch, self.chips(REPLICAS))

    @property
    def microbatches(self) -> int:
        return ceil_div(self.sequences, self.microbatch)

    def stages(self) -> list[tuple[Layer, ...]]:
        """Spare blocks go to the stages after the first, which has the most activations.

        The sizes of `data` and `fsdp` change a chip's program only in its collectives' groups. So
        layers are partitioned for two chips along each, and all those sizes share the result.
        """
        job, count = self.job, self.mesh["pipeline"]
        mesh = Mesh({"data": 2, "fsdp": 2} | {x: self.mesh[x] for x in ("expert", "tensor")})
        given = Setting(job.model, job.chip, mesh, job.sequence, self.microbatch, job.dtype)
        layers = {kind: sharded_layer(kind, given) for kind in set(job.kinds)}
        each, spare = divmod(job.model.layers, count)
        cuts = [1 + each * stage + min(stage - 1, spare) for stage in range(1, count)]
        spans = map(slice, [0, *cuts], [*cuts, None])
        return [tuple(map(layers.__getitem__, job.kinds[span])) for span in spans]

    @property
    def memory(self) -> dict[str, int]:
        """The bytes of HBM by use, on the stage that needs most."""
        return self._needs[0]

    @property
    def host_bytes(self) -> int:
        return self._needs[1]

    @property
    def hbm_bytes(self) -> int:
        return sum(self.memory.values())

    @property
    def fits(self) -> bool:
        chip = self.job.chip
        return self.hbm_bytes <= chip.hbm_bytes and self.host_bytes <= chip.host_memory_bytes

    def chips(self, axes: tuple[str, ...]) -> int:
        return math.prod(self.mesh[axis] for axis in axes)

    def shard(self, weight: Weight) -> int:
        return ceil_div(weight.value.type.size, self.chips(weight.axes))

    def held(self, layers: tuple[Layer, ...]) -> int:
        """The weights of these layers that one chip owns. A later stage has a tied table's copy."""
        copies = self.mesh["pipeline"] > 1
        return sum(
            count * self.shard(weight)
            for layer, count in Counter(layers).items()
            for weight in layer.weights
            if copies or not weight.is_borrowed
        )

    @cached_property
    def _needs(self) -> tuple[dict[str, int], int]:
        stages = self.stages()
        first = {layers: number for number, layers in reversed(list(enumerate(stages)))}
        needs = [
            self._stage_needs(x, min(self.microbatches, len(stages) - n)) for x, n in first.items()
        ]
        uses, host_bytes = zip(*needs, strict=True)
        return max(uses, key=lambda each: sum(each.values())), max(host_bytes)

    def _stage_needs(self, layers: tuple[Layer, ...], in_flight: int) -> tuple[dict[str, int], int]:
        held, kept, sent = self.held(layers), 0, 0
        for layer, count in Counter(layers).items():
            phases = phases_of(layer, self.remat)
            kept += in_flight * count * total_bytes(phases.kept)
            sent += in_flight * count * total_bytes(phases.forward.offloaded)
        state = STATE_BYTES[self.job.weight_dtype] * held
        offloaded_state = state * (OPTIMIZER in self.remat.offloaded)
        uses = {
            "weights": WEIGHT_BYTES * held,
            "gradients": WEIGHT_BYTES * held,
            "optimizer": state - offloaded_state,
            "activations": kept,
            "buffers": self._buffer_bytes(layers),
        }
        return uses, sent + offloaded_state

    def _buffer_bytes(self, layers: tuple[Layer, ...]) -> int:
        """A layer runs while the next one's inputs arrive, and the last one's results leave."""
        axes = frozenset(axis for axis in AXES if self.mesh[axis] > 1)
        buffers = {layer: buffers_of(layer, self.remat, axes) for layer in set(layers)}
        neighbours = set(zip((None, *layers), layers, (*layers[1:], None), strict=False))
        peaks = []
        for three, backward in product(neighbours, (False, True)):
            last, own, following = three[::-1] if backward else three
            leaving = buffers[last][backward].leaving if last else 0
            arriving = buffers[following][backward].arriving if following else 0
            peaks.append(leaving + buffers[own][backward].peak + arriving)
        return max(peaks)
