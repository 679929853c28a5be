"""A bitcast in the arena, where elements are not packed: rows are split up, or joined."""

import numpy as np

from tpusim.engines.fast.op_table import Block
from tpusim.jit import inlined, jitable, pointer
from tpusim.mxu.unit import Poison
from tpusim.numerics.codec import bits_of, decode_run, encode_run
from tpusim.numerics.words import Words, address_of


@jitable
def bitcast_rows(
    source: int, block: Block, target: int, out: Block, words: Words, poison: Poison, work: Words
) -> None:
    """From the format `source` to `target`. `work` holds two rows.

    Each row of the result is put together from the rows of the block whose bits it covers.
    """
    columns, from_bits, to_bits = out.columns, bits_of(source), bits_of(target)
    joined, staged = pointer(address_of(work, 0), np.uint32), address_of(work, columns)
    for row in range(out.size // columns):
        here = out.start + row * columns
        codes = pointer(poison.ctypes.data + np.uint64(here), np.uint8)
        for i in range(columns):
            joined[i] = 0
        for i in range(columns if block.poisoned else 0):
            codes[i] = 0
        for place in range(0, to_bits, from_bits):
            from_row, skipped = divmod(row * to_bits + place, from_bits)
            there = block.start + from_row * columns
            encode_run(source, words, there, staged, columns)
            _insert(address_of(work, 0), staged, from_bits, skipped & 31, place & 31, columns)
            theirs = pointer(poison.ctypes.data + np.uint64(there), np.uint8)
            for i in range(columns if block.poisoned else 0):
                codes[i] = max(codes[i], theirs[i])
        for i in range(columns if to_bits == 16 else 0):
            pointer(staged, np.uint16)[i] = joined[i]
        for i in range(columns if to_bits < 16 else 0):
            pointer(staged, np.uint8)[i] = joined[i]
        decode_run(target, staged if to_bits < 32 else address_of(work, 0), words, here, columns)


@inlined
def _insert(target: int, source: int, bits: int, skipped: int, place: int, count: int) -> None:
    """OR elements of `bits` into words: shifted down by `skipped`, and up by `place`."""
    joined = pointer(target, np.uint32)
    for i in range(count if bits == 32 else 0):
        joined[i] |= np.int64(pointer(source, np.uint32)[i]) >> skipped << place
    for i in range(count if bits == 16 else 0):
        joined[i] |= np.int64(pointer(source, np.uint16)[i]) >> skipped << place
    for i in range(count if bits < 16 else 0):
        joined[i] |= np.int64(pointer(source, np.uint8)[i]) >> skipped << place
