"""Safetensors files: the length of a header, the header in JSON, then each tensor's bytes.

The header is parsed here because the library's NumPy loader refuses FP8, and its `deserialize`
reads the whole model to give one tensor. A sharded checkpoint has an index, which is JSON too.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from tpusim.errors import Error, prefixing_errors
from tpusim.io.stored_array import Stored, checked_shape, damaged, require_length
from tpusim.io.text_files import read_text
from tpusim.numerics.formats import BF16, E4M3, E5M2, HostArray

_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_DTYPES: dict[str, np.dtype[np.generic]] = {
    "BF16": BF16.dtype,
    "F8_E4M3": E4M3.dtype,
    "F8_E5M2": E5M2.dtype,
    "BOOL": np.dtype(np.bool_),
    **{f"F{8 * size}": np.dtype(f"f{size}") for size in (2, 4, 8)},
    **{f"{kind.upper()}{8 * n}": np.dtype(f"{kind}{n}") for kind in "iu" for n in (1, 2, 4, 8)},
}


def safetensors_keys(path: Path) -> list[str]:
    return list(_header(path)[0])


def find_in_safetensors(path: Path, key: str) -> Stored:
    entries, data_offset_bytes = _header(path)
    entry = entries[key]
    name = str(entry.get("dtype"))
    if name not in _DTYPES:
        raise Error(f"it holds {name!r} values; save it as one of {', '.join(_DTYPES)}")
    start, end = entry["data_offsets"]
    shape = checked_shape(entry.get("shape"))
    stored = Stored(shape, _DTYPES[name], lambda: path.open("rb"), data_offset_bytes + start)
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
    from safetensors.numpy import save

    # The library takes an array's memory as it lies, whatever its strides.
    stream.write(save({key: np.asarray(array, order="C") for key, array in arrays.items()}))


def _header(path: Path) -> tuple[dict[str, dict[str, Any]], int]:
    """The entry of each tensor, and where the data starts."""
    size_bytes = path.stat().st_size
    with path.open("rb") as stream:
        header_bytes = int.from_bytes(stream.read(8), "little")
        if header_bytes > _MAX_HEADER_BYTES:
            raise damaged("its header is too long")
        require_length(8 + header_bytes, size_bytes)
        text = stream.read(header_bytes)
    try:
        entries = {key: entry for key, entry in json.loads(text).items() if key != "__metadata__"}
        spans = [(start, end) for start, end in (e["data_offsets"] for e in entries.values())]
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise damaged("its header cannot be read") from None
    if any(type(offset) is not int or offset < 0 for span in spans for offset in span):
        raise damaged("a tensor's offsets are not sizes")
    require_length(8 + header_bytes + max((end for _, end in spans), default=0), size_bytes)
    return entries, 8 + header_bytes
