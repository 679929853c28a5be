"""A simulated training step, and a ranking of them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tpusim.chips.measured_errors import statement
from tpusim.errors import Error, suggest
from tpusim.pod.planner.optimizer_programs import STATE_BYTES
from tpusim.pod.planner.parallelism import WEIGHT_BYTES, Layout
from tpusim.pod.planner.remat_policies import OPTIMIZER
from tpusim.pod.planner.training_step import Training
from tpusim.pod.timeline_result import TimelineResult
from tpusim.report import pod
from tpusim.report.spans import Span

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SHOWN = 12

# Every layout does the same useful work, so the fastest also has the highest utilisation.
ORDERS = {"seconds": 1, "utilization": -1, "hbm_bytes": 1}


class Step(TimelineResult):
    """One training step: forward, backward and the optimizer's update."""

    def __init__(self, layout: Layout) -> None:
        training, job = Training(layout), layout.job
        self._layout = layout
        self.model, self.parameters = job.model.family, job.size.parameters
        self.chip, self.topology, self.chips = job.chip.name, job.slice.name, job.slice.chips
        self.batch, self.sequence = job.batch, job.sequence
        self.mesh, self.placement = dict(layout.mesh), training.fabric.placement()
        self.microbatch, self.microbatches = layout.microbatch, layout.microbatches
        self.dtype, self.weight_dtype = job.dtype, job.weight_dtype
        self.recompute, self.activations = bool(layout.remat.recomputed), layout.remat.places()
        self.offload = [name for name, place in self.activations.items() if place == "offload"]
        self.offload += [OPTIMIZER] * (OPTIMIZER in layout.remat.offloaded)
        self.seconds, self.breakdown = training.seconds, training.breakdown()
        self.flops = job.flops
        peak = job.chip.peak_flops("e4m3" if job.dtype == "fp8" else "bf16")
        self.utilization = job.flops / (self.seconds * self.chips * peak)
        self.tokens_per_second = job.batch * job.sequence / self.seconds
        self.hbm_bytes, self.memory = layout.hbm_bytes, dict(layout.memory)
        self.hbm_limit_bytes, self.fits = job.chip.hbm_bytes, layout.fits
        self.host_bytes, self.host_limit_bytes = layout.host_bytes, job.chip.host_memory_bytes
        own_weights = WEIGHT_BYTES * (job.weight_dtype == "bf16")  # the state has no copy of them
        self.checkpoint_bytes = (STATE_BYTES[job.weight_dtype] + own_weights) * self.parameters
        self.accuracy = statement(job.chip, "training steps", job.chip.cores, on_pod=True)

    def spans(self) -> list[Span]:
        return Training(self._layout).spans()  # a plan has too many steps to keep them

    def to_dict(self) -> dict[str, Any]:
        """The result as JSON-ready data."""
        return {"format": 1} | {name: x for name, x in vars(self).items() if name != "_layout"}

    def __repr__(self) -> str:
        return pod.step_text(self.to_dict())

    def _headline(self) -> dict[str, object]:
        return {name: getattr(self, name) for name in (*ORDERS, "fits")}


@dataclass(frozen=True, repr=False)
class Plan:
    """The layouts that fit in HBM, the best first, and the meshes on which none does."""

    steps: list[Step]
    too_large: list[dict[str, Any]]

    @property
    def best(self) -> Step:
        return self.steps[0]

    def __iter__(self) -> Iterator[Step]:
        return iter(self.steps)

    def ranked(self, by: str) -> "Plan":
        """The same layouts, by `"seconds"`, `"utilization"` or `"hbm_bytes"`."""
        if not isinstance(by, str) or by not in ORDERS:
            raise Error(f"cannot rank by {by!r:.40}; {suggest(str(by), ORDERS)}")
        steps = sorted(self.steps, key=lambda step: (ORDERS[by] * getattr(step, by), step.seconds))
        return Plan(steps, self.too_large)

    def to_dict(self) -> dict[str, Any]:
        """The result as JSON-ready data."""
        steps = [step.to_dict() for step in self.steps]
        return {"format": 1, "steps": steps, "too_large": self.too_large}

    def table(self, most: int = SHOWN) -> str:
        return pod.plan_text(self.to_dict(), most)

    def plot(self, most: int = SHOWN) -> "Figure":
        """Where the time and the HBM of the first layouts go."""
        from tpusim.report.pod_plots import plot_ranking  # matplotlib is slow to import

        return plot_ranking(self.to_dict(), most)

    def __repr__(self) -> str:
        return self.table()

    def _headline(self) -> dict[str, object]:
        return self.best._headline() | {"mesh": pod.mesh_text(self.best.mesh)}
