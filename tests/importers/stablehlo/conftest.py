"""Programs run on the graph's evaluator and, among the slow tests, on the machine as well."""

import numpy as np
import pytest

import tpusim
from tpusim.importers.program_files import load
from tpusim.ir.builder import literal, recording
from tpusim.ir.evaluator import evaluate
from tpusim.trace.context import setting
from tpusim.trace.promotion import CAPTURE
from tpusim.trace.tracer import Array

jax = pytest.importorskip("jax")


def as_list(results):
    return list(results) if isinstance(results, tuple) else [results]


def evaluated(program, *arrays):
    with recording(program.input_types, in_kernel=False) as region, setting(CAPTURE, literal):
        region.results = tuple(x.value for x in as_list(program(*map(Array, region.parameters))))
    return evaluate(region, arrays)


def simulated(program, *arrays):
    return as_list(tpusim.run(program, *arrays, precision="highest").output)


@pytest.fixture(scope="session")
def evaluator():
    return evaluated


@pytest.fixture(
    scope="session", params=[evaluated, pytest.param(simulated, marks=pytest.mark.slow)]
)
def runner(request):
    return request.param


@pytest.fixture(scope="session")
def loaded(tmp_path_factory):
    """The program of some text or bytes, from a file called model.mlir."""
    path = tmp_path_factory.mktemp("programs") / "model.mlir"

    def from_content(content):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load(path)

    return from_content


def interpreted(text, *arrays):
    """By StableHLO's reference interpreter, which jaxlib ships."""
    from jax.interpreters.mlir import make_ir_context
    from jaxlib.mlir import ir
    from jaxlib.mlir.dialects import stablehlo

    with make_ir_context(), ir.Location.unknown():
        inputs = [ir.DenseElementsAttr.get(np.array(array, order="C")) for array in arrays]
        return [np.array(x) for x in stablehlo.eval_module(ir.Module.parse(text), inputs)]


def assert_same(ours, theirs, tolerance=0):
    assert [(x.shape, x.dtype) for x in ours] == [(x.shape, x.dtype) for x in theirs]
    for pair in zip(ours, theirs, strict=True):
        wide = (np.asarray(x).astype(np.float64) for x in pair)
        np.testing.assert_allclose(*wide, rtol=tolerance, atol=tolerance)


@pytest.fixture(scope="session")
def meets_the_specification(loaded, runner):
    """Holds text, or a function as JAX lowers it, against the reference interpreter."""

    def compare(program, *arrays, tolerance=0):
        if not isinstance(program, str):
            program = jax.jit(program, keep_unused=True).lower(*arrays).as_text()
        assert_same(runner(loaded(program), *arrays), interpreted(program, *arrays), tolerance)

    return compare


@pytest.fixture(scope="session")
def matches_jax(loaded, runner):
    """Holds a function, as JAX lowers it for a TPU, against JAX on the CPU."""

    def compare(function, *arrays, tolerance=0):
        jitted = jax.jit(function, keep_unused=True)
        text = jitted.trace(*arrays).lower(lowering_platforms=("tpu",)).as_text(debug_info=True)
        assert_same(runner(loaded(text), *arrays), jax.tree.leaves(jitted(*arrays)), tolerance)

    return compare
