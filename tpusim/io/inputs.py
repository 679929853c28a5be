"""Inputs as a user names them: `a.npy`, `a.npz:key`, `model.safetensors:key` or `1024x768`.

A sharded checkpoint is named by its index, as in `model.safetensors.index.json:key`. Each may end
in `:dtype`, and a shape in `:0..999` for ids in that range. Finding an input reads headers only;
the data waits until it is loaded.
"""

import math
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from tpusim.errors import Error, prefixing_errors, suggest
from tpusim.host import require_memory
from tpusim.io import npy, safetensors
from tpusim.io.stored_array import BYTE_FORMATS, UNNAMED_BYTE, Stored, checked_shape
from tpusim.numerics.casts import admit, cast
from tpusim.numerics.formats import BF16, BOOL, FORMATS, INT32, Format, HostArray, format_of

_RANDOM = re.compile(r"([0-9]{1,30}(?:[x×][0-9]{1,30})*)(?::(\w*|0\.\.[0-9]{1,9}))?", re.IGNORECASE)
_UP_TO_SUFFIX = re.compile(r".*?\.(?:npy|npz|safetensors|json)(?=:|$)", re.IGNORECASE)


@dataclass(frozen=True)
class Loaded:
    array: HostArray  # in the input's format
    original: HostArray  # as the file has it
    warning: str | None


@dataclass(frozen=True)
class Input:
    spec: str
    shape: tuple[int, ...]
    format: Format
    _read: Callable[[], HostArray]
    own_dtype: np.dtype[np.generic] | None = None  # the file's, unless a cast was asked for

    def load(self) -> Loaded:
        with naming_file(self.spec):
            # Making or casting an array goes through 32-bit words.
            require_memory(math.prod(self.shape) * (4 + self.format.itemsize), "loading it")
            original = self._read()
            array = _convert(original, self.format)
        return Loaded(array, original, self._overflow_warning(original, array))

    def _overflow_warning(self, original: HostArray, array: HostArray) -> str | None:
        if original.dtype == array.dtype or not self.format.is_float:
            return None
        overflowed = float(cast(np.inf, self.format))  # the largest value, if it has no inf or NaN
        with np.errstate(invalid="ignore"):
            if math.isfinite(overflowed):
                lost = np.count_nonzero(~(np.abs(original.astype(np.float64)) <= overflowed))
            else:
                lost = np.count_nonzero(np.isfinite(original) & ~np.isfinite(array))
        if not lost:
            return None
        into = {"nan": "NaN", "inf": "inf"}.get(str(overflowed), f"±{overflowed:g}")
        return (
            f"{self.spec}: the cast to {self.format} turns {lost:,} of {array.size:,} values into "
            f"{into}; scale the data down"
        )


def find_input(spec: str, position: int = 0, default: Format | None = None) -> Input:
    """The input that `spec` names. `position` seeds random data; `default` is `--dtype`."""
    with naming_file(spec):
        if (match := _RANDOM.fullmatch(spec)) and not os.path.isfile(spec):
            shape = checked_shape([int(size) for size in re.findall("[0-9]+", match[1])])
            if (match[2] or "").startswith("0.."):
                return Input(spec, shape, INT32, partial(_ids, shape, int(match[2][3:]), position))
            fmt = named_format(match[2]) if match[2] else default or BF16
            return Input(spec, shape, fmt, partial(_random, shape, fmt, position))
        stored, own = _find_stored(*_split_path(spec))
        wanted = own or default
        if stored.dtype == UNNAMED_BYTE:
            if wanted is None or wanted not in BYTE_FORMATS:
                first, second, *others = (f":{fmt}" for fmt in BYTE_FORMATS)
                endings = f"{first} or {second} (or {', '.join(others)})"
                raise Error(f"the file does not name its format; end the input with {endings}")
            stored = replace(stored, dtype=wanted.dtype)
        fmt, own_dtype = (wanted, None) if wanted else (format_of(stored.dtype), stored.dtype)
        return Input(spec, stored.shape, fmt, stored.read, own_dtype)


def random_ending(spec: str) -> str | None:
    """What follows the colon of a random input, such as `int32` or nothing. None for a file."""
    match = None if os.path.isfile(spec) else _RANDOM.fullmatch(spec)
    return match and (match[2] or "")


def named_format(name: str) -> Format:
    """The format that a user typed. Unlike `format_of`, it takes no `float64` to mean f32."""
    if len(name) > 1:
        with suppress(Error):
            return format_of(name.upper())  # our names ignore case, and NumPy's do not
    choices = suggest(name.lower(), [fmt.name for fmt in FORMATS])
    raise Error(f"the machine has no dtype {name!r}; {choices}")


@contextmanager
def naming_file(spec: str) -> Iterator[None]:
    name = spec if spec and spec.isprintable() else repr(spec)
    with prefixing_errors(name):
        try:
            yield
        except OSError as error:
            raise Error(f"cannot read it ({error.strerror or error})") from None


def _split_path(spec: str) -> tuple[Path, str]:
    """The file, and what follows it. Paths and keys may both hold colons."""
    parts = os.path.expanduser(spec).split(":")
    for count in range(len(parts), 0, -1):
        if os.path.exists(path := ":".join(parts[:count])):
            return Path(path), ":".join(parts[count:])
    if match := _UP_TO_SUFFIX.match(":".join(parts)):
        with suppress(FileNotFoundError):
            os.stat(match[0])  # raises any other reason why it is out of reach
        raise Error("no such file; check its path")
    raise Error("no such file; give a .npy, .npz or .safetensors file, or a shape like 1024x768")


def _find_stored(path: Path, rest: str) -> tuple[Stored, Format | None]:
    """The array and the dtype that `rest` names. A file's first bytes say what kind it is."""
    if not path.is_file():
        what = "a folder" if path.is_dir() else "a pipe or a device"
        raise Error(f"it is {what}; give a .npy, .npz or .safetensors file")
    with path.open("rb") as stream:
        start = stream.read(64)
    if not start:
        raise Error("the file is empty; save or download it again")
    if start.startswith(npy.MAGIC[: len(start)]):
        try:
            own = named_format(rest) if rest else None
        except Error as error:
            raise Error(f"a .npy file has no keys, and {error}") from None
        return npy.find_npy(path), own
    if start.startswith((b"PK\3\4", b"PK\5\6")):
        key, own = _choose_key(rest, npy.npz_keys(path))
        return npy.find_in_npz(path, key), own
    if start[4:9] == b"\0\0\0\0{":
        key, own = _choose_key(rest, safetensors.safetensors_keys(path))
        return safetensors.find_in_safetensors(path, key), own
    if path.suffix.lower() == ".json" and b"git-lfs" not in start:
        key, own = _choose_key(rest, list(shards := safetensors.shard_names(path)))
        return safetensors.find_in_shard(path, shards[key], key), own
    if b"version https://git-lfs" in start:
        raise Error("it is a Git LFS pointer, not the data; fetch that with `git lfs pull`")
    if re.match(rb"\x80[\2-\5]", start):
        raise Error("it is a pickle, which can run code; save the array with np.save")
    raise Error("it is not a .npy, .npz or .safetensors file; save the array with np.save")


def _choose_key(rest: str, keys: list[str]) -> tuple[str, Format | None]:
    """Read `rest` as `key`, `key:dtype` or, where there is one key, `dtype` or nothing."""
    if not keys:
        raise Error("the file holds no arrays; save or download it again")
    if rest in keys:
        return rest, None
    key, _, last = rest.rpartition(":")
    if key in keys:
        return key, named_format(last) if last else None
    own = None
    try:
        own = named_format(last)
    except Error:
        key = rest
    if key:
        raise Error(f"the file has no key {key!r}; {suggest(key, keys, most=4)}")
    if len(keys) > 1:
        raise Error(f"add :KEY after the file's name to pick an array; {suggest('', keys, most=4)}")
    return keys[0], own


def _random(shape: tuple[int, ...], fmt: Format, seed: int) -> HostArray:
    generator = np.random.default_rng(seed)
    if fmt.is_float:
        return cast(generator.standard_normal(shape, np.float32), fmt.dtype)
    if fmt is BOOL:
        return generator.integers(0, 2, shape, fmt.dtype)
    low, high = max(fmt.minimum, -128), min(fmt.maximum, 127 if fmt.is_signed else 255)
    drawn = generator.integers(low, high + 1, shape, np.int8 if fmt.bits == 4 else fmt.dtype)
    return drawn.astype(fmt.dtype, copy=False)


def _ids(shape: tuple[int, ...], last: int, seed: int) -> HostArray:
    return np.random.default_rng(seed).integers(last, size=shape, dtype=np.int32, endpoint=True)


def _convert(array: HostArray, fmt: Format) -> HostArray:
    """Round to a float format as the machine does; go to any other only if nothing is lost."""
    if array.dtype == fmt.dtype:
        return admit(array)
    with np.errstate(over="ignore", invalid="ignore"):
        if fmt.is_float:
            return cast(admit(array.astype(np.float32, copy=False)), fmt.dtype)
        values = array.astype(np.float64)
        converted = values.astype(fmt.dtype, order="C")
    if (changed := converted != values).any():
        low, high = (0, 1) if fmt is BOOL else (fmt.minimum, fmt.maximum)
        raise Error(
            f"{fmt} holds whole numbers from {low} to {high}, not "
            f"{values.flat[changed.argmax()]:.10g}; quantise the data first (scale, then round)"
        )
    return converted
