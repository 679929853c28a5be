"""Unchanged JAX code launches its Pallas kernels on the simulator."""

import threading
import warnings
from functools import partial
from unittest import mock

import numpy as np
import pytest

import tpusim
from tests.graphs import normal
from tests.importers.jax_reference import core_mesh

jax = pytest.importorskip("jax")
jnp = jax.numpy

from jax.experimental import pallas as pl  # noqa: E402
from jax.experimental.pallas import tpu as pltpu  # noqa: E402

from tpusim.emulator import launcher  # noqa: E402
from tpusim.emulator.emulate import emulating  # noqa: E402
from tpusim.runtime.options import check_options  # noqa: E402

X = normal(8, 128)


def like(x):
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


def double(x, **keywords):
    def body(x_ref, out_ref):
        out_ref[...] = x_ref[...] * 2

    return pl.pallas_call(body, like(x), **keywords)(x)


def row(x, index):
    def body(index_ref, x_ref, out_ref):
        out_ref[...] = x_ref[pl.ds(index_ref[0], 1)]

    specs = [pl.BlockSpec(memory_space=space) for space in (pltpu.SMEM, pltpu.VMEM)]
    return pl.pallas_call(body, like(x[:1]), in_specs=specs)(jnp.int32([index]), x)


@pytest.mark.parametrize("engine", ["fast", "stepped"])
def test_a_launch_gives_the_result_that_run_gives(engine):
    with tpusim.emulate("v6e", engine=engine) as emulation:
        np.testing.assert_array_equal(double(X), 2 * X)
    (result,) = emulation.results
    assert (result.chip.name, result.engine) == ("v6e", engine)
    assert emulation.cycles == tpusim.run(tpusim.from_jax(double), X, chip="v6e").cycles
    assert result.profile and result.to_dict()["cycles"] == emulation.cycles


@jax.custom_vjp
def differentiable(x):
    return double(x)


differentiable.defvjp(lambda x: (double(x), None), lambda _, g: (double(g),))


@pytest.mark.parametrize(
    ("function", "expected", "launches"),
    [
        (jax.jit(lambda x: double(double(x) + 1)), 4 * X + 2, 2),
        (jax.jit(jax.grad(lambda x: (differentiable(x) ** 2).sum())), 8 * X, 2),
        (lambda x: jax.vmap(double)(jnp.stack([x, -x]))[1], -2 * X, 1),
        (lambda x: jax.lax.scan(lambda x, _: (double(x), None), x, length=3)[0], 8 * X, 3),
        (lambda x: jax.lax.cond(x[0, 0] > 99, double, jnp.negative, x), -X, 0),
        (jax.jit(lambda x: (double(x), x)[1]), X, 0),
        (partial(double, interpret=True), 2 * X, 1),
        (partial(double, interpret=pltpu.InterpretParams()), 2 * X, 1),
        (jax.jit(partial(double, input_output_aliases={0: 0}), donate_argnums=0), 2 * X, 1),
    ],
    ids=["jit", "grad", "vmap", "scan", "cond", "unused", "interpret", "params", "donated"],
)
def test_transformations(function, expected, launches):
    with tpusim.emulate() as emulation:
        found = function(jnp.array(X))
        assert len(emulation.results) == launches  # without waiting for `found`
    np.testing.assert_allclose(found, expected, rtol=1e-6)


def test_an_aliased_input_that_is_not_donated_keeps_its_values():
    x = jnp.array(X)
    with tpusim.emulate():
        double(x, input_output_aliases={0: 0})
    np.testing.assert_array_equal(x, X)


def halves(x):
    """Each core of a `core_map` adds its number to its half."""
    x_ref = jax.new_ref(x)

    @pl.core_map(core_mesh("core"))
    def _():
        @partial(pl.run_scoped, block=pltpu.VMEM((8, 128), x.dtype))
        def _(block):
            core = jax.lax.axis_index("core")
            pltpu.sync_copy(x_ref.at[core], block)
            block[...] += core.astype(x.dtype)
            pltpu.sync_copy(block, x_ref.at[core])

    return x_ref[...]


@pytest.mark.parametrize("is_sharded", [False, True])
def test_core_map_alone_and_in_shard_map(is_sharded):
    function, spec = halves, jax.P("device")
    with tpusim.emulate("v5p") as emulation:
        if is_sharded:
            mesh = jax.make_mesh((1,), ("device",), (jax.sharding.AxisType.Auto,))
            function = jax.shard_map(
                halves, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False
            )
        found = jax.jit(function)(np.stack([X, X]))
    np.testing.assert_array_equal(found, [X, X + 1])
    assert [result.cores for result in emulation.results] == [2]


def test_a_kernel_may_ask_for_its_place_on_a_mesh_of_one_device():
    def body(out_ref):
        out_ref[...] = jnp.full(X.shape, jax.lax.axis_index("device") + 5, np.float32)

    mesh = jax.sharding.Mesh(jax.devices()[:1], "device")
    kernel = pl.pallas_call(body, like(X))
    function = jax.shard_map(kernel, mesh=mesh, in_specs=(), out_specs=jax.P(), check_vma=False)
    with tpusim.emulate():
        np.testing.assert_array_equal(jax.jit(function)(), 5)


def test_a_jitted_function_follows_the_innermost_context():
    function = jax.jit(lambda x: double(x) + pltpu.get_tpu_info().generation)
    with tpusim.emulate("v5e") as outer:
        found = [function(X)]
        with tpusim.emulate("v6e") as inner:
            found.append(function(X))
        found.append(function(X))
    with tpusim.emulate("v5e") as later:
        found.append(function(X))
    np.testing.assert_allclose(found, [2 * X + n for n in (5, 6, 5, 5)])
    chips = [[result.chip.name for result in x.results] for x in (outer, inner, later)]
    assert chips == [["v5e", "v5e"], ["v6e"], ["v5e"]]


def test_jax_is_as_it_was_outside():
    function, interpreted = jax.jit(double), jax.jit(partial(double, interpret=True))
    interpreted(X)
    with pytest.raises(KeyError), tpusim.emulate() as emulation:
        function(X), interpreted(X)
        raise KeyError
    np.testing.assert_array_equal(interpreted(X), 2 * X)
    with pytest.raises(ValueError, match="interpret mode"):
        function(X)
    assert len(emulation.results) == 2
    assert (jax.default_backend(), jax.devices()[0].device_kind) == ("cpu", "cpu")
    assert not pltpu.is_tpu_device() and not hasattr(jax.devices()[0], "num_cores")


def test_other_threads_launch_kernels_too():
    with tpusim.emulate() as emulation:
        thread = threading.Thread(target=double, args=[X])
        thread.start(), thread.join()
    assert len(emulation.results) == 1


def test_a_kernel_is_compiled_once_for_many_launches():
    function = jax.jit(lambda x: jax.lax.fori_loop(0, 4, lambda _, x: double(x), x))
    with (
        mock.patch.object(launcher, "compile_for", wraps=launcher.compile_for) as compile_for,
        tpusim.emulate() as emulation,
    ):
        function(function(X))
    assert (compile_for.call_count, len(emulation.results)) == (1, 8)


def test_a_fault_in_a_later_call_is_raised_as_itself_and_once(capfd):
    function = jax.jit(row)
    with tpusim.emulate() as emulation:
        for index in range(3):
            np.testing.assert_array_equal(function(X, index)[0], X[index])
        with pytest.raises(tpusim.Error, match=r"^\S*test_emulate.py:\d+: ") as raised:
            function(X, 8)
        assert "XLA" not in str(raised.value) and raised.value.__context__ is None
        jax.effects_barrier()
        np.testing.assert_array_equal(function(X, 7)[0], X[7])
    assert len(emulation.results) == 4
    assert capfd.readouterr().err == ""


def test_an_output_that_is_partly_written_is_silent_and_a_use_of_garbage_warns():
    def top(x_ref, out_ref):
        out_ref[:4] = x_ref[:4]

    def forgetful(x_ref, out_ref, total_ref):
        out_ref[...] = total_ref[...] + x_ref[...]

    with tpusim.emulate() as emulation:
        found = pl.pallas_call(top, like(X))(X)
        with pytest.warns(tpusim.PortabilityWarning, match=r"test_emulate.py:\d+: "):
            pl.pallas_call(forgetful, like(X), scratch_shapes=[pltpu.VMEM(X.shape, X.dtype)])(X)
    np.testing.assert_array_equal(found, np.where(np.arange(8)[:, None] < 4, X, np.nan))
    assert [bool(result.warnings) for result in emulation.results] == [False, True]


def test_a_race_on_a_kernels_only_output_warns():
    def last(x_ref, out_ref):
        out_ref[...] = x_ref[...]

    call = pl.pallas_call(
        last,
        like(X),
        grid=2,
        in_specs=[pl.BlockSpec(X.shape, lambda i: (i, 0))],
        compiler_params=pltpu.CompilerParams(dimension_semantics=["parallel"]),
    )
    with tpusim.emulate("v5p"), pytest.warns(tpusim.PortabilityWarning, match="there is a race"):
        assert np.isnan(call(np.concatenate([X, -X]))).all()


def test_an_error_in_a_call_that_jax_rewrote_cites_the_users_line():
    def copy(x_ref, out_ref):
        out_ref[...] = x_ref[...]

    with tpusim.emulate(), pytest.raises(tpusim.Error, match=r"^test_emulate.py:\d+: .*refuses"):
        jax.vmap(pl.pallas_call(copy, like(X)), 2)(np.stack([X, X], 2))


def test_what_is_unsupported_is_raised_as_itself():
    def body(x_ref, out_ref):
        out_ref[...] = jnp.fft.fft(x_ref[...]).real

    with tpusim.emulate(), pytest.raises(tpusim.Error, match=r"test_emulate.py:\d+: .*fft"):
        pl.pallas_call(body, like(X))(X)


def test_a_kernel_with_no_results_runs_for_its_effects(capsys):
    def body(n_ref):
        pl.debug_print("n is {}", n_ref[0])

    specs, effects = [pl.BlockSpec(memory_space=pltpu.SMEM)], {"has_side_effects": True}
    call = pl.pallas_call(body, (), in_specs=specs, compiler_params=pltpu.CompilerParams(**effects))
    with tpusim.emulate() as emulation:
        jax.jit(call)(np.int32([7]))
    assert len(emulation.results) == 1 and str(emulation.results[0])
    assert "n is 7" in capsys.readouterr().out


@pytest.mark.parametrize("dtype", ["int4", "uint4", "float4_e2m1fn", "float16", "uint32", "bool"])
def test_operands_and_results_keep_their_types(dtype):
    def body(x_ref, out_ref):
        out_ref[...] = x_ref[...]

    x = (np.arange(64 * 128).reshape(64, 128) % 13 - 6).astype(jnp.dtype(dtype))
    with tpusim.emulate(), warnings.catch_warnings(action="ignore"):
        found = pl.pallas_call(body, like(x))(x)
    assert found.dtype == x.dtype
    np.testing.assert_array_equal(np.float64(found), np.float64(x))


def test_a_key_is_an_operand():
    def body(key_ref, out_ref):
        out_ref[...] = jax.random.uniform(key_ref[...], X.shape)

    key = jax.random.key(3)
    with tpusim.emulate():
        found = pl.pallas_call(body, like(X))(key)
    np.testing.assert_array_equal(found, jax.random.uniform(key, X.shape))


def test_only_tests_get_a_tpus_precision_outside_kernels():
    exact, rounded = (np.float64(x) @ np.float64(x).T for x in (X, X.astype(jnp.bfloat16)))
    with tpusim.emulate():
        np.testing.assert_allclose(jnp.dot(X, X.T), exact, atol=1e-4)
    with emulating(check_options(), rounds_dots=True):
        np.testing.assert_allclose(jnp.dot(X, X.T), rounded, atol=1e-4)
        np.testing.assert_allclose(jnp.dot(X, X.T, precision="highest"), exact, atol=1e-4)
        np.testing.assert_allclose(jnp.dot(X, X[0]), exact[0], atol=1e-4)


def test_run_and_the_interpreter_are_not_launches():
    with tpusim.emulate("v6e") as emulation:
        np.testing.assert_array_equal(tpusim.from_jax(double)(X), 2 * X)
        assert tpusim.run(tpusim.from_jax(double), X).chip.name == "v5e"
    assert not emulation.results


@pytest.mark.parametrize("options", [{"chip": "v9"}, {"engin": "fast"}, {"cores": 2}])
def test_a_bad_option_is_refused_at_once(options):
    with pytest.raises(tpusim.Error):
        tpusim.emulate(**options)
