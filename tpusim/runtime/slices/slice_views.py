"""The tracks that a run on a slice adds to its views: one for each chip, and one for each link."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from tpusim.ici.topology import Ints
from tpusim.profiler.timeline import Slice, Track
from tpusim.profiler.whole_tracks import Tracks, collective_tracks, within
from tpusim.report.text import chips_text
from tpusim.runtime.drawable import Drawable
from tpusim.runtime.slices.slice_record import IDLE, Round, SliceRecord

MAX_DETAILED_CHIPS = 16  # whose units a trace shows; past that, it shows the last chip's alone
MAX_LISTED_CHIPS = 256  # past which a trace shows chips that are alike as one

_PAGE_CHIPS, _PAGE_LINKS = 8, 12


def overview_tracks(record: SliceRecord[Drawable], max_slices: int) -> Tracks:
    """For a page or a plot: the last chips to end, and the busiest links in each direction."""
    named = _named_chips(record, _PAGE_CHIPS)
    latest = sorted(named, key=lambda name: -record.results[named[name]].cycles)[:_PAGE_CHIPS]
    budget = max_slices // (_PAGE_CHIPS + _PAGE_LINKS)
    tracks = {
        Track("Kernels", name, "compute"): _kernels(record.results[chip], budget)
        for name, chip in named.items()
        if name in latest
    }
    ports = record.slice.ports
    ranked = np.argsort(-record.link_bytes.reshape(-1, ports), axis=0, kind="stable")
    links = (ranked * ports + np.arange(ports)).ravel()
    busiest = links[record.link_bytes[links] > 0][:_PAGE_LINKS]
    return tracks | _link_tracks(record, np.sort(busiest), budget * _PAGE_LINKS)


def trace_tracks(
    record: SliceRecord[Drawable], detail: Callable[[Drawable, int], Tracks], max_slices: int
) -> Tracks:
    """A group for each chip, and one of the links. `detail` gives all the tracks of one chip."""
    named = _named_chips(record, MAX_LISTED_CHIPS)
    is_small, budget = len(named) <= MAX_DETAILED_CHIPS, max_slices // 2 // len(named)
    made: dict[tuple[int, bool], Tracks] = {}
    tracks: Tracks = {}
    for name, chip in named.items():
        own = record.results[chip]
        is_detailed = is_small or (chip == record.last_chip and (chip, True) not in made)
        if (chip, is_detailed) not in made:
            most = budget if is_small else max_slices // 4
            made[chip, is_detailed] = detail(own, most) if is_detailed else _outline(own, budget)
        for track, slices in made[chip, is_detailed].items():
            tracks[Track(name, f"{track.group}: {track.name}", track.kind)] = slices
    return tracks | _link_tracks(record, np.arange(record.link_bytes.size), max_slices // 2)


def _named_chips(record: SliceRecord[Drawable], most: int) -> dict[str, int]:
    """Each chip's stand-in, by name. If there are too many, those that share one share a name."""
    alike: dict[tuple[int, int], list[int]] = defaultdict(list)
    for chip, stand_in in enumerate(record.stand_ins.tolist()):
        if stand_in != IDLE:
            alike[stand_in, chip if len(record.stand_ins) <= most else 0].append(chip)
    return {chips_text(chips).capitalize(): stand_in for (stand_in, _), chips in alike.items()}


def _outline(own: Drawable, max_slices: int) -> Tracks:
    kernels = {Track("Program", "Kernels", "step"): _kernels(own, max_slices // 2)}
    return kernels | collective_tracks(own.collectives, max_slices // 2)


def _kernels(own: Drawable, max_slices: int) -> list[Slice]:
    slices = [
        Slice(start, start + record.cycles, replay.program.kernel.name)
        for start, (replay, record) in zip(own._starts, own._shared_runs, strict=True)
    ]
    return within(slices, max_slices)


def _link_tracks(record: SliceRecord[Drawable], links: Ints, max_slices: int) -> Tracks:
    """Of those among these links that carried something."""
    links = links[record.link_bytes[links] > 0]
    most, rounds = max(max_slices // max(len(links), 1), 1), record.rounds
    found: dict[int, list[Slice]] = {link: [] for link in links.tolist()}
    each = max(-(-len(rounds) // most), 1)
    for at in range(0, len(rounds), each):
        for link, used in _uses(record, rounds[at : at + each], links):
            found[link].append(used)
    for link, sent in _transfers(record):
        found.get(link, []).append(sent)
    return {
        Track("Links", record.slice.link_name(link), "communication"): within(slices, most)
        for link, slices in found.items()
    }


def _transfers(record: SliceRecord[Drawable]) -> Iterator[tuple[int, Slice]]:
    """What kernels sent, and over which link."""
    for own in record.results.values():
        for at, (replay, _) in zip(own._starts, own._shared_runs, strict=True):
            for link, start, end, size_bytes, op in replay.transfers():
                name = f"{op.windows[0].buffer.name} from chip {replay.chip_index}"
                found = Slice(at + start, at + max(end, start + 1), name, str(op.source or ""))
                yield link, found._replace(size_bytes=size_bytes)


def _uses(
    record: SliceRecord[Drawable], rounds: Sequence[Round], links: Ints
) -> Iterator[tuple[int, Slice]]:
    """A slice for all that each link does in some collectives."""
    (first, *others), clock_hz = rounds, record.clock_hz
    counts = Counter(x.simulated for x in rounds)
    sizes = np.sum([count * x.link_bytes[links] for x, count in counts.items()], axis=0)
    start = min(x.start for x in rounds) + int(record.slice.launch_seconds * clock_hz)
    if others:
        name, source, ends = "merged", "", np.full(len(links), max(x.end for x in rounds))
    else:
        name, source = first.name, first.source
        ends = first.start + np.ceil(first.simulated.link_end_seconds[links] * clock_hz)
    for link, size, end in zip(links.tolist(), sizes.tolist(), ends.tolist(), strict=True):
        if size:
            cycles = max(int(end) - start, 1)
            busy = min(size / record.slice.link_bandwidth * clock_hz / cycles, 1)
            yield link, Slice(start, start + cycles, name, source, None, busy, round(size))
