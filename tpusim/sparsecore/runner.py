"""Runs a job on a chip's SparseCores, in either engine. Numba is imported only then."""

from typing import TYPE_CHECKING, Any

from tpusim import chips
from tpusim.errors import Error
from tpusim.sparsecore.checks import checked_word
from tpusim.sparsecore.hbm_contention import taken
from tpusim.sparsecore.job import Job
from tpusim.sparsecore.job_record import Outcome, make_record

if TYPE_CHECKING:
    from tpusim.sparsecore.tile_stepper import Stepper


def run(job: Job, chip: Any = "v5p", engine: str = "fast", *, load: Any = None) -> Outcome:
    """The job's outputs, or None if it holds a shape, and its record.

    `load` is the TensorCores' use of HBM meanwhile, as `hbm_load` gives it.
    """
    from tpusim.sparsecore import fast_timing, fast_values, planner

    if checked_word(engine, "engine", ("fast", "stepped")) == "stepped":
        return debug(job, chip, load=load).finish()
    machine = chips.chip(chip)
    plan = planner.make_plan(_checked(job), machine)
    stretches = taken(load, machine, plan.schedule.hardware.pipes)
    record = make_record(
        job, machine, plan, stretches, fast_timing.simulate(plan.schedule, stretches)
    )
    return Outcome(fast_values.compute(job) if job.has_values else None, record)


def debug(job: Job, chip: Any = "v5p", *, load: Any = None) -> "Stepper":
    """The stepped machine at cycle 0."""
    from tpusim.sparsecore.tile_stepper import Stepper

    return Stepper(_checked(job), chip, load=load)


def _checked(job: Any) -> Job:
    if not isinstance(job, Job):
        raise Error(f"the job is a {type(job).__name__}; pass sparsecore.Job([lookup, ...])")
    return job
