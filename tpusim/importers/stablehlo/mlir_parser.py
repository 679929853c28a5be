"""From a file's text or bytecode to MLIR's own module, through jaxlib's bindings."""

import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tpusim.errors import Error
from tpusim.ir.graph import Source

try:
    from jaxlib.mlir import ir
    from jaxlib.mlir._mlir_libs import _jax_mlir_ext
    from jaxlib.mlir.dialects import chlo, sdy, stablehlo
except ImportError:
    raise Error("reading StableHLO needs JAX; run: pip install 'jax==0.10.*'") from None

__all__ = ["ir", "parsed", "source_of", "stablehlo", "text_of_bytecode"]

DEEPEST = 100  # brackets within brackets: MLIR's parser recurses, with no limit of its own
BYTECODE_SECONDS = 120

_TOKEN = re.compile(r'"(?:[^"\\\n]++|\\.)*+"|//.*|->|(?:#[\w.$-]++\s*=\s*)?\bloc\(|[(\[{<>}\])]')
_ESCAPES = re.compile(r"\\(?:\\|[89a-fA-F][0-9a-fA-F](?:\\[89a-fA-F][0-9a-fA-F])*+)")
_CHILD = "from tpusim.importers.stablehlo.mlir_parser import _print_bytecode; _print_bytecode()"


@contextmanager
def parsed(text: str, path: Path) -> Iterator[Any]:
    """The verified module, in which each operation's location is its line of `text`."""
    with _context():
        try:
            module = ir.Module.parse(_without_locations(_with_readable_names(text), path))
        except ir.MLIRError as error:
            first = error.error_diagnostics[0]
            problem = " ".join(first.message.split())[:300]
            raise Error(
                f"{source_of(first.location, path)}: not valid StableHLO: {problem}"
            ) from None
        yield module


def source_of(location: Any, path: Path) -> Source:
    found = re.search(r":(\d+):", str(location))
    return Source(str(path), int(found[1]) if found else 1)


def text_of_bytecode(bytecode: bytes, path: Path) -> str:
    """Another process converts it, because MLIR's reader can crash on a damaged file."""
    command = [sys.executable, "-P", "-c", _CHILD]
    try:
        done = subprocess.run(
            command, input=bytecode, capture_output=True, timeout=BYTECODE_SECONDS
        )
    except subprocess.TimeoutExpired:
        problem = f"it took over {BYTECODE_SECONDS} s"
    else:
        if done.returncode == 0:
            return done.stdout.decode(errors="replace")
        lines = done.stderr.decode(errors="replace").splitlines()
        problem = lines[-1][:300] if lines and done.returncode == 1 else "the file is damaged"
    raise Error(f"{path}: cannot read the bytecode ({problem}); export it again, or as text")


def _print_bytecode() -> None:
    """A portable artifact holds versioned operations, which come back as StableHLO's."""
    with _context() as context:

        def stop(diagnostic: Any) -> bool:
            problems.append(" ".join(diagnostic.message.split()))
            return True

        problems: list[str] = []
        context.attach_diagnostic_handler(stop)
        try:
            module = stablehlo.deserialize_portable_artifact(context, sys.stdin.buffer.read())
        except ValueError:
            sys.exit(problems[0] if problems else "the file is damaged")
        module.operation.print(file=sys.stdout.buffer, binary=True)


def _context() -> Any:
    context, registry = ir.Context(), ir.DialectRegistry()
    context.enable_multithreading(False)
    context.allow_unregistered_dialects = True  # so that we can name their operations
    _jax_mlir_ext.register_dialects(registry)
    context.append_dialect_registry(registry)
    for dialect in (stablehlo, chlo, sdy):
        dialect.register_dialect(context)
    return context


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
