"""Reads and writes the stepped machine's buffers from Python, as plain arrays."""

import numpy as np
from numpy.typing import NDArray

from tpusim.compiler.vliw.symbols import Symbols
from tpusim.engines.shared_state import Control
from tpusim.engines.stepped.state import Memories
from tpusim.ir import Buffer, Space
from tpusim.memory.layout import LANES, SUBLANES, as_matrices, tile_grid
from tpusim.memory.poison import POISON_WORD
from tpusim.mxu.unit import Poison
from tpusim.numerics.casts import cast
from tpusim.numerics.codec import Words
from tpusim.numerics.formats import HostArray

Contents = tuple[HostArray, Poison]  # values in the buffer's dtype, and poison codes


class Buffers:
    def __init__(self, symbols: Symbols, control: Control, memories: Memories) -> None:
        self.symbols, self.control, self.memories = symbols, control, memories

    def read(self, core: int, buffer: Buffer) -> Contents:
        """Copies. A poisoned element has poison's bits, whatever was computed from it."""
        kind = buffer.type
        if buffer.space is Space.VMEM:
            fields = self._fields(core, buffer)
            matrices, rows, columns = as_matrices(kind.shape)
            padded = fields.reshape(2, matrices, -1, fields.shape[-2] * LANES)
            bits, codes = padded[:, :, :rows, :columns].reshape(2, *kind.shape).copy()
        else:
            words, codes = self._flat(core, buffer).T.reshape(2, *kind.shape).copy()
            values = cast(words.view(kind.format.wide.dtype), kind.dtype)
            bits = values.view(f"i{kind.format.itemsize}")
        codes = codes.astype(np.uint8)
        bits[codes != 0] = POISON_WORD if kind.dtype != np.bool_ else 1
        return bits.view(kind.dtype), codes

    def write(self, core: int, buffer: Buffer, words: Words, codes: Poison) -> None:
        kind = buffer.type
        words = np.where(codes.ravel(), np.int32(POISON_WORD), words.ravel())
        if buffer.space is not Space.VMEM:
            self._flat(core, buffer)[:] = np.stack([words, codes.ravel()], axis=1)
            return
        fields, (matrices, rows, columns) = self._fields(core, buffer), as_matrices(kind.shape)
        padded = fields.reshape(2, matrices, -1, fields.shape[-2] * LANES).copy()
        bits = cast(words.view(kind.format.wide.dtype), kind.dtype).view(fields.dtype)
        for plane, values in zip(padded, (bits, codes.astype(fields.dtype)), strict=True):
            plane[:, :rows, :columns] = values.reshape(matrices, rows, columns)
        fields[...] = padded.reshape(fields.shape)

    def _flat(self, core: int, buffer: Buffer) -> NDArray[np.int32]:
        memory = self.memories.cmem if buffer.space is Space.CMEM else self.control.smem[core]
        return memory[self.symbols.bases[buffer] :][: buffer.type.size]

    def _fields(self, core: int, buffer: Buffer) -> NDArray[np.signedinteger]:
        """A view of its tiles as [plane, matrix, down, field, sublane, across, lane]."""
        fmt = buffer.type.format
        matrices, down, across = tile_grid(buffer.type.shape, fmt)
        tiles = self.memories.tiles[core, self.symbols.bases[buffer] :][: matrices * down * across]
        shape = matrices, across, down, 2, SUBLANES, LANES, -1
        return tiles.view(f"i{fmt.itemsize}").reshape(shape).transpose(3, 0, 2, 6, 4, 1, 5)
