"""The engines agree in every bit and every cycle, and the check of that can fail."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tpusim
from tests.strategies import OPERANDS, assert_engines_agree, chips, random_array
from tpusim import kernels
from tpusim.chips import preset_names
from tpusim.compiler import driver
from tpusim.compiler.vliw import backend, lower_dots
from tpusim.compiler.vliw import program as compiler
from tpusim.core import isa
from tpusim.engines.diagnosis import ScheduleFault
from tpusim.engines.fast import timing_pass
from tpusim.engines.fast.value_pass import Worker
from tpusim.runtime import compiled


@st.composite
def matmuls(draw):
    chip = draw(chips())
    most = 300 if chip.mxu_size > 16 else 140
    m, k, n = draw(st.integers(1, 70)), draw(st.integers(1, most)), draw(st.integers(1, most))
    first = draw(st.sampled_from(OPERANDS))
    second = draw(st.sampled_from([first, first, *OPERANDS]))
    seed, special = draw(st.integers(0, 999)), draw(st.booleans())
    program = partial(
        kernels.matmul,
        bm=draw(st.sampled_from([None, 8, 24, 32])),
        bk=draw(st.sampled_from([None, 128, 256])),
        bn=draw(st.sampled_from([None, 128, 256])),
        out_dtype=draw(st.sampled_from([None, None, *OPERANDS])),
    )
    a = random_array((m, k), first, seed, special=special)
    b = random_array((k, n), second, seed + 1, special=special)
    precision = draw(st.sampled_from(["default", "high", "highest"]))
    return program, a, b, {"chip": chip, "precision": precision}


@pytest.mark.parametrize("examples", [60, pytest.param(600, marks=pytest.mark.slow)])
def test_random_matmuls_on_random_chips(examples):
    @settings(max_examples=examples)
    @given(matmuls())
    def check(case):
        *arguments, options = case
        assert_engines_agree(*arguments, **options)

    check()


@pytest.mark.parametrize("name", preset_names())
def test_every_preset_and_dtype(name):
    for dtype, support in tpusim.chip(name).dtypes.items():
        if support != "refused":
            a, b = random_array((70, 300), dtype), random_array((300, 130), dtype, 1)
            assert_engines_agree(partial(kernels.matmul, bm=40, bk=256), a, b, chip=name)


class TestMutations:
    @pytest.fixture(autouse=True)
    def compile_afresh(self):
        compiled.forget_compiled()
        yield
        compiled.forget_compiled()

    @staticmethod
    def check(**figures):
        a, b = random_array((64, 400), "bf16"), random_array((400, 256), "bf16", 1)
        program = partial(kernels.matmul, bm=32, bk=384, bn=128)
        assert_engines_agree(program, a, b, chip=tpusim.chip("v5e", **figures))

    def test_it_passes_unmutated(self):
        self.check()

    @pytest.mark.parametrize("unit", ["scalar", "vector", "load", "pop"])
    def test_a_latency_one_short(self, monkeypatch, unit):
        name, real = f"{unit}_latency_cycles", compiler.units_of
        monkeypatch.setattr(compiler, "units_of", lambda c: real(tpusim.chip(c, **{name: 2})))
        with pytest.raises(ScheduleFault, match=r"not ready|in flight"):
            self.check(**{name: 3})

    def test_a_slot_too_many(self, monkeypatch):
        real = compiler.units_of
        monkeypatch.setattr(compiler, "units_of", lambda c: real(tpusim.chip(c, store_slots=2)))
        with pytest.raises(ScheduleFault, match="no slot"):
            self.check()

    @pytest.mark.parametrize(
        ("wrong", "refusal"),
        [
            ({"mxu_size": 127}, "before they have come out"),
            ({"mxu_weights_per_cycle": 700}, "port"),
        ],
    )
    def test_an_mxu_thought_faster(self, monkeypatch, wrong, refusal):
        real = backend.Scheduler
        monkeypatch.setattr(backend, "Scheduler", lambda c, *x: real(tpusim.chip(c, **wrong), *x))
        with pytest.raises(ScheduleFault, match=refusal):
            self.check()

    def test_a_dma_latency_off_by_one(self, monkeypatch):
        real = timing_pass.make_control

        def make_control(*args):
            control = real(*args)
            control.pipes["latency_cycles"] += 1
            return control

        monkeypatch.setattr(timing_pass, "make_control", make_control)
        with pytest.raises(AssertionError, match="cycles"):
            self.check()

    def test_passes_added_in_another_order(self, monkeypatch):
        real = lower_dots._tile_spans
        monkeypatch.setattr(
            lower_dots, "_tile_spans", lambda n, *rest: real(n, *rest)[:: -1 if n == 384 else 1]
        )
        with pytest.raises(AssertionError, match="Mismatched elements"):
            self.check()

    def test_a_basic_block_cut_short(self, monkeypatch):
        real = driver.compile_kernel

        def compile_kernel(*args):
            program = real(*args)
            basic_blocks = program.basic_blocks.copy()
            basic_blocks["cycles"] -= program.code["op"][basic_blocks["end"] - 1] == isa.BRANCH
            return replace(program, basic_blocks=basic_blocks)

        monkeypatch.setattr(driver, "compile_kernel", compile_kernel)
        with pytest.raises((ScheduleFault, ValueError)):
            self.check()


@pytest.mark.parametrize("threads", ["2", "3", "7"])
def test_threads_change_no_bit(monkeypatch, threads):
    a, b = random_array((100, 300), "bf16"), random_array((300, 400), "bf16", 1)
    program, results = partial(kernels.matmul, bm=16, bk=128, bn=128), []
    for count in ("1", threads):
        monkeypatch.setenv("TPUSIM_THREADS", count)
        results.append(tpusim.run(program, a, b, chip="v4"))
    np.testing.assert_array_equal(results[0].output, results[1].output)
    assert results[0].cycles == results[1].cycles


@pytest.mark.parametrize("dtype", ["bf16", "int8"])
@pytest.mark.parametrize("rows", [256, 200])
def test_threads_that_share_a_dot_change_no_bit(monkeypatch, dtype, rows):
    rng, results, shared = np.random.default_rng(0), [], []
    a, b = (tpusim.cast(rng.normal(size=x) * 30, dtype) for x in ((rows, 2048), (2048, 384)))
    share = Worker._share_dot
    monkeypatch.setattr(Worker, "_share_dot", lambda *args: shared.append(share(*args)))
    for count in ("1", "3"):
        monkeypatch.setenv("TPUSIM_THREADS", count)
        results.append(tpusim.run(partial(kernels.matmul, bm=256, bk=1024, bn=384), a, b).output)
    np.testing.assert_array_equal(*results)
    assert len(shared) == 2
