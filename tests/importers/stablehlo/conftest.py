"""Programs run on the graph's evaluator and, among the slow tests, on the machine as well."""

import numpy as np
import pytest

import tpusim
from tests import graphs
from tests.importers.jax_reference import run_by_jax, stablehlo_for_tpu
from tpusim.importers.program_files import load

jax = pytest.importorskip("jax")


def evaluated(program, *arrays):
    return graphs.listed(graphs.evaluated(program, *arrays))


def simulated(program, *arrays):
    return graphs.listed(tpusim.run(program, *arrays, precision="highest").output)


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
    """Compares text, or a function as JAX lowers it, with the reference interpreter."""

    def compare(program, *arrays, tolerance=0):
        if not isinstance(program, str):
            program = jax.jit(program, keep_unused=True).lower(*arrays).as_text()
        assert_same(runner(loaded(program), *arrays), interpreted(program, *arrays), tolerance)

    return compare


@pytest.fixture(scope="session")
def matches_jax(loaded, runner):
    """Compares a function, as JAX lowers it for a TPU, with JAX on the CPU."""

    def compare(function, *arrays, tolerance=0):
        program = loaded(stablehlo_for_tpu(function, *arrays))
        assert_same(runner(program, *arrays), run_by_jax(function, *arrays), tolerance)

    return compare
