"""Safetensors files: the length of a header, the header in JSON, then each tensor's bytes.

The header is read and written here because the library's NumPy interface refuses FP8 and FP4, and
its `deserialize` reads the whole model to give one tensor. A sharded checkpoint has an index, which
is JSON too.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from tpusim.errors import Error, prefixing_errors
from tpusim.io.stored_array import BYTE_FORMATS, Stored, checked_shape, damaged, require_length
from tpusim.io.text_files import read_text
from tpusim.numerics.formats import BF16, E2M1, E4M3, E5M2, INT4, HostArray, format_of

_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_DTYPES: dict[str, np.dtype[np.generic]] = {
    "BF16": BF16.dtype,
    "F8_E4M3": E4M3.dtype,
    "F8_E5M2": E5M2.dtype,
    "F4": E2M1.dtype,
    "BOOL": np.dtype(np.bool_),
    **{f"F{8 * size}": np.dtype(f"f{size}") for size in (2, 4, 8)},
    **{f"{kind.upper()}{8 * n}": np.dtype(f"{kind}{n}") for kind in "iu" for n in (1, 2, 4, 8)},
}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_METADATA = "__metadata__"
# What safetensors has no type for is saved as I8 or U8, with its format under this prefix.
_FORMAT_KEY = "tpusim_dtype:"
_BYTE_DTYPES = {fmt.name: fmt.dtype for fmt in BYTE_FORMATS}


def safetensors_keys(path: Path) -> list[str]:
    return list(_header(path)[0])


def find_in_safetensors(path: Path, key: str) -> Stored:
    entries, metadata, data_offset_bytes = _header(path)
    entry = entries[key]
    name = str(entry.get("dtype"))
    if name not in _DTYPES:
        raise Error(f"it holds {name!r} values; save it as one of {', '.join(_DTYPES)}")
    start, end = entry["data_offsets"]
    shape = checked_shape(entry.get("shape"))
    noted = str(metadata.get(_FORMAT_KEY + key)) if name in ("I8", "U8") else ""
    dtype, offset_bytes = _BYTE_DTYPES.get(noted, _DTYPES[name]), data_offset_bytes + start
    stored = Stored(shape, dtype, lambda: path.open("rb"), offset_bytes, is_packed=name == "F4")
    if stored.nbytes != end - start:
        raise damaged("a tensor's shape and its size disagree")
    return stored


def shard_names(index: Path) -> dict[str, str]:
    """The file that holds each tensor of a sharded checkpoint."""
    try:
        names = json.loads(read_text(index, _MAX_HEADER_BYTES))["weight_map"]
    except (ValueError, RecursionError):
        raise damaged("its JSON cannot be read") from None
    except (KeyError, TypeError):
        raise Error("it has no weight_map; give a model.safetensors.index.json") from None
    if not isinstance(names, dict) or not all(isinstance(x, str) for x in names.values()):
        raise damaged("its weight_map does not name files")
    return names


def find_in_shard(index: Path, name: str, key: str) -> Stored:
    if Path(name).is_absolute() or ".." in Path(name).parts or not name.isprintable():
        raise damaged(f"the shard {name!r:.80} is not in its folder")
    if not (shard := index.parent / name).is_file():
        raise Error(f"the array is in the shard {name}, which is missing; put it beside the index")
    with prefixing_errors(f"its shard {name}"):
        if key not in safetensors_keys(shard):
            raise Error(f"it has no key {key!r}; download the checkpoint again")
        return find_in_safetensors(shard, key)


def write_safetensors(stream: IO[bytes], arrays: Mapping[str, HostArray]) -> None:
    """The widest elements come first, so that every tensor is aligned."""
    if _METADATA in arrays:
        raise Error(f"safetensors keeps the name {_METADATA} for itself; rename that output")
    header: dict[str, dict[str, object]] = {}
    parts, end = [], 0
    for key, array in sorted(arrays.items(), key=lambda item: -item[1].itemsize):
        name, data = _encoded(array)
        if _DTYPES[name] != array.dtype:
            header.setdefault(_METADATA, {})[_FORMAT_KEY + key] = format_of(array.dtype).name
        header[key] = {"dtype": name, "shape": array.shape, "data_offsets": (end, end + data.size)}
        parts.append(data)
        end += data.size
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    stream.writelines([len(text).to_bytes(8, "little"), text, *(part.data for part in parts)])


def _encoded(array: HostArray) -> tuple[str, HostArray]:
    """A tensor's type and its bytes. Other readers take F4 only if each row is whole bytes."""
    if array.dtype == INT4.dtype:
        array = array.astype(np.int8)
    data = np.ravel(array).view(np.uint8)
    if array.dtype != E2M1.dtype:
        return _NAMES.get(array.dtype, "U8"), data
    is_even = array.ndim and array.shape[-1] % 2 == 0
    return ("F4", data[::2] & 0xF | data[1::2] << 4) if is_even else ("U8", data)


def _header(path: Path) -> tuple[dict[str, dict[str, Any]], dict[str, object], int]:
    """The entry of each tensor, the metadata, and where the data starts."""
    size_bytes = path.stat().st_size
    with path.open("rb") as stream:
        header_bytes = int.from_bytes(stream.read(8), "little")
        if header_bytes > _MAX_HEADER_BYTES:
            raise damaged("its header is too long")
        require_length(8 + header_bytes, size_bytes)
        text = stream.read(header_bytes)
    try:
        entries = dict(json.loads(text).items())
        metadata = entries.pop(_METADATA, None)
        spans = [(start, end) for start, end in (e["data_offsets"] for e in entries.values())]
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise damaged("its header cannot be read") from None
    if any(type(offset) is not int or offset < 0 for span in spans for offset in span):
        raise damaged("a tensor's offsets are not sizes")
    require_length(8 + header_bytes + max((end for _, end in spans), default=0), size_bytes)
    return entries, metadata if isinstance(metadata, dict) else {}, 8 + header_bytes
