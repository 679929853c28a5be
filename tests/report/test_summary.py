import math

import pytest

from tpusim.report.summary import summary

KERNEL = {
    "name": "matmul",
    "grid": [2, 3, 1],
    "blocks": {"a_ref": [256, 768], "b": [768, 1024], "out": [256, 1024]},
    "cycles": 30_000,
    "vmem_bytes": 7 << 20,
    "vmem_limit_bytes": 16 << 20,
}
RUN = {
    "format": 1,
    "chip": "v5e",
    "accuracy": "v5e is checked against silicon",
    "clock_hz": 1.5e9,
    "cores": 1,
    "engine": "fast",
    "precision": "default",
    "outputs": [{"shape": [512, 3072], "dtype": "f32"}],
    "cycles": 30_000,
    "seconds": 2e-5,
    "utilization": 0.6144,
    "flops": 2 * 512 * 768 * 3072,
    "breakdown": {"mxu": 15_000, "vector": 7_500, "scalar": 0, "dma_wait": 7_500},
    "traffic": {"hbm_read": 3 << 19, "hbm_write": 6 << 20},
    "hbm_utilization": 0.5,
    "vmem_bytes": 7 << 20,
    "estimated_energy_joules": {"macs": 7.12e-4, "static": 9e-4},
    "bound": "mxu",
    "kernels": [KERNEL],
}
CHECK = {
    "ok": True,
    "max_abs_error": 1.234e-6,
    "max_ulp": 3,
    "worst_index": [7, 9],
    "worst_output": 0,
    "unchecked": 0,
    "bound_used": 0.02,
    "rounding_error": 0.25,
    "ulps": {"histogram": [{"up_to": 4, "count": 9}], "percentiles": {"50": 3, "100": 3}},
    **{kind: {"count": 0, "first": None} for kind in ("overflows", "underflows", "nans")},
}
BOUNDS = ["mxu", "vector", "mxu_latency", "scalar", "hbm_bandwidth", "dma_latency", "sync_wait"]


def words(*args, **options):
    return " ".join(summary(*args, **options).split())


@pytest.mark.parametrize(
    "expected",
    [
        "matmul on v5e: 1 core at 1.5 GHz",
        "Output f32 512x3072",
        "Cycles 30,000 Time 20 us",
        "61.4% of the MXUs' peak, 120.8 TFLOP/s",
        "1.5 MiB read, 6 MiB written; busy 50%",
        "a 256x768, b 768x1024, out 256x1024; grid 2x3x1",
        "7 MiB of the 16 MiB",
        "Energy about 1.6 mJ, or 81 W (an estimate)",
        "mxu ████████ 50.0% 15,000",
        "scalar 0.0% 0",
        "passed: the largest error against NumPy in float64 is 1.23e-06",
        "2% of its bound",
        "up to 0.25",
    ],
)
def test_the_figures_are_shown(expected):
    assert expected in words(RUN, CHECK)


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [(7e-10, "0.7 ns"), (9.99996e-7, "1 us"), (0.0123456, "12.35 ms"), (4321.0, "4321 s")],
)
def test_time_takes_the_nearest_unit(seconds, expected):
    assert f"Time {expected} " in words(RUN | {"seconds": seconds})


def test_each_bound_has_its_own_advice():
    advice = {words(RUN | {"bound": bound}).partition("Bound by")[2] for bound in BOUNDS}
    assert len(advice) == len(BOUNDS)
    assert all(" would " in text or " so " in text for text in advice)


def test_signals_and_cmem_are_shown_only_where_they_are_used():
    def report(amount):
        breakdown = RUN["breakdown"] | {"sync_wait": amount}
        traffic = RUN["traffic"] | {"cmem_read": 0, "cmem_write": amount}
        return words(RUN | {"breakdown": breakdown, "traffic": traffic})

    assert report(0) == words(RUN)
    assert "2,048 waiting for other cores" in report(2048)
    assert "CMEM traffic 0 B read, 2 KiB written" in report(2048)


def test_large_runs_fit_80_ascii_columns():
    large = {
        "cycles": 10**15,
        "breakdown": {"mxu_latency": 10**15, "a_new_cause": 0},
        "kernels": [KERNEL | {"blocks": {f"operand{i}": [8, 128] for i in range(9)}}] * 2,
    }
    text = summary(RUN | large, CHECK, ascii_only=True)
    assert text.isascii()
    assert "#" * 16 in text
    assert "a_new_cause" in text
    assert text.count("operand8 8x128") == 2
    assert max(map(len, text.splitlines())) <= 80


@pytest.mark.parametrize("error", [math.inf, math.nan, None])
def test_a_failed_check_says_where(error):
    text = words(RUN, CHECK | {"ok": False, "max_abs_error": error, "bound_used": error})
    assert "FAILED" in text
    assert "inf or NaN, at index [7, 9]" in text


def test_a_cast_is_named_as_a_cause_of_the_rounding():
    assert "casting the inputs" in words(RUN, CHECK, cast=True)
    assert "casting" not in words(RUN, CHECK)
    assert "changes nothing" in words(RUN, CHECK | {"rounding_error": 0.0})
    assert "Check" not in words(RUN)


def test_elements_that_escaped_the_check_are_counted():
    assert "1,200 elements have no bound" in words(RUN, CHECK | {"unchecked": 1200})
    assert "no bound" not in words(RUN, CHECK)
