"""Pallas kernels that run here and that a TPU refuses. JAX's own lowering is the oracle."""

import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import tpusim
from tests.importers.jax_reference import IS_OLDEST_JAX, core_mesh
from tpusim import PortabilityWarning

jax = pytest.importorskip("jax")
jnp, lax = jax.numpy, jax.lax

from jax.experimental import pallas as pl  # noqa: E402
from jax.experimental.pallas import tpu as pltpu  # noqa: E402

from tpusim.importers.jaxpr import tpu_lowering  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::tpusim.PortabilityWarning")

X = np.ones((128, 128), np.float32)
LINES = Path(__file__).read_text().splitlines()


def ints(x):
    return x.astype(jnp.int32)


def halves(x):
    return x.astype(jnp.bfloat16)


# Each function of a block, and what its warning must say.
REFUSED = {
    "asin": (lambda x: jnp.arcsin(x), "no rule for a"),
    "cosh": (lambda x: jnp.cosh(x), "no rule for cosh"),
    "flip": (lambda x: x[::-1], "no rule for rev"),
    "product": (lambda x: x.prod(0, keepdims=True), "no rule for reduce_prod"),
    "expm1": (lambda x: jnp.expm1(x), "no rule for expm1"),
    "cbrt": (lambda x: jnp.cbrt(x), "no rule for cbrt"),
    "sinh": (lambda x: jnp.sinh(x), "no rule for sinh"),
    "erfc": (lambda x: lax.erfc(x), "no rule for erfc"),
    "atan": (lambda x: jnp.arctan(x), "no rule for atan"),
    "reduce_precision": (lambda x: lax.reduce_precision(x, 8, 7), "no rule for reduce_precision"),
    "barrier": (lambda x: lax.optimization_barrier(x), "no rule for optimization_barrier"),
    "bf16_accumulator": (lambda x: halves(x) @ halves(x), "pass preferred_element_type"),
    "high_precision": (lambda x: jnp.dot(x, x, precision="high"), "default precision, or"),
    "two_precisions": (lambda x: lax.dot(x, x, precision=("default", "highest")), "Per-operand"),
    "integer_argmax": (lambda x: ints(x).argmax(0, keepdims=True), "this argmax"),
    "unsigned_max": (lambda x: x.astype(jnp.uint32).max(0, keepdims=True), "a signed type"),
    "int8_sum": (lambda x: lax.reduce_sum(x.astype(jnp.int8), (0,)), "Reductions over int8"),
    "three_way_select": (lambda x: lax.select_n(ints(x), x, x, -x), "<= 2 arguments"),
    "bf16_scalar": (lambda x: x + halves(x)[0, 0], "32-bit element types"),
    "bf16_reciprocal": (lambda x: pl.reciprocal(halves(x)), "Only float32"),
    "narrower_bitcast": (lambda x: lax.bitcast_convert_type(x, jnp.int8), "use pltpu.bitcast"),
    "float_iota": (lambda x: lax.broadcasted_iota(x.dtype, x.shape, 0), "tpu.iota"),
    "scan": (lambda x: lax.scan(lambda c, r: (c + r, None), x[0], x[:2], unroll=2)[0], "this scan"),
    "print_two_blocks": (lambda x: pl.debug_print("{} {}", x, x) or x, "a single vector"),
    "accuracy": (lambda x: lax.exp(x, accuracy=lax.AccuracyMode.HIGHEST), "accuracy"),
    "in_a_loop": (lambda x: lax.fori_loop(0, 2, lambda _, x: x[::-1], x), "no rule for rev"),
}
# A later JAX lowers these.
LIFTED = "reduce_precision bf16_accumulator high_precision three_way_select bf16_reciprocal"


def applying(function, **keywords):
    def body(x_ref, out_ref):
        out_ref[...] = function(x_ref[...])

    def program(x):
        return pl.pallas_call(body, jax.eval_shape(function, x), **keywords)(x)

    return program


def said(function, *arrays, **options):
    """The warnings of tracing and compiling."""
    with warnings.catch_warnings(record=True, action="always") as shown:
        tpusim.compile(tpusim.from_jax(function), *arrays, **options)
    return [str(each.message) for each in shown if each.category is PortabilityWarning]


def cited_line(warning):
    name, number, _ = warning.split(":", 2)
    assert name == Path(__file__).name
    return LINES[int(number) - 1]


@pytest.mark.parametrize("name", REFUSED)
def test_what_jax_refuses_draws_a_warning_with_its_line(name):
    function, words = REFUSED[name]
    if not IS_OLDEST_JAX and name in LIFTED.split():
        assert not said(applying(function), X)
        return
    (warning,) = said(applying(function), X)
    assert words in warning and f'"{name}"' in cited_line(warning)


def copy(x_ref, out_ref):
    out_ref[...] = x_ref[...]


@pytest.mark.parametrize(
    ("x", "spec", "words"),
    [
        (X, pl.BlockSpec((64, 128), lambda i: (i, 0), pipeline_mode=pl.Buffered(3)), "Buffered(2)"),
        (np.ones(768, np.float32), pl.BlockSpec((384,), lambda i: i), "rank 1 block shapes"),
        (np.ones(256, jnp.bfloat16), pl.BlockSpec((128,), lambda i: i), "rank 1 block shapes"),
    ],
)
def test_a_refused_block_cites_the_call(x, spec, words):
    call = pl.pallas_call(copy, x, grid=2, in_specs=[spec], out_specs=spec)
    (warning,) = said(lambda x: call(x), x)
    assert words in warning and "call(x)" in cited_line(warning)


def test_a_scalar_store_to_vmem_draws_one_warning_that_points_to_smem():
    def total(x_ref, out_ref):
        out_ref[0, 0] = x_ref[...].sum()

    call = partial(pl.pallas_call, total, jax.ShapeDtypeStruct((1, 1), "float32"))
    (warning,) = said(call(), X)
    assert "SMEM" in warning and "out_ref[0, 0] =" in cited_line(warning)
    assert not said(call(out_specs=pl.BlockSpec(memory_space=pltpu.SMEM)), X)


@pytest.mark.parametrize("interpret", [True, pltpu.InterpretParams()])
def test_a_kernel_for_the_interpreter_is_asked_about_too(interpret, capsys):
    (warning,) = said(applying(lambda x: x[::-1], interpret=interpret, debug=True), X)
    assert "no rule for rev" in warning and not capsys.readouterr().out


def test_a_kernel_on_a_mesh_is_asked_about_too():
    def program(x):
        @pl.kernel(
            out_type=x,
            mesh=core_mesh("core", num_cores=1),
            scratch_types=[pltpu.VMEM(x.shape, x.dtype)],
        )
        def flip(x_ref, out_ref, held):
            pltpu.sync_copy(x_ref, held)
            held[...] = held[...][::-1]
            pltpu.sync_copy(held, out_ref)

        return flip(x)

    (warning,) = said(program, X)
    assert "held[...][::-1]" in cited_line(warning)


def test_emulate_lists_them_and_is_strict_on_request():
    program = applying(lambda x: x[::-1])
    with tpusim.emulate("v6e") as session:
        program(X).block_until_ready()
    assert ["no rule for rev" in x for x in session.results[0].warnings] == [True]
    with pytest.raises(tpusim.Error, match="no rule for rev"), tpusim.emulate(strict=True):
        program(X).block_until_ready()


def test_a_jitted_kernel_is_lowered_once_and_warned_of_in_each_run(monkeypatch):
    asked, lower = [], tpu_lowering._lower
    monkeypatch.setattr(tpu_lowering, "_lower", lambda launch: lower(asked.append(1) or launch))
    program = tpusim.from_jax(jax.jit(applying(lambda x: x[::-1])))
    first = tpusim.run(program, X).warnings
    assert asked and len(first) == 1
    asked.clear()
    assert tpusim.run(program, X).warnings == first and not asked


@pytest.mark.parametrize("last", [jnp.tanh, jnp.expm1])
def test_an_unrolled_kernel_is_lowered_without_its_repeats(monkeypatch, last):
    def unrolled(x):
        for _ in range(100):
            x = x * x + 1
        return last(x)

    asked, lower = [], tpu_lowering._lower
    monkeypatch.setattr(
        tpu_lowering, "_lower", lambda launch: lower(asked.append(launch) or launch)
    )
    found = said(applying(unrolled), X[:8])
    assert len(asked[0].params["jaxpr"].eqns) < 10
    assert (len(asked), len(found)) == ((1, 0) if last is jnp.tanh else (2, 1))


@pytest.mark.parametrize("chip", ["v1", "v3", "v5p", "v7", tpusim.chip("v5e", mxu_size=64)])
def test_a_plain_kernel_draws_none_on_any_chip(chip):
    assert not said(applying(jnp.tanh), np.ones(128, np.float32), chip=chip)
    assert len(said(applying(jnp.expm1), X, chip=chip)) == 1


@pytest.mark.parametrize("is_hinted", [False, True])
def test_a_packed_row_at_a_run_time_index(is_hinted):
    """pytorch/helion#3429."""

    def put(where_ref, x_ref, out_ref):
        row = pl.multiple_of(where_ref[0] + 8, 8) if is_hinted else where_ref[0]
        out_ref[...] = jnp.zeros_like(out_ref)
        out_ref[:, row, :] = jnp.maximum(x_ref[...], 0)

    specs = [pl.BlockSpec(memory_space=pltpu.SMEM), pl.BlockSpec()]
    call = pl.pallas_call(put, jax.ShapeDtypeStruct((64, 16, 32), jnp.bfloat16), in_specs=specs)
    found = said(call, np.int32([0]), np.ones((64, 32), jnp.bfloat16), chip="v7")
    assert ["E2003" in x and "[:, row, :]" in cited_line(x) for x in found] == [True] * (
        1 - is_hinted
    )


def test_a_mask_made_into_a_column():
    """jax-ml/jax#37370."""
    (warning,) = said(applying(lambda x: x * (jnp.arange(128) < 11)[:, None]), X, chip="v7")
    assert "cannot reshape a mask" in warning
    assert not said(applying(lambda x: x * (jnp.arange(128)[:, None] < 11)), X)
    assert not said(applying(lambda x: x * (x > 0).any(1, keepdims=True)), X)


def test_an_int8_product_on_v4():
    """jax-ml/jax#37367."""
    product = applying(lambda x: jnp.dot(x, x, preferred_element_type=jnp.int32))
    (warning,) = said(product, X.astype(np.int8), chip="v4")
    assert "E2001" in warning
    assert not said(product, X.astype(np.int8), chip="v5e")
