"""Runs a job on a chip's SparseCores, in either engine. Numba is imported only then."""

from typing import TYPE_CHECKING

from numpy.typing import ArrayLike

from tpusim import chips
from tpusim.chips import ChipLike
from tpusim.errors import Error
from tpusim.sparsecore.checks import checked_word
from tpusim.sparsecore.hbm_contention import busy_intervals
from tpusim.sparsecore.job import Job
from tpusim.sparsecore.job_record import Outcome, make_record

if TYPE_CHECKING:
    from tpusim.sparsecore.tile_stepper import Stepper


def run(
    job: Job, chip: ChipLike = "v5p", engine: str = "fast", *, load: ArrayLike | None = None
) -> Outcome:
    """The job's outputs, or None if it holds a shape, and its record.

    `load` is the TensorCores' use of HBM meanwhile, as `hbm_load` gives it.
    """
    from tpusim.sparsecore import fast_timing, fast_values, planner

    if checked_word(engine, "engine", ("fast", "stepped")) == "stepped":
        return debug(job, chip, load=load).finish()
    machine = chips.chip(chip)
    plan = planner.make_plan(_checked(job), machine)
    busy = busy_intervals(load, machine, plan.schedule.hardware.pipes)
    record = make_record(job, machine, plan, busy, fast_timing.simulate(plan.schedule, busy))
    return Outcome(fast_values.compute(job) if job.has_values else None, record)


def debug(job: Job, chip: ChipLike = "v5p", *, load: ArrayLike | None = None) -> "Stepper":
    """The stepped machine at cycle 0."""
    from tpusim.sparsecore.tile_stepper import Stepper

    return Stepper(_checked(job), chips.chip(chip), load)


def _checked(job: object) -> Job:
    if not isinstance(job, Job):
        raise Error(f"the job is a {type(job).__name__}; pass sparsecore.Job([lookup, ...])")
    return job
