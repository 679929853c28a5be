"""Under XLA's rules, the first dot waits for the whole of its largest argument that fits."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tpusim
from tpusim import Shape
from tpusim.runtime.result_views import timeline_of

CHIP = tpusim.chip("v6e")
SPARE_BYTES = CHIP.vmem_bytes - CHIP.vmem_limit_bytes


def product(a, b):
    return (a @ b).astype(a.dtype)


def run(m, k, n, program=product, **options):
    a, b = Shape((m, k), "bf16"), Shape((k, n), "bf16")
    return tpusim.run(program, a, b, **{"chip": CHIP, "fuse": "xla"} | options)


def fetch_seconds(size_bytes):
    return size_bytes / (CHIP.hbm_bandwidth * CHIP.hbm_efficiency)


@pytest.mark.parametrize(("m", "n"), [(1024, 16384), (16384, 1024)])
def test_the_fetch_and_the_product_take_turns(m, n):
    k = SPARE_BYTES // (2 * 16384)
    serial = fetch_seconds(SPARE_BYTES) + 2 * m * k * n / CHIP.peak_flops()
    result = run(m, k, n)
    assert run(m, k, n, fuse="full").seconds < serial < result.seconds < 1.15 * serial
    assert len(result.kernels) == 1
    assert result.breakdown["dma_wait"] > fetch_seconds(SPARE_BYTES) * CHIP.clock_hz


@pytest.mark.parametrize(("m", "n"), [(16, 16384 + 128), (1, 16384)], ids=["too large", "one row"])
def test_what_streams_instead(m, n):
    k = SPARE_BYTES // (2 * 16384)
    assert run(m, k, n).seconds < 1.1 * fetch_seconds(2 * k * n)


def test_the_first_dot_waits_even_for_a_later_dots_argument():
    def program(x, w):
        return product(product(x, x), w)

    xla, full = (run(512, 512, 8192, program, fuse=fuse) for fuse in ("xla", "full"))
    assert full.ops[0].cycles < fetch_seconds(2 * 512 * 8192) * CHIP.clock_hz < xla.ops[0].cycles
    assert xla.traffic == full.traffic


def test_a_table_that_is_gathered_from_is_not_copied():
    def program(ids, table):
        return table[ids] @ table.T

    args = Shape(64, "int32"), Shape((16384, 512), "bf16")
    xla, full = (tpusim.run(program, *args, chip=CHIP, fuse=fuse) for fuse in ("xla", "full"))
    assert xla.cycles == full.cycles


def test_the_argument_crosses_hbm_once_and_every_report_has_it():
    result = run(512, 4096, 8192)
    read, written = 2 * 4096 * (512 + 8192), 2 * 512 * 8192
    assert (result.traffic["hbm_read"], result.ops[0].hbm_bytes) == (read, read + written)
    assert timeline_of(result, 10_000).hbm_bytes.sum() == pytest.approx(read + written)
    assert fetch_seconds(read + written) / result.seconds < result.hbm_utilization <= 1


@settings(max_examples=6)
@given(
    chip=st.sampled_from(["v5e", "v6e", "v7"]),
    sizes=st.tuples(*[st.sampled_from([24, 128, 200])] * 3),
    has_prologue=st.booleans(),
)
def test_the_engines_agree(chip, sizes, has_prologue):
    def program(x, w, v):
        return np.tanh((x - x.mean(0) if has_prologue else x) @ w.T) @ v

    (m, k, n), rng = sizes, np.random.default_rng(0)
    args = [rng.normal(size=shape) for shape in ((m, k), (256 + n, k), (256 + n, 8))]
    options = {"chip": chip, "cores": 1, "fuse": "xla"}
    fast, stepped = (tpusim.run(program, *args, engine=e, **options) for e in ("fast", "stepped"))
    assert fast._prefetches == stepped._prefetches
    assert (fast.cycles, fast.output.tobytes()) == (stepped.cycles, stepped.output.tobytes())
