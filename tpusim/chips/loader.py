"""Find a chip by name or path, read its file, and follow `extends`."""

import json
import os
import re
import tomllib
from functools import cache
from pathlib import Path

from tpusim.chips.model import Chip
from tpusim.chips.overrides import (
    KEYS,
    Figures,
    build,
    figures_of,
    lowercase_keys,
    parse,
    short_repr,
)
from tpusim.errors import Error, format_bytes, prefixing_errors, suggest

ChipLike = str | os.PathLike[str] | Chip

FORMAT = 1
MAX_FILE_BYTES = 1 << 20
MAX_CHAIN_FILES = 32

_PRESETS = Path(__file__).with_name("presets")


def chip(name_or_path: ChipLike, **overrides: object) -> Chip:
    """A preset, the chip in a TOML file, or a `Chip`, with any of its fields overridden."""
    if isinstance(name_or_path, Chip):
        base = name_or_path
    elif isinstance(name_or_path, str | os.PathLike):
        base = _load(_locate(name_or_path, Path()))
    else:
        raise Error(
            f"the chip is {short_repr(name_or_path)}; give a Chip, the path of a TOML file, "
            f"or one of {', '.join(preset_names())}"
        )
    if not overrides:
        return base
    with prefixing_errors(f"chip {base.name}"):
        return build(figures_of(base), parse(overrides, "an override"))


@cache
def preset_names() -> tuple[str, ...]:
    """The names of the chips that come with tpusim, oldest first."""
    names = (path.stem for path in _PRESETS.glob("[!_]*.toml"))
    return tuple(sorted(names, key=lambda name: name.removeprefix("v")))


@cache
def _preset(name: str) -> Chip:
    return _load(_PRESETS / f"{name}.toml")


@cache
def _defaults() -> Figures:
    return parse(_read(_PRESETS / "_defaults.toml"), "the default")


def _locate(written: str | os.PathLike[str], folder: Path) -> str | Path:
    """The preset's name or the file's path that the user means."""
    text = os.fsdecode(written)
    name = text.strip().lower()
    if isinstance(written, str) and name in preset_names():
        return name
    path = folder / os.path.expanduser(text)
    is_file = os.path.isfile(path)
    # A Path may hold a name too: that is how command lines pass either.
    if name in preset_names() and not is_file:
        return name
    if is_file:
        return path
    if name.endswith(".toml") or os.path.dirname(text):
        raise Error(f"there is no chip file {str(path)!r}; check the path")
    raise Error(
        f"unknown chip {short_repr(text)}; {suggest(name, preset_names())}, "
        "or give the path of a TOML file"
    )


def _load(place: str | Path, children: tuple[Path, ...] = ()) -> Chip:
    """The chip of a preset or a file. `children` holds the files that extend it."""
    if isinstance(place, str):
        return _preset(place)
    origin = f"chip file {str(place)!r}"
    chain = (*children, place.resolve())
    with prefixing_errors(origin):
        settings = _read(place)
        parent = _parent(settings.pop("extends"), chain) if "extends" in settings else None
    inherited = _defaults() if parent is None else figures_of(_load(parent, chain))
    with prefixing_errors(origin):
        return build(inherited, parse({"name": place.stem} | settings, place.name))


def _parent(extends: object, chain: tuple[Path, ...]) -> str | Path:
    """What the last file of `chain` extends."""
    if not isinstance(extends, str):
        raise Error(f'extends is {short_repr(extends)}; name one preset or file, such as "v5e"')
    parent = _locate(extends, chain[-1].parent)
    if isinstance(parent, Path) and parent.resolve() in chain:
        circle = " -> ".join(repr(path.name) for path in (*chain, parent))
        raise Error(f"extends goes in a circle ({circle}); end it at a preset")
    if len(chain) > MAX_CHAIN_FILES:
        raise Error(f"over {MAX_CHAIN_FILES} files extend one another; merge some")
    return parent


def _read(path: Path) -> dict[str, object]:
    """The settings in a file whose format we know."""
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise Error(f"it cannot be read ({error.strerror}); check its permissions") from None
    if len(raw) > MAX_FILE_BYTES:
        raise Error(
            f"it is over {format_bytes(MAX_FILE_BYTES)}, the most for a chip; check the path"
        )
    table = _parse_toml(_decode(raw))
    # Before the keys: a newer format may have some that we don't know.
    _check_format(next((table[key] for key in table if key.lower() == "format"), FORMAT))
    settings = lowercase_keys(table, (*KEYS, "extends", "format"))
    settings.pop("format", None)
    return settings


def _decode(raw: bytes) -> str:
    """TOML is Unicode, as JSON is. Every run reads a preset, so this needs no slow import."""
    try:
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise Error(f"line {line} is not UTF-8 text; save the file as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _parse_toml(text: str) -> dict[str, object]:
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        if "\xa0" in text:  # text pasted from a web page has no-break spaces
            return _parse_toml(text.replace("\xa0", " "))
        place = re.search(r"\(at line (\d+), column \d+\)$", str(error))
        line = short_repr(text.split("\n")[int(place[1]) - 1].strip()) if place else "it"
        raise Error(
            f"not valid TOML: {error}; correct {line}, with text in quotes and numbers bare"
        ) from None


def _check_format(version: object) -> None:
    if type(version) is int and version > FORMAT:
        raise Error(
            f"it has format {short_repr(version)} and this tpusim reads {FORMAT}; upgrade tpusim"
        )
    if version != FORMAT or isinstance(version, bool):
        raise Error(f"format is {short_repr(version)}; write format = {FORMAT}")
