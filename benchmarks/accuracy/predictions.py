"""What tpusim, and a plain roofline, say that a measurement should have been."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from math import nan
from typing import NamedTuple

import tpusim
from benchmarks.accuracy.measurements import Measurement
from benchmarks.accuracy.replays.replay import Replay
from tpusim.runtime.compiled import compile_for
from tpusim.runtime.execution import Execution
from tpusim.runtime.options import check_options
from tpusim.trace.arguments import admit_arguments, flat_program

Figures = Mapping[str, float]


class Prediction(NamedTuple):
    seconds: float
    baseline_seconds: float = nan  # the roofline, with the time to launch that we are given
    work: str = ""  # the kind of work that its result names


def predict(row: Measurement, figures: Figures | None = None) -> Prediction:
    """On the row's chip, with some `figures` changed."""
    with _naming(row):
        replay = row.replay()
        if not isinstance(replay, Replay):
            seconds = replay(tpusim.chip(row.chip, **(figures or {})))
            return Prediction(seconds, work=row.kind.pod_work)
        chip = _chip(row, replay, figures or {})
        result = tpusim.run(replay.program, *replay.inputs, chip=chip, cores=row.cores)
        launch, least = chip.launch_seconds, roofline(replay, chip, row.cores)
        return Prediction(result.seconds + launch, least + launch, result.to_dict()["kind_of_work"])


def roofline(replay: Replay, chip: tpusim.Chip, cores: int) -> float:
    """The longer of the FLOPs at the peak rate and the least traffic at the published bandwidth."""
    share = cores / chip.cores
    bandwidth = chip.hbm_bandwidth * (1 if chip.cores_share_hbm else share)
    computing = replay.flops and replay.flops / (chip.peak_flops() * share)
    return max(computing, replay.least_bytes / bandwidth)


class Timer:
    """Times a row under many sets of DMA figures, with the code that it got under the first."""

    def __init__(self, row: Measurement, figures: Figures) -> None:
        replay = row.replay()
        assert isinstance(replay, Replay)
        self._row, self._replay = row, replay
        with _naming(row):
            program, inputs = flat_program(replay.program, replay.inputs)
            self._args = admit_arguments(inputs)
            options = check_options(_chip(row, replay, figures), cores=row.cores)
            self._compiled = compile_for(program, self._args, options)

    def error(self, figures: Figures) -> float:
        row = self._row
        options = check_options(_chip(row, self._replay, figures), cores=row.cores)
        with _naming(row):
            cycles = Execution(self._compiled, self._args, options).run().device.cycle
        return (cycles / options.chip.clock_hz + options.chip.launch_seconds) / row.seconds - 1


def timer_for(row: Measurement, figures: Figures) -> Callable[[Figures], float]:
    """The row's error, as a function of figures that are near these."""
    if row.kind.pod_work:
        return lambda changed: predict(row, changed).seconds / row.seconds - 1
    return Timer(row, figures).error


def without_transposes(row: Measurement) -> Measurement:
    is_flash = row.kind.name == "flash attention"
    return replace(row, fields=row.fields | {"bare": 1}) if is_flash else row


def _chip(row: Measurement, replay: Replay, figures: Figures) -> tpusim.Chip:
    chip = tpusim.chip(row.chip, **figures)
    return tpusim.chip(chip, vmem_limit_bytes=chip.vmem_bytes) if replay.given_tiles else chip


@contextmanager
def _naming(row: Measurement) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore", category=tpusim.PortabilityWarning):
            yield
    except tpusim.Error as error:
        cause = str(error).splitlines()[0].removeprefix(f"{row.place}: ")
        raise tpusim.Error(f"{row.place}: {cause}") from None
