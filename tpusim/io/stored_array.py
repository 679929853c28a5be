"""An array in a file: what its header promises, and reading those bytes alone."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import IO

import numpy as np

from tpusim.errors import Error, format_bytes
from tpusim.host import require_memory
from tpusim.numerics.formats import FORMATS, INT4, Format, HostArray, format_of

Opener = Callable[[], AbstractContextManager[IO[bytes]]]

# The formats of a byte or less that NumPy has no name for, and all that np.save records of most.
BYTE_FORMATS = tuple(fmt for fmt in FORMATS if fmt.itemsize == 1 and fmt.dtype.kind not in "iub")
UNNAMED_BYTE = np.dtype("V1")

_NIBBLES = {fmt.dtype for fmt in FORMATS if fmt.bits == 4}
_MAX_DIMENSIONS = 32
_CHUNK_BYTES = 1 << 24  # a member of a zip file is read through a copy, so keep that small


@dataclass(frozen=True)
class Stored:
    """Messages here and in the readers leave it to the caller to name the file."""

    shape: tuple[int, ...]
    dtype: np.dtype[np.generic]
    open: Opener
    offset_bytes: int
    fortran_order: bool = False
    big_endian: bool = False
    is_packed: bool = False  # two elements in a byte, the first in its low half

    @property
    def nbytes(self) -> int:
        count = math.prod(self.shape)
        return -(-count // 2) if self.is_packed else count * self.dtype.itemsize

    def read(self) -> HostArray:
        """The array, in the host's byte order."""
        require_memory(self.nbytes * (5 if self.is_packed else 1), "reading it")
        raw = np.empty(self.nbytes, np.uint8)
        with self.open() as stream:
            stream.seek(self.offset_bytes)
            for start in range(0, self.nbytes, _CHUNK_BYTES):
                chunk = raw[start : start + _CHUNK_BYTES]
                data = stream.read(chunk.size)
                require_length(start + chunk.size, start + len(data))
                chunk[:] = np.frombuffer(data, np.uint8)
        if self.big_endian == np.little_endian:
            raw.view(f"u{self.dtype.itemsize}").byteswap(inplace=True)
        if self.is_packed:
            raw = np.stack([raw & 0xF, raw >> 4], axis=1).reshape(-1)[: math.prod(self.shape)]
        elif self.dtype in _NIBBLES:
            raw = _nibbles(raw, format_of(self.dtype))
        return raw.view(self.dtype).reshape(self.shape, order="F" if self.fortran_order else "C")


def _nibbles(raw: HostArray, fmt: Format) -> HostArray:
    """Each byte holds four bits, and above them zeros or copies of an integer's sign."""
    is_wider = (raw > 0xF) & (raw < 0xF8) if fmt is INT4 else raw > 0xF
    if is_wider.any():
        raise Error(f"it has a byte of {raw[is_wider][0]:#04x}, so it is not {fmt}; name its dtype")
    return raw & 0xF


def checked_shape(sizes: object) -> tuple[int, ...]:
    """The shape that a header or a user gave, if an array can have it."""
    if not isinstance(sizes, tuple | list) or any(type(n) is not int or n < 0 for n in sizes):
        raise damaged("its shape is not a list of sizes")
    if len(sizes) > _MAX_DIMENSIONS:
        raise Error(f"it has {len(sizes)} dimensions; the limit is {_MAX_DIMENSIONS}")
    if any(n >= 1 << 63 for n in sizes):
        raise Error("a dimension of it does not fit in 64 bits; use a smaller array")
    if 0 in sizes:
        raise Error(f"the array is empty, of shape {tuple(sizes)}; every size must be 1 or more")
    return tuple(sizes)


def require_length(promised_bytes: int, held_bytes: int) -> None:
    if held_bytes < promised_bytes:
        missing = format_bytes(min(promised_bytes - held_bytes, 1 << 80))
        raise Error(
            f"the file is cut off, {missing} short of what its header promises; "
            "save or download it again"
        )


def damaged(why: str) -> Error:
    return Error(f"the file is damaged ({why}); save or download it again")
