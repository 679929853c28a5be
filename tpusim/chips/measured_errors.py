"""How far each preset's times are from the real chip's, by kind of work."""

import tomllib
from functools import cache
from pathlib import Path
from typing import NamedTuple

from tpusim.chips.loader import chip as load_chip
from tpusim.chips.model import FIGURES, Chip

PATH = Path(__file__).with_name("presets") / "_errors.toml"  # the accuracy benchmark writes it
_POD_FIGURES = [key for key in FIGURES if key.startswith(("ici_", "host_"))]


class MeasuredError(NamedTuple):
    """Absolute errors, as shares of the measured times, on rows that the fit did not see."""

    measurements: int
    mean: float
    worst: float
    cores: int  # that most of them used


@cache
def _table() -> dict[str, dict[str, MeasuredError]]:
    return {
        name: {work: MeasuredError(**error) for work, error in errors.items()}
        for name, errors in tomllib.loads(PATH.read_text("utf-8")).items()
    }


def measured_errors(chip: Chip, on_pod: bool = False) -> dict[str, MeasuredError]:
    """Empty unless the chip is timed as the preset of its name is, and `on_pod` its links too."""
    if not (errors := _table().get(chip.name, {})):
        return {}
    preset, links = load_chip(chip.name), _POD_FIGURES if on_pod else ()
    has_same_links = all(getattr(chip, key) == getattr(preset, key) for key in links)
    return errors if has_same_links and chip._timed_figures == preset._timed_figures else {}


def statement(chip: Chip, work: str, cores: int, on_pod: bool = False) -> str:
    """One sentence on the error to expect of a time for this kind of work."""
    errors = measured_errors(chip, on_pod)
    if (error := errors.get(work)) is None:
        if errors:
            return f"{chip.name} is checked against silicon, but has no measured error for {work}"
        is_checked = " is checked " in chip.accuracy
        return chip.accuracy + f", but has no measured error for {work}" * is_checked
    count = f"{error.measurements} measurement{'s' * (error.measurements > 1)}"
    used = f" on {error.cores} core{'s' * (error.cores > 1)}" * (error.cores != cores)
    spread = f" on average and {error.worst:.0%} at worst" * (error.measurements > 1)
    return (
        f"{chip.name} is checked against silicon: {work} are off by {error.mean:.1%}{spread} "
        f"({count}{used})"
    )
