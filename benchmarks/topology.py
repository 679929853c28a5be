"""ResNet-50's topology on a 128×128 weight-stationary array, beside SCALE-Sim.

SCALE-Sim needs many minutes, so it is stopped once it has taken `patience` times our time. The
ratio is then that time-out, and only a bound. `python -m benchmarks.topology` lets it finish. Our
time includes reading the files; both leave out imports and a first run. The cycles of every layer
that SCALE-Sim finishes must equal ours.

The cycles are the same, but the work is not: we step one tile's control and multiply by the number
of tiles, where SCALE-Sim generates the addresses of every cycle.
"""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.cycle_counts import PeerMissingError, ask_peer
from benchmarks.fairness import best_seconds
from benchmarks.rows import MILLISECONDS, Row, at_most, table
from benchmarks.scalesim_peer import ARRAY_SIZE, CONFIG
from tpusim.importers.scalesim.run_topology import run_topology

TINY = dict(layers=slice(1, 3), patience=150, rounds=1)
HEADER = "Layer,IFMAP Height,IFMAP Width,Filter Height,Filter Width,Channels,Num Filter,Strides,\n"


def resnet50() -> Iterator[str]:
    """The rows for the network of He et al. (2015), table 1, on one 224×224 image."""

    def row(name: str, outputs: int, taps: int, channels: int, filters: int, stride: int) -> str:
        size = (outputs - 1) * stride + taps  # a topology's input includes its padding
        return f"{name},{size},{size},{taps},{taps},{channels},{filters},{stride},\n"

    yield row("conv1", 112, 7, 3, 64, 2)
    channels = 64
    for stage, blocks in enumerate((3, 4, 6, 3)):
        outputs, width = 56 >> stage, 64 << stage
        for block in range(blocks):
            name, stride = f"conv{stage + 2}_{block + 1}", 2 if stage and not block else 1
            yield row(f"{name}a", outputs, 1, channels, width, stride)
            yield row(f"{name}b", outputs, 3, width, width, 1)
            yield row(f"{name}c", outputs, 1, width, 4 * width, 1)
            if not block:
                yield row(f"{name}_shortcut", outputs, 1, channels, 4 * width, stride)
            channels = 4 * width
    yield row("fc", 1, 1, channels, 1000, 1)


def measure(
    layers: slice = slice(None), patience: float | None = 1000, rounds: int = 5
) -> Iterator[Row]:
    """With `patience=None`, SCALE-Sim runs to the end."""
    text = HEADER + "".join(list(resnet50())[layers])
    with tempfile.TemporaryDirectory() as folder:
        topology, config = Path(folder, "resnet50.csv"), Path(folder, "array.cfg")
        topology.write_text(text)
        config.write_text(CONFIG.format(rows=ARRAY_SIZE, cols=ARRAY_SIZE, dataflow="ws"))
        work = partial(run_topology, topology, chip=config)
        (ours,) = best_seconds([work], rounds)
        cycles = [layer.scalesim_cycles for layer in work().layers]

    name = f"ResNet-50's topology, {len(cycles)} layers, one tile stepped and multiplied"
    name, target = f"{name}, vs SCALE-Sim", at_most(1 / 100)
    try:
        peer, theirs, finished = ask_peer(
            {"topology": text, "max_seconds": patience and patience * ours}
        )
    except PeerMissingError as reason:
        yield Row(name, MILLISECONDS, ours, target=target, skipped=str(reason))
        return
    if theirs != cycles[: len(theirs)]:
        raise AssertionError(f"SCALE-Sim counts {theirs}, and we count {cycles}")
    if not finished:
        name += f" stopped in layer {len(theirs) + 1}"
    yield Row(name, MILLISECONDS, ours, peer, target, timed_out=not finished)


if __name__ == "__main__":
    print(table(measure(patience=None)))
