"""Weights are fetched ahead, behind earlier kernels."""

from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tpusim
from tpusim import Shape, kernels, nn
from tpusim.runtime.result_views import timeline_of

MIB = 1 << 20


def layers(x, weights):
    for w in weights:
        x = np.tanh(x @ w).astype(x.dtype)
    return x


def busy_then_wide(x, w, rows, wide):
    """A product that is bound by the MXUs, and then one that is bound by its weights."""
    return (x @ w).astype(x.dtype), rows @ wide


def with_room(name, room_bytes):
    limit = tpusim.chip(name).vmem_limit_bytes
    return tpusim.chip(name, vmem_bytes=limit + room_bytes, cmem_bytes=0)


def test_a_stack_of_layers_keeps_hbm_busy():
    chip, w = tpusim.chip("v6e"), Shape((1024, 1024), "bf16")
    args = Shape((8, 1024), "bf16"), [w] * 32
    least = 32 * 2 * w.size / (chip.hbm_bandwidth * chip.hbm_efficiency)
    ahead, alone = (tpusim.run(layers, *args, chip=c) for c in (chip, with_room("v6e", 1 << 17)))
    assert least < ahead.seconds < 1.1 * least < 1.3 * least < alone.seconds
    assert ahead.traffic == alone.traffic
    assert 0.9 < ahead.hbm_utilization <= 1


@pytest.mark.parametrize(("name", "cores"), [("v5e", 1), ("v5p", 2), ("v7", 2)])
def test_no_more_is_fetched_than_there_is_room_for(name, cores):
    square = Shape((4096, 4096), "bf16")
    args = square, square, Shape((8, 4096), "bf16"), Shape((4096, 16384), "bf16")
    fetched = []
    for room in (0, 8 * MIB, 24 * MIB):
        result = tpusim.run(busy_then_wide, *args, chip=with_room(name, room), cores=cores)
        fetched.append((sum(x.size_bytes for x in result._prefetches), result.cycles))
        assert fetched[-1][0] <= room * cores
    sizes, cycles = zip(*fetched, strict=True)
    assert sizes[0] < sizes[1] < sizes[2] and cycles[0] > cycles[1] > cycles[2]


def test_the_timeline_has_every_byte():
    args = Shape((8, 1024), "bf16"), [Shape((1024, 1024), "bf16")] * 4
    result = tpusim.run(layers, *args)
    timeline = timeline_of(result, 10_000)
    moved = result.traffic["hbm_read"] + result.traffic["hbm_write"]
    assert timeline.hbm_bytes.sum() == pytest.approx(moved)
    (track,) = (track for track in timeline.slices if track.name == "Prefetch")
    assert sum(x.size_bytes for x in timeline.slices[track]) >= MIB
    assert all(0 < x.busy <= 1 for x in timeline.slices[track])


@pytest.mark.parametrize(
    "program",
    [
        lambda x, w: kernels.matmul(np.tanh(x @ w), w),
        lambda x, w: nn.fori_loop(0, 1, lambda _, y: y @ w, (x @ w).astype(np.float32)),
    ],
    ids=["a hand-written kernel", "a loop's body"],
)
def test_what_does_not_wait_for_prefetched_blocks(program):
    result = tpusim.run(program, Shape((8, 1024), "f32"), Shape((1024, 1024), "f32"))
    assert not [x for x in result._prefetches if x.start == 0]


def test_a_result_is_not_fetched_before_it_is_computed():
    x = Shape((8192, 8192), "bf16")
    result = tpusim.run(lambda x: (y := x @ x) @ y, x)
    assert len(result.kernels) == 2 and not result._prefetches


@settings(max_examples=8)
@given(
    chip=st.sampled_from(["v4", "v5e", "v5p", "v7"]),
    widths=st.lists(st.sampled_from([40, 128, 200]), min_size=3, max_size=4),
)
def test_the_engines_agree(chip, widths):
    rng = np.random.default_rng(0)
    weights = [rng.normal(size=shape) for shape in pairwise(widths)]
    args = rng.normal(size=(24, widths[0])), weights
    fast, stepped = (tpusim.run(layers, *args, chip=chip, engine=e) for e in ("fast", "stepped"))
    assert fast._prefetches and fast._prefetches == stepped._prefetches
    assert (fast.cycles, fast.output.tobytes()) == (stepped.cycles, stepped.output.tobytes())
