"""The timeline of a run on many chips, as its plot and its trace take it."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

COMPUTE = "compute"  # the track of a chip's own programs


class Span(NamedTuple):
    """An interval on a track, in seconds."""

    name: str
    track: str
    start: float
    end: float
    group: str = "each chip"
    kind: str = "compute"  # or communication, idle or step, as in `style.COLOURS`


def by_track(spans: Iterable[Span]) -> dict[tuple[str, str], list[Span]]:
    """By group and track. Groups keep their order, and each has its compute track first."""
    groups: dict[str, dict[str, list[Span]]] = defaultdict(lambda: defaultdict(list))
    for span in spans:
        groups[span.group][span.track].append(span)
    return {
        (group, track): tracks[track]
        for group, tracks in groups.items()
        for track in sorted(tracks, key=lambda track: (track != COMPUTE, track))
    }
