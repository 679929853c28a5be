"""jaxlib's MLIR bindings: a context with StableHLO's dialects, and bytecode as text.

A child process imports this module to read bytecode, so it imports little else.
"""

import subprocess
import sys
from pathlib import Path

from tpusim.errors import Error

try:
    from jaxlib.mlir import ir
    from jaxlib.mlir._mlir_libs import _jax_mlir_ext
    from jaxlib.mlir.dialects import chlo, sdy, stablehlo
except ImportError:
    raise Error("reading StableHLO needs JAX; run: pip install 'jax>=0.10.2'") from None

__all__ = ["chlo", "ir", "new_context", "sdy", "stablehlo", "text_of_bytecode"]

BYTECODE_SECONDS = 120

_CHILD = f"from {__name__} import _print_bytecode; _print_bytecode()"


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
    with new_context() as context:

        def stop(diagnostic: ir.Diagnostic) -> bool:
            problems.append(" ".join(diagnostic.message.split()))
            return True

        problems: list[str] = []
        context.attach_diagnostic_handler(stop)
        try:
            module = stablehlo.deserialize_portable_artifact(context, sys.stdin.buffer.read())
        except ValueError:
            sys.exit(problems[0] if problems else "the file is damaged")
        module.operation.print(file=sys.stdout.buffer, binary=True)


def new_context() -> ir.Context:
    context, registry = ir.Context(), ir.DialectRegistry()
    context.enable_multithreading(False)
    context.allow_unregistered_dialects = True  # so that we can name their operations
    _jax_mlir_ext.register_dialects(registry)
    context.append_dialect_registry(registry)
    for dialect in (stablehlo, chlo, sdy):
        dialect.register_dialect(context)
    return context
