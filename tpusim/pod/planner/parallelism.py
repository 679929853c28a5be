"""A training job, a way to shard it, and the HBM that each chip then needs."""

import math
from dataclasses import dataclass
from functools import cached_property

from tpusim.chips import Chip
from tpusim.ici.topology import Slice
from tpusim.memory.layout import ceil_div
from tpusim.pod.planner.layer_shards import Layer, Layers, layers_of
from tpusim.pod.planner.transformer import Model
from tpusim.pod.planner.work import Work, size_bytes

# The later an axis comes, the more it communicates, and the nearer its chips are laid.
AXES = ("pipeline", "data", "fsdp", "expert", "tensor")
WEIGHT_BYTES = 2  # of a weight, or of its gradient
OPTIMIZER_BYTES = 12  # an f32 copy of a weight, and Adam's two moments


@dataclass(frozen=True)
class Job:
    model: Model
    chip: Chip
    slice: Slice
    batch: int
    sequence: int
    overlap: bool

    @property
    def parameters(self) -> int:
        return sum(layer.weights.total() for layer in self._unsharded)

    @property
    def flops(self) -> int:
        """The backward pass counts as two forward ones, and nothing recomputed counts."""
        return 3 * self.batch * sum(layer.flops for layer in self._unsharded)

    @property
    def _unsharded(self) -> list[Layer]:
        embedding, block, head, _ = layers_of(self.model, self.sequence, 1, 1, 1, False)
        return [embedding, *[block] * self.model.layers, head]


@dataclass(frozen=True)
class Layout:
    job: Job
    sizes: tuple[int, ...]  # of `AXES`
    microbatch: int = 1  # sequences
    recompute: bool = False  # keep only each layer's input, and run it again in the backward pass

    @cached_property
    def mesh(self) -> dict[str, int]:
        return dict(zip(AXES, self.sizes, strict=True))

    @property
    def sequences(self) -> int:
        """For each replica. If they do not share the batch evenly, all wait for the fullest."""
        return ceil_div(self.job.batch, self.chips(("data", "fsdp", "expert")))

    @property
    def microbatches(self) -> int:
        return ceil_div(self.sequences, self.microbatch)

    @cached_property
    def layers(self) -> Layers:
        job, mesh = self.job, self.mesh
        sharded = mesh["tensor"], mesh["expert"], mesh["pipeline"] > 1
        return layers_of(job.model, job.sequence, self.microbatch, *sharded)

    @cached_property
    def stages(self) -> list[tuple[Layer, ...]]:
        """Spare layers go to the stages after the first, which has the most activations."""
        count, (embedding, block, head, _) = self.mesh["pipeline"], self.layers
        each, spare = divmod(self.job.model.layers, count)
        stages = [(block,) * (each + (1 <= stage <= spare)) for stage in range(count)]
        stages[0] = (embedding, *stages[0])
        stages[-1] = (*stages[-1], head)
        return stages

    @cached_property
    def memory(self) -> dict[str, int]:
        """Bytes by use, on the stage that needs most."""
        return max(map(self._memory, range(len(self.stages))), key=lambda uses: sum(uses.values()))

    @property
    def hbm_bytes(self) -> int:
        return sum(self.memory.values())

    @property
    def fits(self) -> bool:
        return self.hbm_bytes <= self.job.chip.hbm_bytes

    def chips(self, axes: tuple[str, ...]) -> int:
        return math.prod(self.mesh[axis] for axis in axes)

    def held(self, layers: tuple[Layer, ...]) -> int:
        """The weights of these layers that one chip owns."""
        return sum(
            layers.count(layer) * ceil_div(count, self.chips(axes))
            for layer in set(layers)
            for axes, count in layer.weights.items()
        )

    def _memory(self, stage: int) -> dict[str, int]:
        layers, block = self.stages[stage], self.layers.block
        held, kinds = self.held(layers), set(layers)
        in_flight = min(self.microbatches, len(self.stages) - stage)
        kept = size_bytes(self.layers.stream) if self.recompute else block.saved_bytes
        saved = sum(kept if layer is block else layer.saved_bytes for layer in layers)
        # A layer's weights and gradients are whole for a while, beside the next one's in transit.
        gathered = max(
            sum(count for axes, count in layer.weights.items() if self.chips(axes) > 1)
            for layer in kinds
        )
        items = (item for layer in kinds for item in layer.backward if isinstance(item, Work))
        working = max(size_bytes(*item.shapes) for item in items)
        return {
            "weights": WEIGHT_BYTES * held,
            "gradients": WEIGHT_BYTES * held,
            "optimizer": OPTIMIZER_BYTES * held,
            "activations": in_flight * saved + self.recompute * block.saved_bytes,
            "buffers": 2 * WEIGHT_BYTES * gathered + working,
        }
