"""Saving a program's outputs, whole or not at all, in a form that reads back bit for bit."""

import os
import shutil
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np

from tpusim.errors import Error
from tpusim.io.npy import write_npy, write_npz
from tpusim.io.safetensors import write_safetensors
from tpusim.numerics.formats import HostArray

_WRITERS = {".npy": write_npy, ".npz": write_npz, ".safetensors": write_safetensors}


def require_writable(path: Path, suffixes: Collection[str] = _WRITERS) -> None:
    """Refuse a destination before the work is done, rather than after it."""
    with _temporary_beside(path, suffixes) as (_, temporary):
        temporary.touch(exist_ok=False)


def save_outputs(path: Path, output: object) -> None:
    """Save one array as `output`, a tuple's as `output0`, `output1`, ..., and a dict's by its keys.

    The names of nested ones are joined with dots, as in `grads.0`.
    """
    arrays: dict[str, HostArray] = {}
    with atomic_write(path, _WRITERS) as stream:
        for name, array in _named(output):
            if name in arrays:
                raise Error(f"two outputs would be named {name!r}; rename one")
            arrays[name] = array
        _WRITERS[path.suffix.lower()](stream, arrays)


def _named(tree: object, *path: str) -> Iterator[tuple[str, HostArray]]:
    if isinstance(tree, Mapping):
        for key, branch in tree.items():
            yield from _named(branch, *path, str(key))
    elif isinstance(tree, Sequence):
        for index, branch in enumerate(tree):
            yield from _named(branch, *path, str(index) if path else f"output{index}")
    elif tree is not None:
        yield ".".join(path) or "output", np.asarray(tree)


@contextmanager
def atomic_write(path: Path, suffixes: Collection[str]) -> Iterator[BinaryIO]:
    """A stream that replaces `path` only if all goes well. Its name must end in a given suffix."""
    with _temporary_beside(path, suffixes) as (target, temporary):
        with temporary.open("xb") as stream:
            yield stream
        if target.exists():
            shutil.copymode(target, temporary)
        temporary.replace(target)


@contextmanager
def _temporary_beside(path: Path, suffixes: Collection[str]) -> Iterator[tuple[Path, Path]]:
    """The file that `path` leads to, and a name beside it that is gone afterwards."""
    target = Path(os.path.realpath(os.path.expanduser(path)))
    try:
        if target.exists() and not target.is_file():
            raise Error("it is a folder or a device; name a file")
        if path.suffix.lower() not in suffixes:
            choices = " or ".join(", ".join(suffixes).rsplit(", ", 1))
            raise Error(f"end its name with {choices}")
        if not target.parent.is_dir():
            raise Error(f"there is no folder {path.parent}; make it first")
        if target.exists() and not os.access(target, os.W_OK):
            raise Error("it is read-only; choose another name")
        temporary = target.with_name(f".tpusim-{os.urandom(8).hex()}.part")
        try:
            yield target, temporary
        finally:
            temporary.unlink(missing_ok=True)
    except Error as error:
        raise Error(f"cannot write {path}: {error}") from None
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror or error}") from None
