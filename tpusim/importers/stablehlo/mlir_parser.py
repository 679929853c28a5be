"""Parses a file's text to an MLIR module whose locations are the lines of that file."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tpusim.errors import Error
from tpusim.importers.stablehlo.mlir_bindings import ir, new_context
from tpusim.ir import Source

DEEPEST = 100  # brackets within brackets: MLIR's parser recurses, with no limit of its own

_TOKEN = re.compile(r'"(?:[^"\\\n]++|\\.)*+"|//.*|->|(?:#[\w.$-]++\s*=\s*)?\bloc\(|[(\[{<>}\])]')
_ESCAPES = re.compile(r"\\(?:\\|[89a-fA-F][0-9a-fA-F](?:\\[89a-fA-F][0-9a-fA-F])*+)")


@contextmanager
def parsed(text: str, path: Path) -> Iterator[ir.Module]:
    """The verified module, in which each operation's location is its line of `text`."""
    with new_context():
        try:
            module = ir.Module.parse(_without_locations(_with_readable_names(text), path))
        except ir.MLIRError as error:
            first = error.error_diagnostics[0]
            problem = " ".join(first.message.split())[:300]
            raise Error(
                f"{source_of(first.location, path)}: not valid StableHLO: {problem}"
            ) from None
        yield module


def source_of(location: ir.Location, path: Path) -> Source:
    found = re.search(r":(\d+):", str(location))
    return Source(str(path), int(found[1]) if found else 1)


def _with_readable_names(text: str) -> str:
    """Escaped bytes that are not UTF-8 become text: in a name, they can abort the bindings."""

    def readable(escapes: re.Match[str]) -> str:
        try:
            bytes.fromhex(escapes[0].replace("\\", "")).decode()
        except UnicodeDecodeError:
            return escapes[0].replace("\\", "\\\\")
        return escapes[0]

    return _ESCAPES.sub(readable, text)


def _without_locations(text: str, path: Path) -> str:
    """Drop each `loc(...)`, which would hide the line of the file, and keep every line's number."""
    kept, copied, depth, inside = [], 0, 0, None
    for token in _TOKEN.finditer(text):
        if text[token.start()] in '"/-':
            continue
        if text[token.end() - 1] in "([{<":
            if inside is None and token[0].endswith("loc("):
                inside, start = depth, token.start()
            if (depth := depth + 1) > DEEPEST:
                line = text.count("\n", 0, token.start()) + 1
                raise Error(f"{Source(str(path), line)}: brackets nest over {DEEPEST} deep")
        elif (depth := max(depth - 1, 0)) == inside:
            kept += [text[copied:start], "\n" * text.count("\n", start, token.end())]
            copied, inside = token.end(), None
    return "".join([*kept, text[copied:]])
