"""The roofline model of a run: its FLOPs a byte and a second, against the cores' peaks."""

from dataclasses import dataclass

from tpusim.chips import Chip
from tpusim.memory.layout import LANES, SUBLANES
from tpusim.profiler.advice import Timed


@dataclass(frozen=True)
class Roofline:
    unit: str  # "FLOP" for the MXUs' work, or "op" for a lane of a VPU instruction
    intensity: float  # units for each byte of HBM traffic
    rate: float  # units a second
    peak: float
    bandwidth: float  # bytes a second, as published

    @property
    def ridge(self) -> float:
        """The intensity at which the two roofs meet."""
        return self.peak / self.bandwidth

    @property
    def span(self) -> tuple[float, float]:
        """Intensities that frame both the run and the ridge."""
        return min(self.intensity, self.ridge) / 10, max(self.intensity, self.ridge) * 10

    def roof(self, intensity: float) -> float:
        return min(self.peak, intensity * self.bandwidth)


def make_roofline(
    chip: Chip, cores: int, run: Timed, utilization: float, alu_lanes: int
) -> Roofline | None:
    """The MXUs' roofline or, where they do nothing, the VPU's. A plain copy has none."""
    flops, hbm_bytes, seconds = run.flops, run.hbm_bytes, run.cycles / chip.clock_hz
    if not hbm_bytes or not (flops or alu_lanes):
        return None
    bandwidth = chip.hbm_bandwidth * (1 if chip.cores_share_hbm else cores / chip.cores)
    if flops:  # utilization already weighs each dot by its dtype's peak
        rate = flops / seconds
        return Roofline("FLOP", flops / hbm_bytes, rate, rate / utilization, bandwidth)
    peak = cores * chip.vector_slots * SUBLANES * LANES * chip.clock_hz
    return Roofline("op", alu_lanes / hbm_bytes, alu_lanes / seconds, peak, bandwidth)
