"""What tpusim, and a plain roofline, say that a measurement should have been."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cache

import tpusim
from benchmarks.accuracy.measurements import Measurement

_TUNING_BUDGET = 100  # for large matmuls, over half of these do not fit


def simulated(row: Measurement, figures: Mapping[str, float] | None = None) -> float:
    """Seconds, on the row's chip with some `figures` changed."""
    with _naming(row):
        chip = tpusim.chip(row.chip, **(figures or {}))
        # Whoever chose the tiles raised the VMEM limit where they needed to.
        running = tpusim.chip(chip, vmem_limit_bytes=chip.vmem_bytes, launch_seconds=0)
        return _seconds(with_tiles(row), running) + chip.launch_seconds


@cache
def with_tiles(row: Measurement, **figures: float) -> Measurement:
    """A row that names no tiles gets the tuner's, for its chip with these `figures`."""
    with _naming(row):
        if not (replay := row.kind.replay(row.fields)).tuned:
            return row
        options = {"chip": tpusim.chip(row.chip, **figures), "cores": row.cores, "progress": False}
        found = tpusim.tune(replay.program, *replay.inputs, budget=_TUNING_BUDGET, **options)
        return replace(row, fields=row.fields | found.best.params)


def without_copies(row: Measurement) -> Measurement:
    return replace(row, fields=row.fields | {"copies": 0}) if row.kind.name == "attention" else row


@cache
def _seconds(row: Measurement, chip: tpusim.Chip) -> float:
    replay = row.kind.replay(row.fields)
    return tpusim.run(replay.program, *replay.inputs, chip=chip, cores=row.cores).seconds


@contextmanager
def _naming(row: Measurement) -> Iterator[None]:
    try:
        yield
    except tpusim.Error as error:
        cause = str(error).splitlines()[0].removeprefix(f"{row.place}: ")
        raise tpusim.Error(f"{row.place}: {cause}") from None


def roofline(row: Measurement) -> float:
    """The longer of the FLOPs at the peak rate and the least traffic at the published bandwidth."""
    replay, chip = row.kind.replay(row.fields), tpusim.chip(row.chip)
    share = row.cores / chip.cores
    bandwidth = chip.hbm_bandwidth * (1 if chip.cores_share_hbm else share)
    computing = replay.flops and replay.flops / (chip.peak_flops() * share)
    return max(computing, replay.least_bytes / bandwidth) + replay.copied_bytes / bandwidth


def baseline(row: Measurement) -> float:
    """The roofline, with the time to launch that our own replays are given."""
    return roofline(row) + tpusim.chip(row.chip).launch_seconds
