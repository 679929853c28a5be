from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tpusim
from tests.kernels.checks import checked, f64, normal
from tpusim import Shape, kernels

HEADS = st.sampled_from([(1, 1), (4, 2), (3, 1), (2, 2)])
LENGTHS = st.sampled_from([1, 13, 32, 70, 150])
CHIPS = st.sampled_from(["v4", "v5e", "v6e"])


def one_query(q, k, v):
    weights = np.exp(f64(k) @ f64(q) / np.sqrt(len(q)))
    return (weights / weights.sum()) @ f64(v)


@settings(max_examples=30)
@given(
    HEADS,
    st.tuples(LENGTHS, LENGTHS, st.sampled_from([3, 64, 130])),
    st.booleans(),
    st.tuples(*[st.sampled_from([None, 16, 40])] * 3),
    CHIPS,
)
def test_flash(head_counts, sizes, causal, tiles, chip):
    (heads, kv_heads), (queries, keys, dim) = head_counts, sizes
    q = normal((2, heads, queries, dim))
    k, v = normal((2, 2, kv_heads, keys, dim), seed=1)
    expected, pairs = np.zeros(q.shape), 0
    for b, h, i in np.ndindex(q.shape[:3]):
        seen = b, h * kv_heads // heads, slice(i + 1 if causal else keys)
        expected[b, h, i], pairs = one_query(q[b, h, i], k[seen], v[seen]), pairs + len(k[seen])
    keywords = dict(zip(("bq", "bk", "bk_inner"), tiles, strict=True), causal=causal, chip=chip)
    result = checked(kernels.flash_attention, (q, k, v), expected, 2**-7, **keywords)
    assert (result.output.dtype, result.flops) == (q.dtype, 4 * pairs * dim)


@pytest.mark.parametrize(("window", "soft_cap"), [(1, None), (200, 2.0), (999, 0.5)])
def test_a_window_a_soft_cap_and_the_log_sums(window, soft_cap):
    q, k, v = normal((3, 1, 1, 400, 16), "f32")
    scores, behind = f64(q) @ f64(k).mT / 4, np.subtract(*np.ogrid[:400, :400])
    scores = soft_cap * np.tanh(scores / soft_cap) if soft_cap else scores
    weights = np.exp(scores) * (seen := (behind >= 0) & (behind < window))
    settings = dict(causal=True, window=window, soft_cap=soft_cap, log_sums=True, bq=128, bk=64)
    program = partial(kernels.flash_attention, **settings)
    verdict = tpusim.validate(program, q, k, v, precision="highest")
    (out, logs), sums = verdict.result.output, weights.sum(axis=-1, keepdims=True)
    np.testing.assert_allclose(out, weights @ v / sums, atol=1e-4)
    np.testing.assert_allclose(logs, np.log(sums).mT, atol=1e-4)
    assert verdict.ok and verdict.result.flops == 4 * 16 * seen.sum()


def test_a_window_makes_the_time_linear_in_the_length():
    program = partial(kernels.flash_attention, causal=True, window=256, bq=128, bk=128)
    short, long = (tpusim.run(program, *[Shape((1, 1, n, 128), "bf16")] * 3) for n in (4096, 8192))
    assert long.cycles / short.cycles == pytest.approx(2, rel=0.05)
    with pytest.raises(tpusim.Error, match="a window needs causal"):
        tpusim.run(partial(program, causal=False), *[Shape((1, 1, 8, 8), "bf16")] * 3)


@pytest.mark.parametrize(("causal", "dim"), [(False, 64), (True, 40)])
def test_many_narrow_keys_are_fetched_without_padding(causal, dim):
    q, (k, v) = normal((1, 16, 200, dim)), normal((2, 1, 8, 4096, dim), seed=1)
    program = partial(kernels.flash_attention, causal=causal, bq=256, bk=512, bk_inner=128)
    whole = tpusim.run(program, q, k, v)
    few = tpusim.run(program, q[:, -2:], k[:, -1:], v[:, -1:])  # too few to be laid along lanes
    np.testing.assert_array_equal(whole.output[:, -2:], few.output)
    assert whole.traffic["hbm_read"] / 8 < 0.6 * few.traffic["hbm_read"]


def test_flash_in_float32_is_as_exact_as_its_precision():
    q, k, v = normal((3, 1, 1, 50, 32), "f32")
    program = partial(kernels.flash_attention, bk=16)
    verdict = tpusim.validate(program, q, k, v, precision="highest")
    assert verdict.ok and verdict.max_abs_error < 2e-6


def test_blocks_above_the_diagonal_are_neither_fetched_nor_computed():
    x, block_bytes = Shape((1, 1, 1024, 128), "bf16"), 128 * 128 * 2
    full, causal = (
        tpusim.run(partial(kernels.flash_attention, causal=flag, bq=128, bk=128), x, x, x)
        for flag in (False, True)
    )
    assert full.traffic["hbm_read"] == (8 + 2 * 64) * block_bytes
    # Of the 36 blocks on or below the diagonal, the second is the first again.
    assert causal.traffic["hbm_read"] == (8 + 2 * 35) * block_bytes
    assert causal.breakdown["mxu"] / full.breakdown["mxu"] == pytest.approx(36 / 64, rel=0.1)


@settings(max_examples=25)
@given(
    HEADS,
    st.lists(st.integers(0, 40), min_size=1, max_size=3),
    st.sampled_from([1, 5, 16]),
    st.sampled_from([None, 1, 3]),
    CHIPS,
)
def test_paged_with_garbage_wherever_no_sequence_is(head_counts, lengths, page_size, block, chip):
    (heads, kv_heads), batch, dim, each = head_counts, len(lengths), 24, -(-40 // page_size)
    q = normal((batch, heads, dim))
    k, v = dense = normal((2, batch, kv_heads, 40, dim), seed=1)
    table = np.random.default_rng(0).permutation(batch * each).reshape(batch, each)
    pages = np.full((2, kv_heads, table.size, page_size, dim), np.nan, q.dtype)
    expected = np.zeros(q.shape)
    for b, length in enumerate(lengths):
        for t in range(length):
            pages[:, :, table[b, t // page_size], t % page_size] = dense[:, b, :, t]
        table[b, -(-length // page_size) :] = -1
        for h in range(heads if length else 0):
            seen = b, h * kv_heads // heads, slice(length)
            expected[b, h] = one_query(q[b, h], k[seen], v[seen])
    args = q, *pages, np.array(lengths), table
    checked(kernels.paged_attention, args, expected, 2**-7, chip=chip, pages_per_block=block)


def test_paged_reads_only_its_pages_and_hides_their_latency():
    q, pages = Shape((2, 8, 128), "bf16"), Shape((2, 10_000, 16, 128), "bf16")
    table = np.arange(512).reshape(2, 256)
    empty, short, long = (
        tpusim.run(kernels.paged_attention, q, pages, pages, np.array(lengths), table)
        for lengths in ([0, 0], [17, 1], [4096, 4096])
    )
    page_bytes = 2 * 2 * 16 * 128 * 2
    reads = [result.traffic["hbm_read"] - empty.traffic["hbm_read"] for result in (short, long)]
    assert reads == [3 * page_bytes, 512 * page_bytes]
    assert long.breakdown["dma_wait"] < 0.2 * long.cycles
