"""Attention for decoding: one query for each sequence, over a cache of scattered pages.

The grid has a step for each sequence. The cache stays in HBM, and the body copies its pages into
two slots by itself: it fetches a block of pages into one while it uses the block in the other.
"""

import numpy as np

from tpusim import lang as tl

from . import _arguments
from ._blocks import Array, Ref, keep_first
from ._tiles import LANES
from .flash_attention import OnlineSoftmax, reference_head


def paged_attention_kernel(
    lengths_ref: Ref,
    indices_ref: Ref,
    q_ref: Ref,
    k_hbm: Ref,
    v_hbm: Ref,
    out_ref: Ref,
    k_ref: Ref,
    v_ref: Ref,
    semaphores: Ref,
    max_ref: Ref,
    sum_ref: Ref,
    acc_ref: Ref,
) -> None:
    b, (kv_heads, group, dim) = tl.program_id(0), acc_ref.shape
    tokens, page_size = k_ref.shape[2], k_hbm.shape[2]
    pages = tokens // page_size  # in a block
    length, softmax = lengths_ref[b], OnlineSoftmax(max_ref, sum_ref, acc_ref)

    def copy_block(block: Array | int, wait: bool) -> None:
        """Start, or wait for, the copies of those of a block's pages that the length reaches."""

        def copy_page(i: Array, _: None) -> None:
            index, place = indices_ref[b, block * pages + i], tl.ds(i * page_size, page_size)
            for hbm, ref in ((k_hbm, k_ref), (v_hbm, v_ref)):
                target, semaphore = ref.at[block % 2, :, place], semaphores.at[block % 2]
                copy = tl.make_async_copy(hbm.at[:, index], target, semaphore)
                (copy.wait if wait else copy.start)()

        tl.fori_loop(0, np.minimum(tl.cdiv(length, page_size) - block * pages, pages), copy_page)

    def add_block(block: Array, _: None) -> None:
        copy_block(block + 1, wait=False)
        copy_block(block, wait=True)
        valid = length - block * tokens
        for h in range(kv_heads):
            scores = q_ref[h * group : (h + 1) * group] @ k_ref[block % 2, h].T * dim**-0.5
            OnlineSoftmax(*(ref.at[h] for ref in softmax)).add(
                keep_first(valid, scores, axis=1, fill=-np.inf),
                keep_first(valid, v_ref[block % 2, h], axis=0),
            )

    copy_block(0, wait=False)
    softmax.reset()
    tl.fori_loop(0, tl.cdiv(length, tokens), add_block)
    result = np.where(length > 0, softmax.result(), 0)
    out_ref[...] = result.reshape(out_ref.shape).astype(out_ref.dtype)


def reference(
    q: Array, k_pages: Array, v_pages: Array, lengths: Array, page_indices: Array
) -> Array:
    kv_heads, _, page_size, dim = k_pages.shape
    results = []
    for b in range(len(q)):
        length = max(int(lengths[b]), 0)
        pages = page_indices[b, : tl.cdiv(length, page_size)]
        for h, group in enumerate(np.reshape(q[b], (kv_heads, -1, dim))):
            k, v = (x[h][pages].reshape(-1, dim)[:length] for x in (k_pages, v_pages))
            results.append(reference_head(group, k, v) if length else np.zeros_like(group))
    return np.stack(results).reshape(q.shape)


@tl.with_reference(reference)
def paged_attention(
    q: Array,
    k_pages: Array,
    v_pages: Array,
    lengths: Array,
    page_indices: Array,
    *,
    pages_per_block: int | None = None,
) -> Array:
    """Attention of `q` [batch, heads, dim] to pages of [kv_heads, pages, page_size, dim].

    Sequence `b` is the first `lengths[b]` tokens of the pages `page_indices[b]`; an empty one gives
    zeros. Each block of pages is fetched while the one before it is in use.
    """
    (n,) = _arguments.paged_attention(q, k_pages, v_pages, lengths, page_indices, pages_per_block)
    (batch, heads, dim), (kv_heads, _, page_size, _) = q.shape, k_pages.shape
    group, tokens = heads // kv_heads, n * page_size  # in a block of n pages

    q_spec = tl.BlockSpec((None, heads, dim), lambda b, *_: (b, 0, 0))
    in_hbm = tl.BlockSpec(memory_space=tl.HBM)
    return tl.kernel(
        paged_attention_kernel,
        q,
        grid=batch,
        num_scalar_prefetch=2,
        in_specs=[q_spec, in_hbm, in_hbm],
        out_specs=q_spec,
        scratch_shapes=[
            *(tl.VMEM((2, kv_heads, tokens, dim), x.dtype) for x in (k_pages, v_pages)),
            tl.SemaphoreType.DMA(2),
            *(tl.VMEM((kv_heads, group, width), np.float32) for width in (LANES, LANES, dim)),
        ],
        dimension_semantics=("parallel",),
        # With every sequence full. A run never counts more than it has computed.
        cost_estimate=tl.CostEstimate(flops=4 * heads * page_indices.size * page_size * dim),
        name="paged_attention",
    )(lengths.astype(np.int32), page_indices.astype(np.int32), q, k_pages, v_pages)
