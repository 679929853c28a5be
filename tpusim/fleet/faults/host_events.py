"""What happens to the hosts in one run: faults and slow episodes, drawn from a seed or replayed.

Each source has its own stream of random numbers, so runs that differ in one source, or only in how
they recover, meet the same faults from the others.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tpusim.errors import Error
from tpusim.fleet.faults.scenario import Scenario

# In the order in which they apply at one instant, so that an episode may have no length.
FAULT, REPAIR, SLOWING, RECOVERY = range(4)
MAX_EPISODES = 5_000_000  # in all the runs together
MAX_HOSTS = 50_000_000  # likewise

Floats = NDArray[np.float64]
Event = tuple[float, int, int]  # seconds, kind, host

_CHUNK = 65_536


class Episodes(NamedTuple):
    """Times for which hosts are down, or slow. A length may be infinite, or NaN if unknown."""

    hosts: NDArray[np.int64]
    start_seconds: Floats
    length_seconds: Floats

    @property
    def end_seconds(self) -> Floats:
        return self.start_seconds + self.length_seconds

    @property
    def last_seconds(self) -> float:
        return float(np.max(self.start_seconds + np.nan_to_num(self.length_seconds, posinf=0)))


def require_within_limits(s: Scenario, trace: Episodes | None) -> None:
    if (hosts := max(s.all_hosts, s.trace_hosts or 0)) * s.runs > MAX_HOSTS:
        raise Error(f"{hosts:,} hosts allow at most {MAX_HOSTS // hosts} runs; give fewer runs")
    rate = s.faults_per_host_day + s.faults_per_rack_day + s.stragglers_per_host_day
    replayed = len(trace.hosts) * _copies(s) if trace else 0
    if (count := (rate * s.all_hosts * s.days + replayed) * s.runs) > MAX_EPISODES:
        raise Error(
            f"the runs would hold {count:,.0f} faults and slow spells, over the limit of "
            f"{MAX_EPISODES:,}; give fewer days or runs, or check that the rates are for one host"
        )


def events_of(s: Scenario, trace: Episodes | None, run: int) -> Iterator[Event]:
    """The run's events in order."""
    own, racks, replay, slowing = np.random.default_rng([s.seed, run]).spawn(4)
    sources = [_host_faults(s, own), _rack_faults(s, racks)]
    faults = _joined([*sources, *_replayed(s, trace, replay)] if trace else sources)
    if s.spare_chips is None:  # another host takes its place and its number at once
        faults.length_seconds[:] = 0
    slow = _arrivals(s, slowing, s.all_hosts, s.stragglers_per_host_day, s.straggler_seconds)

    edges = [faults.start_seconds, faults.end_seconds, slow.start_seconds, slow.end_seconds]
    times, hosts = np.concatenate(edges), np.concatenate([faults.hosts] * 2 + [slow.hosts] * 2)
    kinds = np.repeat([FAULT, REPAIR, SLOWING, RECOVERY], list(map(len, edges)))
    order = np.argsort(times, kind="stable")[: np.count_nonzero(times <= s.seconds)]
    for part in np.array_split(order, len(order) // _CHUNK + 1):
        yield from zip(*(column[part].tolist() for column in (times, kinds, hosts)), strict=True)


def _arrivals(
    s: Scenario, rng: np.random.Generator, places: int, per_day: float, mean_seconds: float
) -> Episodes:
    """A Poisson process at each place, with exponential lengths."""
    count = rng.poisson(places * per_day * s.days)
    starts = rng.uniform(0, s.seconds, count)
    return Episodes(rng.integers(places, size=count), starts, rng.exponential(mean_seconds, count))


def _host_faults(s: Scenario, rng: np.random.Generator) -> Episodes:
    faults = _arrivals(s, rng, s.all_hosts, s.faults_per_host_day, s.repair_seconds)
    if not s.offender_share:
        return faults
    weights = np.ones(s.all_hosts)
    offenders = rng.choice(s.all_hosts, round(s.offender_share * s.all_hosts), replace=False)
    weights[offenders] = s.offender_factor
    hosts = rng.choice(s.all_hosts, len(faults.hosts), p=weights / weights.sum())
    return faults._replace(hosts=hosts)


def _rack_faults(s: Scenario, rng: np.random.Generator) -> Episodes:
    size = min(s.hosts_per_rack, s.all_hosts)
    count = math.ceil(s.all_hosts / size)
    racks = _arrivals(s, rng, count, s.faults_per_rack_day, s.repair_seconds)
    hosts = (racks.hosts[:, None] * size + np.arange(size)).ravel()
    return _present(s, hosts, racks.start_seconds.repeat(size), racks.length_seconds.repeat(size))


def _replayed(s: Scenario, trace: Episodes, rng: np.random.Generator) -> Iterator[Episodes]:
    """The trace's hosts take random places. More hosts get more copies, each shifted in time."""
    watched, copies = s.trace_hosts or s.all_hosts, _copies(s)
    places = rng.permutation(copies * watched).reshape(copies, watched)
    period = max(trace.last_seconds, s.seconds)
    for copy, hosts in enumerate(places):
        starts = trace.start_seconds
        if copy:
            starts = (starts + rng.uniform(0, period)) % period
        drawn = rng.exponential(s.repair_seconds, len(starts))
        lengths = np.where(np.isnan(trace.length_seconds), drawn, trace.length_seconds)
        yield _present(s, hosts[trace.hosts], starts, lengths)


def _copies(s: Scenario) -> int:
    return math.ceil(s.all_hosts / (s.trace_hosts or s.all_hosts))


def _present(s: Scenario, hosts: NDArray[np.int64], starts: Floats, lengths: Floats) -> Episodes:
    exists = hosts < s.all_hosts
    return Episodes(hosts[exists], starts[exists], lengths[exists])


def _joined(parts: list[Episodes]) -> Episodes:
    return Episodes(*map(np.concatenate, zip(*parts, strict=True)))
