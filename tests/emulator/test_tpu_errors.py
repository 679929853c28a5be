"""Code that was written to catch a TPU's errors catches the emulation's."""

import numpy as np
import pytest

import tpusim

jax = pytest.importorskip("jax")

from jax.experimental import pallas as pl  # noqa: E402

from tests.importers.jaxpr.test_tpu_limits import X, copy_in_two_kernels, flipping  # noqa: E402

WORDS = X.astype(np.int32)


def failure(function, x, **options):
    with tpusim.emulate(**options), pytest.raises(tpusim.Error) as caught:
        function(x)
    return caught.value


def test_running_out_of_vmem_is_jaxs_runtime_error():
    error = failure(flipping(4096), WORDS)
    assert isinstance(error, jax.errors.JaxRuntimeError)
    assert "RESOURCE_EXHAUSTED" in str(error) and "use smaller blocks" in str(error)


def test_a_block_that_jax_refuses_is_its_value_error():
    spec = pl.BlockSpec((6, 128), lambda i: (i, 0))
    error = failure(flipping(None, grid=3, in_specs=[spec], out_specs=spec), WORDS)
    assert isinstance(error, ValueError)
    assert "divisible by 8 and 128" in str(error) and "the hardware refuses" in str(error)


def test_with_strict_a_missing_rule_is_jaxs_error():
    def body(x_ref, out_ref):
        out_ref[...] = x_ref[...][::-1]

    error = failure(pl.pallas_call(body, jax.ShapeDtypeStruct(X.shape, X.dtype)), X, strict=True)
    assert isinstance(error, NotImplementedError)


def test_an_error_that_jaxs_lowering_lacks_has_no_other_type():
    def body(x_ref, out_ref):
        out_ref[...] = x_ref[pl.ds(pl.program_id(0) * 8 + len(X), len(X))]

    call = pl.pallas_call(body, jax.ShapeDtypeStruct(X.shape, X.dtype), grid=1)
    assert type(failure(call, X)) is tpusim.Error


def test_a_semaphore_passes_between_launches():
    with tpusim.emulate() as emulation:
        np.testing.assert_array_equal(jax.jit(copy_in_two_kernels)(X), X[8:])
    assert len(emulation.results) == 2


def test_an_unwritten_mask_comes_back_true():
    with tpusim.emulate():
        assert pl.pallas_call(lambda _: None, jax.ShapeDtypeStruct(X.shape, bool))().all()


@pytest.mark.parametrize("debug", [False, True])
def test_debug_prints_the_mosaic_module(debug, capsys):
    with tpusim.emulate():
        flipping(None, debug=debug)(WORDS)
    assert capsys.readouterr().out.count("The Mosaic module") == debug


def test_a_tpus_compiler_options_are_ignored():
    function = jax.jit(lambda x: x + 1, compiler_options={"xla_tpu_scoped_vmem_limit_kib": 1024})
    with tpusim.emulate():
        assert function(1) == 2
    with pytest.raises(jax.errors.JaxRuntimeError, match="No such compile option"):
        function(1)
