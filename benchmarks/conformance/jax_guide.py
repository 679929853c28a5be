"""The examples of JAX's guide to distributed Pallas, as they stand in a checkout.

Each example jits a kernel and then XLA's own collective, and calls both. Its cells are run with a
`jax.jit` that only records those two calls.
"""

import ast
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from unittest import mock

import jax

import tpusim
from benchmarks.conformance.workloads import Call, Inputs, Workload

_CELL = re.compile(r"^```\{code-cell\}.*?^---$.*?^---$(.*?)^```$", re.MULTILINE | re.DOTALL)
_EXAMPLES = "right permute", "all-gather", "all-reduce", "reduce-scatter", "nested reduce-scatter"
# The last example names a class that JAX has dropped, and adds to blocks that it never fetches.
_REPAIRS = {
    r"pltpu\.TPUMemorySpace": "pltpu",
    r"(?s)def inner_kernel\(.*?\+= input_ref\[\.\.\.\]": (
        "def inner_kernel(input_ref, before_ref, accum_ref):\n"
        "    accum_ref[...] = before_ref[...] + input_ref[...]"
    ),
    r"in_specs=\[inner_block_spec\]": "in_specs=[inner_block_spec] * 2",
    r"(x_ref\.at\[\w+_copy_device, \w+\],)(\s+hbm_scratch.*)": r"\1\2\2",
}


def workloads(checkout: Path) -> dict[str, Workload]:
    text = (checkout / "docs" / "pallas" / "tpu" / "distributed.md").read_text()
    return {name: partial(_example, text, at) for at, name in enumerate(_EXAMPLES)}


def _example(text: str, number: int, inputs: Inputs) -> Call:
    topology, rows = inputs.choose(("2x2", 256), ("2x2", 4096))
    for pattern, repair in {**_REPAIRS, r"= \(4096, 4096\)": f"= ({rows}, {rows})"}.items():
        text = re.sub(pattern, repair, text)
    calls, names, jit = [], {}, jax.jit

    def recording(function):
        return lambda x: calls.append((jit(function), x)) or jax.eval_shape(function, x)

    with tpusim.emulate(topology=topology), mock.patch.object(jax, "jit", recording):
        for statement in _statements(text):
            if len(calls) == 2 * (number + 1):
                break
            exec(compile(ast.Module([statement], []), "distributed.md", "exec"), names)
    (kernel, x), (reference, _) = calls[-2:]
    size = "{}×{} of f32".format(*x.shape)
    given = inputs.choose(x, jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding))
    # Some give the HBM that they use as scratch too.
    return Call(lambda x: jax.tree.leaves(kernel(x))[0], [given], reference, size, 1e-6, topology)


def _statements(text: str) -> Iterator[ast.stmt]:
    """All but those that report, which JAX refuses on a mesh with explicit axes."""
    for cell in _CELL.finditer(text):
        lines_above = "\n" * text.count("\n", 0, cell.start(1))
        for statement in ast.parse(lines_above + cell[1]).body:
            if not ast.unparse(statement).startswith(("print(", "difference = ")):
                yield statement
