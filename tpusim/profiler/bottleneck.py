"""Names what limits one chip's run."""

from collections.abc import Mapping

from tpusim.profiler.timeline_builder import Runs


def bound_of(
    breakdown: Mapping[str, int],
    runs: Runs,
    *,
    hbm_cycles: float,
    collective_cycles: int,
    link_cycles: float,
) -> str:
    """A cause of the breakdown, or a part of the machine.

    It takes the cycles in which HBM moved data, those in which the chip waited for collectives, and
    those in which the slice's busiest link worked.
    """
    in_kernels = sum(record.cycles for _, record in runs)
    for_lookups = sum(breakdown.values()) - in_kernels - collective_cycles
    if for_lookups > max(in_kernels, collective_cycles):
        return "sparsecore"
    causes, for_chips = dict(breakdown), collective_cycles
    causes["sync_wait"] -= collective_cycles
    bound, spanning = _in_kernels(causes, hbm_cycles), _spanning(runs)
    # A wait in a kernel that spans chips is for them, unless HBM is what holds its copies up.
    if bound != "hbm_bandwidth" or link_cycles > hbm_cycles:
        for cause in ("dma_wait", "sync_wait"):
            waits = sum(record.breakdown[cause] for _, record in spanning)
            causes[cause], for_chips = causes[cause] - waits, for_chips + waits
    return "interconnect" if for_chips > max(causes.values()) else bound


def _spanning(runs: Runs) -> Runs:
    return [(replay, record) for replay, record in runs if replay.program.symbols.spans_chips]


def _in_kernels(breakdown: Mapping[str, int], moving: float) -> str:
    cycles, waiting = sum(breakdown.values()), breakdown["dma_wait"]
    working = {cause: n for cause, n in breakdown.items() if cause != "dma_wait"}
    if moving >= max(cycles - waiting, cycles / 2):
        return "hbm_bandwidth"
    if waiting > max(working.values()):
        return "hbm_bandwidth" if 2 * moving >= waiting else "dma_latency"
    return max(working, key=lambda cause: working[cause])
