"""Under `emulate`, a kernel in a `shard_map` is one launch on a slice."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tpusim
from tests.importers.jax_reference import core_mesh

jax = pytest.importorskip("jax")
jnp, lax = jax.numpy, jax.lax

from jax.experimental import mesh_utils  # noqa: E402
from jax.experimental import pallas as pl  # noqa: E402
from jax.experimental.pallas import tpu as pltpu  # noqa: E402

from tests.distributed_pallas import (  # noqa: E402
    blocks,
    deadlocked,
    like,
    mesh_of,
    plus_index,
    racing,
    sharded,
    shift,
)

slow = pytest.mark.slow

X = blocks(4)
INDICES = np.repeat(np.arange(4, dtype=np.float32), 8)[:, None]


def rolled(x, steps=1):
    return np.roll(x, 8 * steps, axis=0)


def double(x):
    def body(x_ref, out_ref):
        out_ref[...] = 2 * x_ref[...]

    return pl.pallas_call(body, like(x))(x)


@pytest.mark.parametrize("engine", ["fast", pytest.param("stepped", marks=slow)])
def test_a_launch_is_one_result_with_the_cycles_that_run_gives(engine):
    function = jax.jit(sharded(shift, x=4))
    with tpusim.emulate(engine=engine) as emulation:
        np.testing.assert_array_equal(function(X), rolled(X))
    (result,) = emulation.results
    assert result.cycles == tpusim.run(tpusim.from_jax(function), X, topology="2x2").cycles
    np.testing.assert_array_equal(np.concatenate([x for (x,) in result.output]), rolled(X))


@jax.custom_vjp
def differentiable(x):
    return shift(x)


differentiable.defvjp(
    lambda x: (shift(x), None), lambda _, g: (shift(g, lambda: (lax.axis_index("x") + 3) % 4),)
)


def thrice(x):
    return lax.scan(lambda x, _: (shift(x), None), x, length=3)[0]


def until_home(x):
    """The trip count depends on the values, and is the same on every device."""
    return lax.while_loop(lambda y: (y != x).any(), shift, shift(x))


def only_on_odd_devices(x):
    return lax.psum(lax.cond(lax.axis_index("x") % 2, plus_index, jnp.negative, x), "x")


def as_often_as_the_index(x):
    return lax.fori_loop(0, lax.axis_index("x"), lambda _, x: double(x), x)


def with_state_on_one_device(x):
    def fill(refs):
        @pl.core_map(core_mesh("core"))
        def _():
            pltpu.sync_copy(*refs)

    pair = x, jnp.zeros_like(x)
    return lax.cond(lax.axis_index("x") == 2, pl.run_state(fill), lambda _: (x, x), pair)[1]


def on_four(function, **options):
    return lambda x: sharded(function, x=4, **options)(x)


def case(name, function, expected, launches, *marks):
    return pytest.param(function, expected, launches, id=name, marks=marks)


ODD = np.tile(np.where(INDICES % 2, X + INDICES, -X).reshape(4, 8, -1).sum(0), (4, 1))
GRADIENT = jax.grad(lambda x: (on_four(differentiable)(x) ** 2).sum())


@pytest.mark.parametrize(
    ("function", "expected", "launches"),
    [
        case("local", jax.jit(on_four(plus_index)), X + INDICES, 1),
        case("scan", jax.jit(on_four(thrice)), rolled(X, 3), 3),
        case("cond", jax.jit(on_four(only_on_odd_devices)), ODD, 1),
        case("eager", on_four(lambda x: shift(x + 1)), rolled(X + 1), 1, slow),
        case("typed", jax.jit(on_four(shift, check_vma=True)), rolled(X), 1, slow),
        case("grad", jax.jit(GRADIENT), 2 * X, 2, slow),
        case("while", jax.jit(on_four(until_home)), X, 4, slow),
        case("trips", jax.jit(on_four(as_often_as_the_index)), X * 2**INDICES, 3, slow),
        case("state", jax.jit(on_four(with_state_on_one_device)), X, 1, slow),
        case("two", jax.jit(on_four(lambda x: shift(x) - shift(-x))), 2 * rolled(X), 2, slow),
        case("unused", jax.jit(on_four(lambda x: (double(x), x)[1])), X, 0, slow),
        case("vmap", lambda x: jax.vmap(on_four(plus_index))(x[None])[0], X + INDICES, 1, slow),
        case("pmap", lambda x: jax.pmap(shift, "x")(x.reshape(4, 8, -1)), rolled(X), 1, slow),
        case("nameless", lambda x: jax.pmap(double)(x.reshape(4, 8, -1)), 2 * X, 1, slow),
    ],
)
def test_transformations(function, expected, launches):
    with tpusim.emulate() as emulation:
        found = function(jnp.array(X))
        assert len(emulation.results) == launches  # without waiting for `found`
    np.testing.assert_array_equal(np.reshape(found, X.shape), expected)


def in_a_branch(x):
    return lax.cond(lax.axis_index("x") < 3, shift, jnp.negative, x)


def in_an_uneven_loop(x):
    return lax.fori_loop(0, lax.axis_index("x"), lambda _, x: shift(x), x)


def beside_collectives(x):
    return lax.psum(racing(x), "x") + lax.ppermute(x, "x", [(0, 1), (1, 0)])


def in_a_loop_that_would_not_end(x):
    def past_the_end(x_ref, out_ref):
        out_ref[...] = jnp.broadcast_to(x_ref[pl.ds(3 * lax.axis_index("x"), 1)], x.shape)

    return lax.while_loop(lambda x: x.sum() > -1, pl.pallas_call(past_the_end, like(x)), x)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (deadlocked, r"distributed_pallas.py:\d+"),
        pytest.param(beside_collectives, r"distributed_pallas.py:\d+", marks=slow),
        pytest.param(in_a_branch, r"test_slices.py:\d+: devices 0 and 3 go different", marks=slow),
        pytest.param(in_an_uneven_loop, "devices 0 and 1 go different ways", marks=slow),
        pytest.param(in_a_loop_that_would_not_end, r"test_slices.py:\d+", marks=slow),
    ],
)
def test_a_fault_is_raised_as_itself_at_each_call(function, message, capfd):
    jitted = jax.jit(sharded(function, x=4))
    with tpusim.emulate():
        for _ in range(2):
            with pytest.raises(tpusim.Error, match=message) as raised:
                jitted(X)
            assert raised.value.__context__ is None
        jax.effects_barrier()
    assert capfd.readouterr().err == ""


@slow
@pytest.mark.parametrize("is_partly_manual", [False, True])
def test_a_kernel_that_xla_would_have_to_partition_warns(is_partly_manual):
    mesh, function = mesh_of(x=2, y=2), double
    if is_partly_manual:
        specs = dict(in_specs=jax.P("x"), out_specs=jax.P("x"))
        function = jax.shard_map(double, mesh=mesh, axis_names={"x"}, check_vma=False, **specs)
    sharding = jax.NamedSharding(mesh, jax.P(("x", "y")))
    with (
        tpusim.emulate() as emulation,
        pytest.warns(tpusim.PortabilityWarning, match=r"test_slices.py:\d+: .*cannot partition"),
    ):
        np.testing.assert_array_equal(jax.jit(function, in_shardings=sharding)(X), 2 * X)
    assert len(emulation.results) == 1


def test_the_devices_are_the_slices_chips():
    with tpusim.emulate("v6e", topology="2x2"):
        assert jax.device_count() == jax.local_device_count() == 4
        assert [x.coords for x in jax.devices()] == [[0, 0, 0], [1, 0, 0], [0, 1, 0], [1, 1, 0]]
        assert mesh_utils.create_device_mesh((2, 2)).ravel().tolist() == jax.devices()
        with pytest.raises(tpusim.Error, match="the mesh has 8 devices and the 2x2 slice has 4"):
            jax.jit(sharded(shift, x=8))(blocks(8))
    with tpusim.emulate("v5p"):
        assert jax.devices()[-1].coords == [1, 1, 1]


@slow
def test_the_topology_sets_the_distances():
    cycles = {}
    for topology in ("2x2", "1x4", "2x4", "1x8"):
        with tpusim.emulate(topology=topology) as emulation:
            jax.jit(sharded(shift, x=4))(X)
        cycles[topology] = emulation.cycles
    assert cycles["2x2"] == cycles["2x4"] < cycles["1x4"] == cycles["1x8"]


@pytest.mark.parametrize(
    ("topology", "message"), [("4x4", "set JAX_NUM_CPU_DEVICES=16"), ("8x8x8", "at most 256")]
)
def test_too_few_devices(topology, message):
    jax.devices()
    chip = "v5e" if topology == "4x4" else "v4"
    with pytest.raises(tpusim.Error, match=message), tpusim.emulate(chip, topology=topology):
        pass


SIXTEEN = """
import jax, numpy as np, tpusim
from tests.distributed_pallas import blocks, sharded, shift

with tpusim.emulate(topology="4x4") as emulation:
    x = blocks(16 * 64)
    found = jax.jit(sharded(lambda x: shift(shift(x)) - shift(-x), x=jax.device_count()))(x)
np.testing.assert_array_equal(found, np.roll(x, 1024, 0) + np.roll(x, 512, 0))
assert len(emulation.results) == 3
"""


@slow
def test_a_topology_gives_a_new_process_its_devices():
    environment = {name: x for name, x in os.environ.items() if name != "JAX_NUM_CPU_DEVICES"}
    root = Path(__file__).parents[2]
    subprocess.run([sys.executable, "-c", SIXTEEN], check=True, cwd=root, env=environment)
