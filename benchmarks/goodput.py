"""A year of 16,384 chips under faults: eight runs, and the search for the best interval.

The time is the processor's, so that other work on the computer does not count.
"""

import time
from collections.abc import Iterator
from functools import partial

from benchmarks.fairness import seconds
from benchmarks.rows import MILLISECONDS, Row, within
from tpusim.fleet import goodput

TINY = dict(chips=1024, days=2, rounds=1)
IN_FIVE_SECONDS = within(5, "5 s")

_OFTEN = dict(faults_per_host_day=0.015)
CASES = {
    "the defaults": {},
    "1.5% of the hosts failing each day": _OFTEN,
    "that rate and every mechanism": _OFTEN
    | dict(faults_per_rack_day=0.001, offender_share=0.05, stragglers_per_host_day=0.002)
    | dict(checkpoint="memory", checkpoint_bytes=1e12, detection_seconds=60)
    | dict(replicas=8, recovery="replica", wiring="optical", spare_chips=4096, isolate_after=3),
}


def measure(chips: int = 16_384, days: float = 365, rounds: int = 2) -> Iterator[Row]:
    for case, settings in CASES.items():
        work = partial(goodput, 6, chips=chips, days=days, **settings)
        times = [seconds(work, time.process_time) for _ in range(rounds)]
        name = f"Goodput of {chips:,} chips over {days} days, with {case}"
        yield Row(name, MILLISECONDS, min(times), target=IN_FIVE_SECONDS)
