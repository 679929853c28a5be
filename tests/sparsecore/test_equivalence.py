"""Both engines give the same bits and the same cycles, and the check of that can fail."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import tpusim
from tests.graphs import assert_same_bits
from tests.sparsecore import jobs
from tests.sparsecore.jobs import assert_engines_agree, random_lookup, random_update
from tpusim import sparsecore
from tpusim.sparsecore import Job, Lookup, Options, fast_timing, fast_values, planner, waves


def check_a_random_case(data):
    chip, job = data.draw(jobs.chips()), data.draw(jobs.jobs())
    try:
        record = assert_engines_agree(job, chip, data.draw(jobs.loads(chip))).record
    except tpusim.Error as error:
        assume("even in the smallest minibatches" not in str(error))  # a limit that no split meets
        raise
    assert sum(record.breakdown.values()) == sum(record.phase_cycles.values()) == record.cycles


@given(st.data())
@settings(max_examples=80)
def test_random_jobs_on_random_chips(data):
    check_a_random_case(data)


@pytest.mark.slow
@given(st.data())
@settings(max_examples=1200)
def test_many_more_random_jobs(data):
    check_a_random_case(data)


@pytest.mark.parametrize("chip", ["v4", "v5p", "v6e", "v7"])
def test_the_presets(chip):
    lookup = random_lookup(2000, 128, 200)
    assert_engines_agree(Job([lookup], Options(hot_rows=8)), chip)
    assert_engines_agree(Job([random_update(lookup)]), chip)


def test_shapes_give_the_same_record_and_no_values():
    real = random_lookup()
    shaped = replace(real, table=tpusim.Shape(real.table.shape, np.float32))
    outputs, record = assert_engines_agree(Job([shaped]))
    assert outputs is None
    assert record.to_dict() == sparsecore.run(Job([real])).record.to_dict()


@pytest.mark.parametrize("threads", ["2", "5"])
def test_threads_change_no_bit(monkeypatch, threads):
    monkeypatch.setattr(fast_values, "_CHUNK_ELEMENTS", 100)
    monkeypatch.setenv("TPUSIM_THREADS", threads)
    assert_engines_agree(Job([random_lookup()]))
    assert_engines_agree(Job([random_update(random_lookup())]))


def test_the_stepped_machine_may_pause_anywhere():
    job = Job([random_lookup()])
    stepper = sparsecore.debug(job)
    while not stepper.done:
        stepper.step(7)
    ours, theirs = stepper.finish(), sparsecore.run(job)
    assert ours.record.to_dict() == theirs.record.to_dict()
    assert_same_bits(ours.outputs, theirs.outputs)


TIMING_FIGURES = {
    "fetch latency": lambda schedule, _: schedule.arrays["latency_cycles"][:, 0],
    "flush latency": lambda schedule, _: schedule.arrays["latency_cycles"][:, 1],
    "fetch channel time": lambda schedule, _: schedule.arrays["channel_cycles"][:, 0],
    "flush channel time": lambda schedule, _: schedule.arrays["channel_cycles"][:, 1],
    "SIMD time": lambda schedule, _: schedule.tasks["cycles"],
    "end of the TensorCore's load": lambda _, load: load.intervals[:1, 1],
}


class TestMutations:
    CHIP = tpusim.chip("v5p", sparse_tiles=2, sparse_requests=3, spmem_bytes=1024)

    def check(self, job=None):
        assert_engines_agree(job or Job([random_lookup(200, 40, 80)]), self.CHIP, [(0, 600, 2000)])

    def test_it_passes_unmutated(self):
        self.check()

    @pytest.mark.parametrize("name", [*TIMING_FIGURES, "requests", "barrier_cycles"])
    def test_a_figure_of_the_fast_engines_timing_one_more(self, monkeypatch, name):
        real = fast_timing.simulate

        def simulate(schedule, load):
            if name in TIMING_FIGURES:
                TIMING_FIGURES[name](schedule, load)[...] += 1
                return real(schedule, load)
            hardware = schedule.hardware._replace(**{name: getattr(schedule.hardware, name) + 1})
            return real(replace(schedule, hardware=hardware), load)

        monkeypatch.setattr(fast_timing, "simulate", simulate)
        with pytest.raises(AssertionError, match="the cycles differ"):
            self.check()

    def test_a_bag_added_backwards(self, monkeypatch):
        real = fast_values._sums

        def backwards(table, ids, offsets, gains):
            turned = ids[::-1].copy(), offsets[-1] - offsets[::-1], gains[::-1].copy()
            return real(table, *turned)[::-1].copy()

        monkeypatch.setattr(fast_values, "_sums", backwards)
        for work in (random_lookup(), random_update(random_lookup())):
            with pytest.raises(AssertionError, match="Mismatched elements"):
                self.check(Job([work]))

    def test_a_plan_that_overwrites_rows_still_in_use(self, monkeypatch):
        """The engines share the plan, but only the stepped one takes its values by way of it."""
        real = waves.fill_waves

        def one_wave(*arguments):
            real(*arguments)
            *_, places, _ = arguments
            places["wave"] = 0

        monkeypatch.setattr(waves, "fill_waves", one_wave)
        with pytest.raises(AssertionError, match="Mismatched elements"):
            self.check()

    def test_a_plan_that_drops_a_bag(self, monkeypatch):
        real = planner.Scheduler.add

        def add(scheduler, op, *rest):
            if op != planner.tasks.ZERO:
                real(scheduler, op, *rest)

        monkeypatch.setattr(planner.Scheduler, "add", add)
        with pytest.raises(AssertionError, match="Mismatched elements"):
            self.check(Job([Lookup(np.ones((4, 8)), [1], [0, 0, 1])]))
