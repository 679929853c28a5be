"""What the views call a DMA, and the track that they put it on."""

from tpusim.compiler.vliw.symbols import Symbols, spaces_of
from tpusim.engines.replay import Replay
from tpusim.ir import Op, Space, ops
from tpusim.memory.pipes import make_pipes
from tpusim.profiler.timeline import Track

# A copy between chips is done when the links are, so it has no place in the order of a queue.
BETWEEN_CHIPS = Track("DMA queues", "Remote", "communication")


def queue_tracks(replay: Replay) -> dict[int, Track]:
    """The track of each pipe."""
    chip = replay.program.chip
    names: dict[int, str] = {}
    for core, route in enumerate(make_pipes(chip, len(replay.spans))[1].tolist()):
        hbm = "HBM" if chip.cores_share_hbm else f"HBM {core}"
        names |= dict(zip(route, (hbm, "CMEM read", "CMEM write", f"Local {core}"), strict=True))
    return {pipe: Track("DMA queues", name, "memory") for pipe, name in names.items()}


def is_between_chips(op: Op) -> bool:
    return isinstance(op, ops.DmaStart) and bool(op.across)


def copy_name(op: Op, symbols: Symbols) -> str:
    source, target = (window.buffer for window in op.windows[:2])
    name = (target if source.space is Space.HBM else source).name
    spaces = " to ".join(space.name for space in spaces_of(op, symbols.moved))
    return f"{name}: {spaces}" + ", between chips" * is_between_chips(op)
