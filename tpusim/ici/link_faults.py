"""Slow and dead links: naming them, and finding ways round the dead ones."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from numbers import Real
from typing import NamedTuple

import numpy as np

from tpusim.errors import Error
from tpusim.ici.topology import AXIS_NAMES, Ints, Slice
from tpusim.numerics.integers import is_integer

# A name such as `0,3+x`, or the coordinates of the chips at its two ends.
Link = str | tuple[Sequence[int], Sequence[int]]
SlowLinks = Mapping[str, float] | Mapping[Link, float]  # the share of its bandwidth that each has

MAX_DEAD_CABLES = 4096
LEAST_SPEED = 1e-6

_LINK = re.compile(r"(\d{1,9}(?:,\d{1,9})*)([+-])([xyz])")


class Detour(NamedTuple):
    """All the shortest ways between the ends of a dead link."""

    shares: dict[int, float]  # of the dead link's bytes, on each link
    hops: int


def with_faults(
    healthy: Slice,
    dead_links: Iterable[Link] = (),
    slow_links: SlowLinks | None = None,
    dead_switches: Iterable[int] = (),
) -> Slice:
    """The slice with those faults, each in both directions of its cable."""
    if not isinstance(slow_links, Mapping | None):
        raise Error("slow_links must map links to their speeds, such as {'0,0+x': 0.5}")
    dead, switches = _listed(dead_links, "dead_links"), _listed(dead_switches, "dead_switches")
    if not (dead or slow_links or switches):
        return healthy

    neighbours, speeds = healthy.neighbours(), {}
    for link, speed in (slow_links or {}).items():
        if not (isinstance(speed, Real) and LEAST_SPEED <= float(speed) <= 1):
            raise Error(
                f"the speed of link {link} is {speed!r:.40}; give the share of its bandwidth that "
                f"is left, from {LEAST_SPEED:g} to 1, or name it as a dead link"
            )
        speeds.update(dict.fromkeys(_cable(healthy, neighbours, link), float(speed)))
    for name in dead:
        speeds.update(dict.fromkeys(_cable(healthy, neighbours, name), 0.0))
    for switch in switches:
        speeds.update(dict.fromkeys(_through(healthy, switch), 0.0))
    if sum(speed == 0 for speed in speeds.values()) > 2 * MAX_DEAD_CABLES:
        raise Error(f"more than {MAX_DEAD_CABLES:,} cables are dead; name fewer")

    faulty = replace(healthy, faults=tuple(sorted(speeds.items())))
    detours(faulty)  # refuses a slice that has come apart
    return faulty


@lru_cache(maxsize=16)
def detours(slice_: Slice) -> dict[int, Detour]:
    """The way round each dead link."""
    dead = [link for link, speed in slice_.faults if speed == 0]
    if not dead:
        return {}
    neighbours = slice_.neighbours()
    ends = neighbours[dead].tolist()
    neighbours[dead] = -1
    live = neighbours.reshape(slice_.chips, -1).tolist()
    return {
        link: _detour(slice_, live, link // slice_.ports, end)
        for link, end in zip(dead, ends, strict=True)
    }


def _detour(slice_: Slice, live: list[list[int]], source: int, target: int) -> Detour:
    layers, seen = [{target}], {target, -1}
    while source not in layers[-1]:
        layers.append({far for chip in layers[-1] for far in live[chip]} - seen)
        if not layers[-1]:
            raise _cut_off(slice_, seen - {-1})
        seen |= layers[-1]

    # Each chip on the way divides what it gets among its links that lead nearer.
    shares, held = {}, {source: 1.0}
    for nearer in reversed(layers[:-1]):
        passed: dict[int, float] = defaultdict(float)
        for chip, share in held.items():
            ports = [port for port, far in enumerate(live[chip]) if far in nearer]
            for port in ports:
                shares[chip * slice_.ports + port] = share / len(ports)
                passed[live[chip][port]] += share / len(ports)
        held = passed
    return Detour(shares, len(layers) - 1)


def _cut_off(slice_: Slice, side: set[int]) -> Error:
    lost = min(side, set(range(slice_.chips)) - side, key=len)
    others = f" and {len(lost) - 1:,} more" * (len(lost) > 1)
    return Error(
        f"the dead links cut chip {slice_.chip_name(min(lost))}{others} off from the rest of the "
        f"{slice_.name} slice; leave a link alive, or choose a slice without that part"
    )


def _listed(values: object, name: str) -> list[object]:
    if isinstance(values, str) or is_integer(values):
        return [values]
    if not isinstance(values, Iterable | None):
        raise Error(f"{name} is {values!r:.40}; give a list")
    return [] if values is None else list(values)


def _cable(slice_: Slice, neighbours: Ints, link: object) -> tuple[int, int]:
    """The numbers of a named link and of the one that runs back along it."""
    if isinstance(link, str) and (match := _LINK.fullmatch("".join(link.lower().split()))):
        chip = _chip(slice_, [int(each) for each in match[1].split(",")])
        port = 2 * AXIS_NAMES.index(match[3]) + (match[2] == "-")
        if port >= slice_.ports or neighbours[chip * slice_.ports + port] < 0:
            raise Error(
                f"there is no link {link}: the {slice_.name} slice ends there; name another"
            )
    elif isinstance(link, tuple | list) and len(link) == 2:
        chip, far = (_chip(slice_, place) for place in link)
        beside = neighbours.reshape(slice_.chips, -1)[chip].tolist()
        if far not in beside:
            raise Error(f"no link joins chips {link[0]} and {link[1]}; name two neighbours")
        port = beside.index(far)
    else:
        example = slice_.link_name(0)
        raise Error(f"{link!r:.40} is not a link; give a chip and a direction, such as {example}")
    number = chip * slice_.ports + port
    return number, int(neighbours[number]) * slice_.ports + (port ^ 1)


def _chip(slice_: Slice, place: object) -> int:
    if not (
        isinstance(place, tuple | list)
        and len(place) == len(slice_.shape)
        and all(is_integer(at) and 0 <= at < n for at, n in zip(place, slice_.shape, strict=True))
    ):
        raise Error(
            f"the {slice_.name} slice has no chip {place!r:.40}; give coordinates from "
            f"{slice_.chip_name(0)} to {slice_.chip_name(slice_.chips - 1)}"
        )
    return int(np.ravel_multi_index(tuple(place), slice_.shape))


def _through(slice_: Slice, switch: object) -> list[int]:
    if not slice_.cubes:
        raise Error(f"{slice_.name} has no optical switches; only a 3D slice of whole cubes does")
    switches = slice_.switches()
    if not (is_integer(switch) and 0 <= switch <= switches.max()):
        raise Error(f"there is no switch {switch!r:.40}; choose from 0 to {switches.max()}")
    return [int(link) for link in np.flatnonzero(switches == switch)]
