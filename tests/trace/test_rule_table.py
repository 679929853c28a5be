"""The table of rules is whole however the tracer is reached."""

import subprocess
import sys

ENTRY_MODULES = "trace.tracer trace.graph_tracer trace.rule_table trace.numpy.dots trace.views"
ENTRY_MODULES += " trace.hlo nn lang"

# Numba is slow to import, so one interpreter serves all, and forgets the tracer after each.
TRACE_AFTER_EACH = """
import importlib, sys
import numpy as np

for entry in sys.argv[1:]:
    importlib.import_module(f"tpusim.{entry}")
    from tpusim.ir.builder import recording
    from tpusim.ir.types import Shape
    from tpusim.trace.tracer import Array

    for in_kernel in (False, True):
        with recording([Shape((8, 8), "f32")], in_kernel=in_kernel) as region:
            x = Array(*region.parameters)
            np.exp(x.T @ x).sum(0, keepdims=True)
        print(*(op.opcode for op in region.ops))
    for name in [*sys.modules]:
        if name.startswith(("tpusim.trace", "tpusim.nn", "tpusim.lang")):
            del sys.modules[name]
"""


def test_tracing_works_whichever_module_is_imported_first():
    entries = ENTRY_MODULES.split()
    command = [sys.executable, "-c", TRACE_AFTER_EACH, *entries]
    run = subprocess.run(command, capture_output=True, text=True)
    expected = ["transpose dot_general exp reduce", "transpose dot exp reduce"]
    assert run.stdout.splitlines() == expected * len(entries), run.stderr
