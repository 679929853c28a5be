"""Tasks in time: computing and communicating side by side, with the links shared."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tpusim.report.spans import COMPUTE, Span


class Task(NamedTuple):
    """A track runs its tasks in order, each once those that it comes `after` have ended."""

    name: str
    track: str
    seconds: float  # when it has the links to itself
    after: tuple[int, ...] = ()  # the numbers of other tasks
    loads: tuple[float, ...] = ()  # on the links of each physical axis, from 0 to 1


def play(tasks: Sequence[Task]) -> list[Span]:
    return [
        Span(name, track, start, end, kind="compute" if track == COMPUTE else "communication")
        for (name, track, *_), start, end in zip(tasks, *starts_and_ends(tasks), strict=True)
    ]


def starts_and_ends(tasks: Iterable[Task]) -> tuple[list[float], list[float]]:
    """When each task runs. Those that together overload an axis slow down in proportion."""
    # Only numbers and plain tuples are kept: the garbage collector would scan anything else
    # again and again, and a long pipeline would take more than linear time.
    durations, loads, waits, last_on = [], [], [], dict[str, int]()
    followers: dict[int, tuple[int, ...]] = defaultdict(tuple)
    for number, task in enumerate(tasks):
        earlier = {*task.after, last_on.get(task.track, -1)} - {-1}
        for other in earlier:
            followers[other] += (number,)
        durations.append(task.seconds)
        loads.append(task.loads)
        waits.append(len(earlier))
        last_on[task.track] = number

    now, starts, ends = 0.0, [0.0] * len(waits), [0.0] * len(waits)
    left = {number: durations[number] for number, count in enumerate(waits) if not count}
    while left:
        slowdowns = _slowdowns({n: loads[n] for n in left if loads[n]})
        needs = {n: seconds * slowdowns.get(n, 1) for n, seconds in left.items()}
        passed = min(needs.values())
        now += passed
        for number, needed in needs.items():
            if needed > passed:
                left[number] = (needed - passed) / slowdowns.get(number, 1)
                continue
            ends[number] = now
            del left[number]
            for follower in followers.pop(number, ()):
                waits[follower] -= 1
                if not waits[follower]:
                    starts[follower], left[follower] = now, durations[follower]
    return starts, ends


def _slowdowns(loads: dict[int, tuple[float, ...]]) -> dict[int, float]:
    if len(loads) < 2:
        return {}
    totals = [sum(axis) for axis in zip(*loads.values(), strict=True)]
    return {
        number: max([1, *(total for total, load in zip(totals, own, strict=True) if load)])
        for number, own in loads.items()
    }


def length(spans: Iterable[Span]) -> float:
    return max((span.end for span in spans), default=0.0)
