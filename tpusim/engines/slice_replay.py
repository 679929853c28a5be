"""Replays a kernel that spanned chips. All the chips are played at once, and share the log."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tpusim.engines.event_log import HOP, Event, Events, Sink
from tpusim.engines.kernel_launch import KernelLaunch, SliceLaunch
from tpusim.engines.replay import Replay, Transfer, play_launch
from tpusim.ici.links import Links
from tpusim.memory.pipes import LANES_A_LINK


@dataclass(frozen=True, eq=False)
class _Recording:
    replays: Sequence[Replay]
    starts: Sequence[int]
    links: Links  # as they were before the kernel

    @cached_property
    def logs(self) -> list[Events]:
        """Each chip's, in its own cycles and numbers. A HOP's pipe is the number of its link."""
        launch = SliceLaunch.of(list(map(_at, self.replays, self.starts)), self.links)
        batches: list[Events] = []
        play_launch(launch, lambda events: batches.append(events.copy()))
        log, first = Event.view(np.concatenate(batches)), launch.chips[0]
        chips, log["core"] = np.divmod(log["core"], len(first.spans))
        pipes_before = np.where(log["kind"] == HOP, len(self.replays), chips)
        log["pipe"] = np.maximum(log["pipe"] - pipes_before * len(first.queues.pipes), 0)
        log["pipe"][log["kind"] == HOP] //= LANES_A_LINK
        for edge in ("start", "end"):  # another chip may send to one that has not yet started
            log[edge] = np.maximum(log[edge] - np.take(self.starts, chips), 0)
        return [log[chips == chip] for chip in range(len(self.replays))]


@dataclass(frozen=True, eq=False, kw_only=True)
class _ChipReplay(Replay):
    recording: _Recording
    number: int

    def play(self, sink: Sink) -> None:
        log = self.recording.logs[self.number]
        sink(log[log["kind"] != HOP])

    def transfers(self) -> list[Transfer]:
        log = self.recording.logs[self.number]
        hops = log[log["kind"] == HOP]
        columns = (hops[name].tolist() for name in ("pipe", "start", "end", "bytes"))
        sent = map(self.program.symbols.ops.__getitem__, hops["what"].tolist())
        return list(map(Transfer, *columns, sent))


def joined(replays: Sequence[Replay], starts: Sequence[int], links: Links) -> list[Replay]:
    """From each chip's own replay and first cycle, and the links as they were then."""
    recording = _Recording(replays, starts, links)
    return [
        _ChipReplay(**vars(replay), recording=recording, number=number)
        for number, replay in enumerate(replays)
    ]


def _at(replay: Replay, start: int) -> KernelLaunch:
    queues = deepcopy((launch := replay.launch()).queues)
    queues.roll_back()
    for field in ("free", "last_done"):
        queues.pipes[field] += start
    queues.commit()
    return launch._replace(queues=queues, start=start)
