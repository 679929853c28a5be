"""The kernel for a lookup on the TensorCores: a DMA for each id, and a sum for each bag."""

import numpy as np

from tpusim import lang as tl
from tpusim.chips import Chip
from tpusim.compiler.graph.tiling.tiles import max_vregs
from tpusim.ir.types import Shape
from tpusim.lang.copies import AsyncCopy
from tpusim.memory.layout import LANES, SUBLANES
from tpusim.trace.tracer import Array, DuckArray

_MAX_IDS = 512  # whose rows are fetched together


def lookup(chip: Chip, combiner: str, table: Array, ids: Array, *others: Array) -> object:
    """`others` are the offsets, and then the weights if there are any."""
    count, bags, width = ids.size, others[0].size - 1, table.shape[1]
    max_rows = max(max_vregs(chip) // tl.cdiv(width, LANES), 1) * SUBLANES
    chunk = max(min(count, max_rows, _MAX_IDS, chip.smem_bytes // 32), 1)
    # A step takes about two chunks of ids, if the bags are alike.
    height = min(tl.cdiv(2 * chunk * bags, count * SUBLANES) * SUBLANES, max_rows, _MAX_IDS, bags)
    is_weighted = len(others) > 1

    def body(table_ref: tl.Ref, ids_ref: tl.Ref, offsets_ref: tl.Ref, *refs: tl.Ref) -> None:
        *weights_ref, out_ref, rows, edges, picks, gains, totals, semaphore = refs
        first_bag = tl.program_id(0) * height
        here = np.minimum(bags - first_bag, height)

        def fetch(source: tl.Ref, target: tl.Ref, start: DuckArray) -> DuckArray:
            """A copy cannot overhang, so the last starts early. Gives where it started."""
            start = np.minimum(start, source.shape[0] - target.shape[0])
            copy = tl.make_async_copy(source.at[tl.ds(start, target.shape[0])], target, semaphore)
            copy.start()
            copy.wait()
            return start

        skipped = first_bag - fetch(offsets_ref, edges, first_bag)
        begin, end = edges[skipped], edges[skipped + here]
        out_ref[...] = np.zeros(out_ref.shape, np.float32)
        if combiner != "sum":
            tl.fori_loop(0, here, lambda bag, _: totals.__setitem__(bag, 0.0))

        def take_chunk(number: Array, _: None) -> None:
            low = begin + number * chunk
            high, base = np.minimum(low + chunk, end), fetch(ids_ref, picks, low)
            if is_weighted:
                fetch(weights_ref[0], gains, low)

            def copy(at: Array) -> AsyncCopy:
                source = table_ref.at[tl.ds(picks[at], 1)]
                return tl.make_async_copy(source, rows.at[tl.ds(at, 1)], semaphore)

            tl.fori_loop(low - base, high - base, lambda at, _: copy(at).start())
            tl.fori_loop(low - base, high - base, lambda at, _: copy(at).wait())

            def take_bag(bag: Array, _: None) -> None:
                def add(at: Array, _: None) -> None:
                    row = rows[tl.ds(at, 1)].astype(np.float32)
                    gain: Array | np.float32 = np.float32(1)
                    if is_weighted:
                        gain = gains[at]
                        row = gain * row
                    out_ref[tl.ds(bag, 1)] += row
                    if combiner != "sum":
                        totals[bag] += gain if combiner == "mean" else gain * gain

                start, stop = edges[skipped + bag], edges[skipped + bag + 1]
                tl.fori_loop(np.maximum(start, low) - base, np.minimum(stop, high) - base, add)

            tl.fori_loop(0, here, take_bag)

        def divide(bag: Array, _: None) -> None:
            total: DuckArray = np.broadcast_to(totals[bag], (1, width))
            divisor = total if combiner == "mean" else np.sqrt(total)
            out_ref[tl.ds(bag, 1)] = np.where(total == 0, 0, out_ref[tl.ds(bag, 1)] / divisor)

        tl.fori_loop(0, (end - begin + chunk - 1) // chunk, take_chunk)
        if combiner != "sum":
            tl.fori_loop(0, here, divide)

    return tl.kernel(
        body,
        Shape((bags, width), np.float32),
        grid=tl.cdiv(bags, height),
        in_specs=[tl.BlockSpec(memory_space=tl.HBM)] * (2 + len(others)),
        out_specs=tl.BlockSpec((height, width), lambda step: (step, 0)),
        scratch_shapes=[
            tl.VMEM((chunk, width), table.dtype),
            tl.SMEM((height + 1,), np.int32),
            tl.SMEM((chunk,), np.int32),
            tl.SMEM((chunk,), np.float32),
            tl.SMEM((height,), np.float32),
            tl.SemaphoreType.DMA,
        ],
        dimension_semantics=["parallel"],
        name="lookup",
    )(table, ids, *others)
