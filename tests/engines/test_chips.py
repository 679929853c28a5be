"""Kernels that span chips: their values, their time on the links, and their mistakes."""

import pickle
import re
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings

import tpusim
from tests.random_exchanges import DMA, REGULAR, ROWS, exchanges
from tests.strategies import assert_engines_agree
from tpusim import Shape, pod
from tpusim import lang as tl
from tpusim.engines.fast import timing_pass

IN_HBM = tl.BlockSpec(memory_space=tl.HBM)
QUICK = tpusim.chip("v5e", mxu_size=8, ici_launch_seconds=0, ici_hop_seconds=1e-7)
BLOCK = tl.VMEM((8, 128), np.float32)
ENGINES = pytest.mark.parametrize("engine", ["fast", "stepped"])


def on_ring(body, chips, *scratch, spec=None, **options):
    def on_shard(x):
        specs = dict(in_specs=[spec], out_specs=spec, scratch_shapes=scratch)
        return tl.kernel(body, x, **specs, **options)(x)

    return pod.per_chip(on_shard, ["x"], ["x"], mesh={"x": chips})


def run(body, chips, *scratch, engine="fast", **options):
    x = np.arange(chips * 1024, dtype=np.float32).reshape(-1, 128)
    program = on_ring(body, chips, *scratch, **options)
    return tpusim.run(program, x, chip=QUICK, topology=(chips, 1), engine=engine)


def right():
    return (tl.axis_index("x") + 1) % tl.axis_size("x")


def line_of(marker):
    with open(__file__) as file:
        (number,) = (n for n, line in enumerate(file, 1) if line.endswith(f"# {marker}\n"))
    return f"test_chips.py:{number}"


def check(exchange):
    size = exchange.chips * exchange.cores * ROWS
    x = np.random.default_rng(0).integers(-99, 99, (size, exchange.columns), np.int32)
    result = assert_engines_agree(exchange, x, chip=exchange.chip, topology=exchange.topology)
    np.testing.assert_array_equal(result.output, exchange.expected(x))


@pytest.mark.parametrize("examples", [12, pytest.param(200, marks=pytest.mark.slow)])
def test_random_exchanges(examples):
    settings(max_examples=examples)(given(exchanges())(lambda exchange: check(exchange)))()


@pytest.mark.parametrize("examples", [2, pytest.param(25, marks=pytest.mark.slow)])
def test_random_exchanges_on_sixteen_chips(examples):
    cases = exchanges([(4, 4), (16, 1)])
    settings(max_examples=examples)(given(cases)(lambda exchange: check(exchange)))()


@pytest.mark.parametrize("examples", [3, pytest.param(100, marks=pytest.mark.slow)])
@pytest.mark.parametrize("threads", ["1", "7"])
def test_threads_change_no_bit(monkeypatch, threads, examples):
    monkeypatch.setenv("TPUSIM_THREADS", threads)
    settings(max_examples=examples)(given(exchanges())(lambda exchange: check(exchange)))()


def shift(x_ref, out_ref, sent, received, by=1):
    device = (tl.axis_index("x") + by) % tl.axis_size("x")
    copy = tl.make_async_remote_copy(x_ref, out_ref, sent, received, device)
    copy.start()
    copy.wait()


@pytest.mark.parametrize("field", ["hop_cycles", "links_open"])
def test_the_engines_would_not_agree_on_links_one_cycle_slower(monkeypatch, field):
    real = timing_pass.make_control

    def make_control(launch):
        control = real(launch)
        return control._replace(**{field: getattr(control, field) + 1})

    chip, x = tpusim.chip(QUICK, ici_launch_seconds=1e-6), np.ones((16, 128), np.float32)
    monkeypatch.setattr(timing_pass, "make_control", make_control)
    with pytest.raises(AssertionError, match="cycles"):
        assert_engines_agree(on_ring(shift, 2, DMA, DMA), x, chip=chip, topology="2x1")


def test_chips_may_write_to_different_words_of_smem():
    def body(x_ref, out_ref, words, sent, received):
        me = tl.axis_index("x")
        words[me] = me + 1
        own = words.at[tl.ds(me, 1)]
        copies = [tl.make_async_remote_copy(own, own, sent, received, (me + n) % 3) for n in (1, 2)]
        for copy in copies:
            copy.start()
        for copy in copies:
            copy.wait()
        out_ref[...] = np.zeros_like(x_ref) + (100 * words[0] + 10 * words[1] + words[2])

    for engine in ("fast", "stepped"):
        result = run(body, 3, tl.SMEM((3,), np.int32), DMA, DMA, engine=engine)
        assert (result.output == 123).all()


def test_a_pickled_result_replays_each_chips_own_part(tmp_path):
    def body(x_ref, out_ref, sent, received):
        steered = x_ref[0, 0].astype(np.int32) // 1024 - tl.axis_index("x")  # 0 on every chip
        shift(x_ref, out_ref, sent, received, by=steered + 1)

    result = run(body, 3, DMA, DMA)
    pickle.loads(pickle.dumps(result)).save_trace(tmp_path / "copy.json")
    result.save_trace(tmp_path / "own.json")
    assert (tmp_path / "copy.json").read_text() == (tmp_path / "own.json").read_text()


class TestTime:
    MIB = 1 << 20

    @staticmethod
    def seconds(pairs, size_bytes, chip="v5e", chips=4):
        def body(x_ref, out_ref, sent, received):
            for sender, receiver in pairs:
                copy = tl.make_async_remote_copy(x_ref, out_ref, sent, received, receiver)
                tl.when(tl.axis_index("x") == sender)(copy.start)
            for sender, receiver in pairs:
                tl.when(tl.axis_index("x") == sender)(copy.wait_send)
                tl.when(tl.axis_index("x") == receiver)(copy.wait_recv)

        x = Shape((chips * size_bytes // 512, 128), "f32")
        program = on_ring(body, chips, DMA, DMA, spec=IN_HBM)
        with pytest.warns(tpusim.PortabilityWarning, match="never written"):
            result = tpusim.run(program, x, chip=chip, topology=(chips, 1))
        return result.seconds - tpusim.chip(chip).ici_launch_seconds

    def test_a_small_copy_takes_its_hops(self):
        for hops in (1, 2, 3):
            assert self.seconds([(0, hops)], 4096) == pytest.approx(hops * 1e-6, abs=2e-8)

    def test_a_large_one_takes_the_links_bandwidth_however_far_it_goes(self):
        for hops in (1, 3):
            assert self.seconds([(0, hops)], self.MIB) == pytest.approx(self.MIB / 45e9, rel=0.01)

    @pytest.mark.parametrize(
        ("pairs", "turns"), [([(0, 2), (1, 3)], 2), ([(0, 1), (2, 3)], 1), ([(0, 2), (3, 1)], 1)]
    )
    def test_copies_take_turns_only_on_one_link_in_one_direction(self, pairs, turns):
        assert self.seconds(pairs, self.MIB) == pytest.approx(turns * self.MIB / 45e9, rel=0.01)

    def test_hbm_is_used_at_both_ends(self):
        slow = dict(hbm_bandwidth=1e10, hbm_efficiency=1, hbm_write_cost=1, hbm_run_bytes=0)
        chip = tpusim.chip("v5e", ici_launch_seconds=0, **slow)
        for pairs, turns in ([(0, 1), (2, 3)], 1), ([(0, 1), (1, 2)], 2):
            expected = turns * self.MIB / 1e10
            assert self.seconds(pairs, self.MIB, chip) == pytest.approx(expected, rel=0.02)

    def test_a_wraparound_link_is_one_hop(self):
        assert self.seconds([(15, 0)], 4096, chips=16) == pytest.approx(1e-6, abs=2e-8)

    def test_a_signal_takes_its_hops_and_passes_a_dma(self):
        def body(x_ref, out_ref, sent, received, flag):
            copy = tl.make_async_remote_copy(x_ref, out_ref, sent, received, right())
            copy.start()
            tl.semaphore_signal(flag, device_id=right())
            tl.semaphore_wait(flag)
            copy.wait()

        x, program = Shape((8192, 128), "f32"), on_ring(body, 4, DMA, DMA, REGULAR, spec=IN_HBM)
        result = tpusim.run(program, x, topology="4x1")
        assert result.breakdown["sync_wait"] in [pytest.approx(n * 1500, abs=30) for n in (1, 3)]
        assert result.traffic["hbm_read"] == result.traffic["hbm_write"] == 4 * self.MIB


class TestDeviceIds:
    @pytest.mark.parametrize(
        ("device_id", "shifts"),
        [
            (lambda a, b: (a, (b + 1) % 3), (0, 1)),
            (lambda a, b: {"a": 1 - a}, (1, 0)),
            (lambda a, b: {"b": (b + 2) % 3, "a": 1 - a}, (1, 2)),
            (lambda a, b: {("b", "a"): (b + 1) % 3 * 2 + a}, (0, 1)),
            (lambda a, b: (tl.axis_index(("a", "b")) + 3) % 6, (1, 0)),
        ],
    )
    def test_each_form(self, device_id, shifts):
        def body(x_ref, out_ref, sent, received):
            device = device_id(tl.axis_index("a"), tl.axis_index("b"))
            copy = tl.make_async_remote_copy(x_ref, out_ref, sent, received, device)
            copy.start()
            copy.wait()

        x, spec = np.arange(6144.0, dtype=np.float32).reshape(48, 128), [[("a", "b")]]
        call = tl.kernel(body, Shape((8, 128), "f32"), scratch_shapes=[DMA, DMA])
        program = pod.per_chip(call, spec, spec, mesh={"a": 2, "b": 3})
        expected = np.roll(x.reshape(2, 3, -1), shifts, (0, 1)).reshape(x.shape)
        np.testing.assert_array_equal(tpusim.run(program, x, topology="2x3").output, expected)

    @pytest.mark.parametrize(
        ("device_id", "message"),
        [
            (lambda: tl.axis_index("x") + 1, "on chip 1, device_id is outside the mesh"),
            (lambda: -1, "modulo 2"),
            (lambda: (0, 0), "device_id has 2 indices"),
            (lambda: {"y": 0}, "the mesh has no axis 'y'"),
            (lambda: 0.5, "must be one integer"),
        ],
    )
    def test_a_wrong_one(self, device_id, message):
        def body(x_ref, out_ref, flag):
            tl.semaphore_signal(flag, device_id=device_id())

        with pytest.raises(tpusim.Error, match=message):
            run(body, 2, REGULAR)

    def test_off_a_mesh(self):
        call = tl.kernel(shift, Shape((8, 128), "f32"), scratch_shapes=[DMA, DMA])
        with pytest.raises(tpusim.Error, match=r"pod\.per_chip.*topology="):
            tpusim.run(call, np.ones((8, 128), np.float32))

    def test_a_ring_of_one_sends_to_itself(self):
        assert run(shift, 1, DMA, DMA).output[1, 1] == 129

    def test_too_many_cores(self):
        with pytest.raises(tpusim.Error, match="128 cores on 128 chips, and the limit is 64"):
            tpusim.run(on_ring(shift, 128, DMA, DMA), Shape((1024, 128), "f32"), topology=128)


@ENGINES
class TestMistakes:
    @pytest.mark.parametrize("early", [0, 1])
    def test_a_race_is_found_whichever_chip_is_ahead(self, engine, early):
        def body(x_ref, out_ref, inbox, sent, received):
            copy = tl.make_async_remote_copy(x_ref, inbox, sent, received, 1)
            tl.delay(500 * (tl.axis_index("x") != early))

            @tl.when(tl.axis_index("x") == 0)
            def _():
                copy.start()  # sends
                copy.wait_send()

            @tl.when(tl.axis_index("x") == 1)
            def _():
                inbox[...] = x_ref[...]  # clears
                copy.wait_recv()

            out_ref[...] = x_ref[...]

        with pytest.raises(tpusim.Error) as raised:
            run(body, 2, BLOCK, DMA, DMA, engine=engine)
        for part in (line_of("sends"), line_of("clears"), "chip 0", "chip 1", "inbox"):
            assert part in str(raised.value)

    @pytest.mark.parametrize("waits_for_credit", [True, False])
    def test_a_buffer_that_is_still_in_use(self, engine, waits_for_credit):
        def body(x_ref, out_ref, inbox, sent, received, freed):
            out_ref[...] = x_ref[...]
            for turn in range(2):
                if turn and waits_for_credit:
                    tl.semaphore_signal(freed, device_id=(right() + 1) % 3)
                    tl.semaphore_wait(freed)
                copy = tl.make_async_remote_copy(x_ref, inbox, sent, received, right())
                copy.start()
                copy.wait()
                out_ref[...] += inbox[...]

        attempt = partial(run, body, 3, BLOCK, DMA, DMA, REGULAR, engine=engine)
        if waits_for_credit:
            assert attempt().output[8, 0] == 1024
        else:
            with pytest.raises(tpusim.Error, match=r"race on inbox.* of chip \d.*is not ready"):
                attempt()

    @pytest.mark.parametrize("read_first", [0, 1])
    def test_one_wait_for_two_senders(self, engine, read_first):
        def body(x_ref, out_ref, inboxes, sent, received):
            me, copy = tl.axis_index("x"), partial(tl.make_async_remote_copy, x_ref)
            copies = [copy(inboxes.at[n], sent, received, (me + 1 + n) % 3) for n in (0, 1)]
            for each in copies:
                each.start()
            copies[0].wait()
            out_ref[...] = inboxes[read_first]
            copies[1].wait()

        inboxes = tl.VMEM((2, 8, 128), np.float32)
        with pytest.raises(
            tpusim.Error, match="inboxes" if read_first else "another sender's bytes"
        ):
            run(body, 3, inboxes, DMA, DMA, engine=engine)

    def test_a_chip_that_may_not_have_started(self, engine):
        def body(x_ref, out_ref, sent, received, told):
            barrier = tl.get_barrier_semaphore()
            tl.semaphore_signal(barrier, device_id=told(tl.axis_index("x")) % 3)
            tl.semaphore_wait(barrier)
            shift(x_ref, out_ref, sent, received)

        run(partial(body, told=lambda me: me - 1), 3, DMA, DMA, engine=engine)
        with pytest.raises(tpusim.Error, match=r"on chip \d, out_ref.* is not ready for this copy"):
            run(partial(body, told=lambda me: me + 1), 3, DMA, DMA, engine=engine)
        with pytest.raises(tpusim.Error, match="chip 1 may not have started"):
            run(shift, 3, DMA, DMA, engine=engine, skip_device_barrier=True)

    def test_a_deadlock_names_each_chips_line(self, engine):
        def body(x_ref, out_ref, sent, received, flag):
            me, copy = (
                tl.axis_index("x"),
                tl.make_async_remote_copy(x_ref, out_ref, sent, received, 0),
            )

            @tl.when(me < 2)
            def _():
                tl.semaphore_wait(flag)  # for a flag
                copy.start()

            @tl.when(me == 2)
            def _():
                copy.wait_recv()  # for a copy

        with pytest.raises(tpusim.Error, match="deadlock") as raised:
            run(body, 4, DMA, DMA, REGULAR, engine=engine)
        first, second, third = re.findall(r"\n  (.*)", str(raised.value))
        assert first.startswith("chip 0, chip 1: waits on flag")
        assert first.endswith(line_of("for a flag"))
        assert second.startswith("chip 2") and second.endswith(line_of("for a copy"))
        assert third == "chip 3: has finished"

    @pytest.mark.parametrize(
        ("kept", "left"), [("wait_send", "wait_recv"), ("wait_recv", "wait_send")]
    )
    def test_a_wait_left_out(self, engine, kept, left):
        def body(x_ref, out_ref, inbox, sent, received):
            copy = tl.make_async_remote_copy(x_ref, inbox, sent, received, right())
            copy.start()
            getattr(copy, kept)()
            out_ref[...] = x_ref[...]

        with pytest.raises(tpusim.Error, match=f"never waited for.*{left}"):
            run(body, 2, BLOCK, DMA, DMA, engine=engine)

    def test_a_source_changed_before_it_has_left(self, engine):
        def body(x_ref, out_ref, outbox, sent, received):
            outbox[...] = x_ref[...]
            copy = tl.make_async_remote_copy(outbox, out_ref, sent, received, right())
            copy.start()
            copy.wait_recv()
            outbox[...] = x_ref[...]
            copy.wait_send()

        with pytest.raises(tpusim.Error, match=r"outbox.* is written before the wait"):
            run(body, 2, BLOCK, DMA, DMA, engine=engine)

    @pytest.mark.parametrize("has_barrier", [True, False])
    def test_a_local_source_reused_with_no_wait(self, engine, has_barrier):
        def body(x_hbm, out_hbm, outbox, copied):
            tl.sync_copy(x_hbm, outbox)
            copy = tl.async_copy(outbox, out_hbm, copied)
            tl.delay(5000)
            if has_barrier:
                tl.semaphore_signal(tl.get_barrier_semaphore(), device_id=right())
                tl.semaphore_wait(tl.get_barrier_semaphore())
            outbox[...] = 0
            copy.wait()

        attempt = partial(run, body, 2, BLOCK, DMA, engine=engine, spec=IN_HBM)
        if has_barrier:
            with pytest.warns(tpusim.PortabilityWarning, match="ended by the last barrier"):
                assert attempt().output[-1, -1] == 2047
        else:
            with pytest.raises(tpusim.Error, match="written before the wait"):
                attempt()

    def test_garbage_crosses_the_link(self, engine):
        def body(x_hbm, out_hbm, outbox, sent, received):
            tl.when(tl.axis_index("x") != 1)(lambda: tl.sync_copy(x_hbm, outbox))
            shift(outbox, out_hbm, sent, received)

        with pytest.warns(tpusim.PortabilityWarning, match="uninitialised memory read from outbox"):
            output = run(body, 3, BLOCK, DMA, DMA, engine=engine, spec=IN_HBM).output
        assert np.isnan(output[16:]).all() and not np.isnan(output[:16]).any()
