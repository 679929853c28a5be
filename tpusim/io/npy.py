"""NumPy's .npy and .npz files.

The header is parsed here because `np.load` refuses E5M2, loses the byte order of bf16, and cannot
give a shape without the data. Nothing is ever unpickled.
"""

import ast
import lzma
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from tpusim.errors import Error
from tpusim.io.stored_array import (
    BYTE_FORMATS,
    UNNAMED_BYTE,
    Opener,
    Stored,
    checked_shape,
    damaged,
    require_length,
)
from tpusim.numerics.formats import BF16, E5M2, HostArray

MAGIC = b"\x93NUMPY"

_MAX_HEADER_BYTES = 1 << 16
# np.save does not name these formats, so we save each as a record whose one field does.
_RECORDS = {fmt.dtype: np.dtype([(fmt.name, "V1")]) for fmt in BYTE_FORMATS}
_ZIP_FAULTS = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, UnicodeDecodeError)


def find_npy(path: Path) -> Stored:
    return _find(lambda: path.open("rb"), path.stat().st_size)


def npz_keys(path: Path) -> list[str]:
    with _archive(path) as archive:
        names = archive.namelist()
    if any(name.endswith("data.pkl") for name in names):
        raise Error("it is a PyTorch pickle, which can run code; save it as .safetensors")
    return [name.removesuffix(".npy") for name in names if name.endswith(".npy")]


def find_in_npz(path: Path, key: str) -> Stored:
    @contextmanager
    def open_member() -> Iterator[IO[bytes]]:
        with _archive(path) as archive, archive.open(f"{key}.npy") as member:
            yield member

    with _archive(path) as archive:
        size_bytes = archive.getinfo(f"{key}.npy").file_size
    return _find(open_member, size_bytes)


def write_npy(stream: IO[bytes], arrays: Mapping[str, HostArray]) -> None:
    if len(arrays) != 1:
        raise Error(f"a .npy file holds one array, not {len(arrays)}; use .npz or .safetensors")
    (array,) = arrays.values()
    np.save(stream, _self_describing(array), allow_pickle=False)


def write_npz(stream: IO[bytes], arrays: Mapping[str, HostArray]) -> None:
    """Not `np.savez`, which would take an array named `file` for its own parameter."""
    with zipfile.ZipFile(stream, "w") as archive:
        for key, array in arrays.items():
            with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                np.save(member, _self_describing(array), allow_pickle=False)


def _self_describing(array: HostArray) -> HostArray:
    return array.view(_RECORDS.get(array.dtype, array.dtype))


@contextmanager
def _archive(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except _ZIP_FAULTS:
        raise Error("the file is cut off or damaged; save or download it again") from None
    except RuntimeError:
        raise Error("it is encrypted or oddly compressed; save it with np.savez") from None


def _find(opener: Opener, size_bytes: int) -> Stored:
    with opener() as stream:
        start = stream.read(8)
        require_length(8, len(start))
        if not start.startswith(MAGIC) or start[6] not in (1, 2, 3):
            raise damaged("it is not version 1, 2 or 3 of the .npy format")
        length_bytes = 2 if start[6] == 1 else 4
        header_bytes = int.from_bytes(stream.read(length_bytes), "little")
        offset_bytes = 8 + length_bytes + header_bytes
        require_length(offset_bytes, size_bytes)
        if header_bytes > _MAX_HEADER_BYTES:
            raise damaged("its header is too long")
        text = stream.read(header_bytes).decode("latin-1")
    try:
        with warnings.catch_warnings(action="ignore"):
            header = ast.literal_eval(text)
            descr, shape, fortran_order = header["descr"], header["shape"], header["fortran_order"]
            dtype = _dtype(descr)
    except (SyntaxError, ValueError, TypeError, LookupError, RecursionError, MemoryError):
        raise damaged("its header cannot be read") from None
    big_endian = str(descr).startswith(">")
    stored = Stored(
        checked_shape(shape), dtype, opener, offset_bytes, bool(fortran_order), big_endian
    )
    require_length(offset_bytes + stored.nbytes, size_bytes)
    return stored


def _dtype(descr: Any) -> np.dtype[np.generic]:
    if descr in ("<V2", "|V2", ">V2"):  # bf16 is the only 16-bit type that NumPy cannot name
        return BF16.dtype
    if descr in ("<f1", "|f1", ">f1"):
        return E5M2.dtype
    dtype: np.dtype[np.generic] = np.lib.format.descr_to_dtype(descr)
    for named, record in _RECORDS.items():
        if dtype == record:
            return named
    if dtype.hasobject:
        raise Error("it holds pickled Python objects, which can run code; save an array of numbers")
    is_number = dtype.kind in "biuf" and dtype.itemsize <= 8
    if not is_number and dtype != UNNAMED_BYTE:
        kinds = {"c": "complex numbers", "U": "text", "S": "text", "M": "dates"}
        what = "records" if dtype.names else kinds.get(dtype.kind, f"{dtype.name} values")
        raise Error(f"it holds {what}; save an array of floats or integers of up to 64 bits")
    return dtype.newbyteorder("=")
