"""A baseline file: the cycles of each test on each chip, as JSON with a line for each test."""

import json
from collections.abc import Mapping
from pathlib import Path

from tpusim.errors import Error
from tpusim.io.outputs import atomic_write
from tpusim.io.text_files import read_text

FORMAT = 1
MAX_FILE_BYTES = 1 << 28

Cycles = dict[str, int]  # by test


def load(path: Path, chip: str) -> Cycles:
    chips = _read(path)
    if chip not in chips:
        raise Error(
            f"{path} has no cycles for {chip}, only for {', '.join(chips) or 'no chip'}; "
            f"add them with --tpusim-save={path}"
        )
    return chips[chip]


def save(path: Path, chip: str, cycles: Mapping[str, int]) -> None:
    """The file keeps what it has for other tests and other chips. A count of 0 removes a test."""
    chips = saved_so_far(path)
    chips[chip] = {test: n for test, n in {**chips.get(chip, {}), **cycles}.items() if n}
    text = json.dumps({"format": FORMAT, "tests": chips}, indent=2, sort_keys=True)
    with atomic_write(path, [path.suffix.lower()]) as stream:
        stream.write(f"{text}\n".encode())


def saved_so_far(path: Path) -> dict[str, Cycles]:
    """A file that holds anything else is refused, and so never overwritten."""
    return _read(path) if path.is_file() and path.stat().st_size else {}


def _read(path: Path) -> dict[str, Cycles]:
    text = read_text(path, MAX_FILE_BYTES)
    fix = "mend it, or remove it and write it anew with --tpusim-save"
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise Error(f"{path} is not JSON ({error}); {fix}") from None
    match document:
        case {"format": int(version)} if version > FORMAT:
            raise Error(f"{path} has format {version}, and this tpusim reads {FORMAT}; upgrade it")
        case {"format": int(), "tests": dict(chips)} if all(map(_is_cycles, chips.values())):
            return chips
    form = '{"format": 1, "tests": {CHIP: {TEST: a whole number above 0}}}'
    raise Error(f"{path} is not a baseline of cycles, which is {form}; {fix}")


def _is_cycles(tests: object) -> bool:
    return isinstance(tests, dict) and all(type(n) is int and n > 0 for n in tests.values())
