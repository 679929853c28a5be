"""The ways that Pallas launches a kernel, against NumPy, on both engines."""

from functools import partial

import numpy as np
import pytest

import tpusim
from tests.graphs import normal
from tests.importers.jax_reference import core_mesh
from tests.strategies import assert_engines_agree
from tpusim.importers.jaxpr import from_jax

jax = pytest.importorskip("jax")
jnp, lax, P = jax.numpy, jax.lax, jax.P

from jax.experimental import pallas as pl  # noqa: E402
from jax.experimental.pallas import tpu as pltpu  # noqa: E402

X = normal(32, 128)
BLOCKS = X.reshape(4, 8, 128)
IN_HBM, IN_SMEM = (pl.BlockSpec(memory_space=space) for space in (pl.ANY, pltpu.SMEM))
ROWS = pl.BlockSpec((8, 128), lambda i, *_: (i, 0))


def output(function, *arrays, **options):
    return assert_engines_agree(from_jax(function), *arrays, **options).output


def mean_of_first(steps, x):
    def body(x_ref, out_ref):
        @pl.when(pl.program_id(0) == 0)
        def _():
            out_ref[...] = jnp.zeros_like(out_ref)

        out_ref[...] += x_ref[...] / pl.num_programs(0)

    return pl.pallas_call(body, x[:8], grid=(steps,), in_specs=[ROWS])(x)


@pytest.mark.parametrize(
    "function",
    [
        jax.vmap(mean_of_first),
        lambda steps, x: lax.scan(lambda _, pair: (None, mean_of_first(*pair)), None, (steps, x))[
            1
        ],
    ],
)
def test_each_launch_has_its_own_grid(function):
    found = output(function, np.array([4, 2], np.int32), np.stack([X, -X]))
    np.testing.assert_allclose(found, [BLOCKS.mean(0), -BLOCKS[:2].mean(0)], atol=1e-6)


def test_vmap_adds_a_parallel_axis_to_a_dynamic_grid():
    found = output(jax.vmap(mean_of_first, (None, 0)), 2, np.stack([X, -X]), chip="v4")
    np.testing.assert_allclose(found, [BLOCKS[:2].mean(0), -BLOCKS[:2].mean(0)], atol=1e-6)


@pytest.mark.filterwarnings("ignore::tpusim.PortabilityWarning")
def test_blocks_of_keys():
    def body(key_ref, out_ref):
        out_ref[...] = jnp.full(out_ref.shape, jax.random.bits(key_ref[...]), np.float32)

    def function(seed):
        spec = pl.BlockSpec((None, None), lambda i: (i, 0), memory_space=pltpu.SMEM)
        keys = jax.random.split(jax.random.key(seed), 4)[:, None]
        return pl.pallas_call(body, X, grid=4, in_specs=[spec], out_specs=ROWS)(keys)

    bits = jax.vmap(jax.random.bits)(jax.random.split(jax.random.key(3), 4))
    np.testing.assert_array_equal(output(function, 3)[::8, 0], bits.astype(np.float32))


def test_a_kernel_makes_its_own_refs():
    def body(x_ref, out_ref):
        doubled = jax.empty_ref(jax.ShapeDtypeStruct(X.shape, X.dtype), memory_space=pltpu.VMEM)
        count = jax.new_ref(1.0, memory_space=pltpu.SMEM)
        doubled[...] = 2 * x_ref[...]
        count[...] += 1
        out_ref[...] = doubled[...] + jax.freeze(count)

    with pytest.warns(tpusim.PortabilityWarning, match="new_ref"):
        np.testing.assert_array_equal(output(pl.pallas_call(body, X), X), 2 * X + 2)


def add_core_index(x_ref, out_ref):
    """Each core takes its share of the rows."""

    @pl.core_map(mesh := core_mesh("core"))
    def _():
        size, core = len(X) // mesh.shape["core"], lax.axis_index("core")

        @partial(pl.run_scoped, rows_ref=pltpu.VMEM((size, 128), X.dtype))
        def _(rows_ref):
            pltpu.sync_copy(x_ref.at[pl.ds(core * size, size)], rows_ref)
            rows_ref[...] += core + 1
            pltpu.sync_copy(rows_ref, out_ref.at[pl.ds(core * size, size)])


def with_run_state(x):
    return pl.run_state(lambda refs: add_core_index(*refs))((x, jnp.zeros_like(x)))[1]


def with_new_refs(x):
    x_ref, out_ref = jax.new_ref(x - 8), pl.empty_ref_like(jax.ShapeDtypeStruct.like(x))
    x_ref[...] = x
    add_core_index(x_ref, out_ref)
    return jax.freeze(out_ref)


def in_a_loop(x):
    @jax.jit
    def step(_, x):
        add_core_index(jax.new_ref(x), out_ref := jax.empty_ref(jax.ShapeDtypeStruct.like(x)))
        return out_ref[...]

    return lax.while_loop(lambda c: c[0] < 1, lambda c: (c[0] + 1, step(*c)), (0, x))[1]


@pytest.mark.parametrize(("chip", "cores"), [("v5e", 1), ("v5p", 2)])
@pytest.mark.parametrize("function", [with_run_state, with_new_refs, in_a_loop])
def test_a_core_map_runs_on_each_core(function, chip, cores):
    result = assert_engines_agree(from_jax(function), X, chip=chip)
    added = np.repeat(np.arange(1, cores + 1, dtype=np.float32), len(X) // cores)[:, None]
    np.testing.assert_array_equal(result.output, X + added)
    assert max(len(replay.spans) for replay, _ in result._runs) == cores


@pytest.mark.parametrize("space", [pltpu.VMEM, pltpu.SMEM])
def test_a_core_map_updates_a_ref_on_the_chip_with_a_scalar_that_it_captures(space):
    def function(x, amount):
        x_ref = jax.new_ref(x, memory_space=space)
        at = (0, 1) if space == pltpu.SMEM else (pl.ds(0, 1), pl.ds(1, 1))

        @pl.core_map(core_mesh("core"))
        def _():
            # JAX 0.10 itself drops the update if the body captures the ref before the scalar.
            x_ref[at] = 2 * amount + x_ref[at]

        return x_ref[...]

    expected = X.copy()
    expected[0, 1] += 6
    np.testing.assert_array_equal(output(function, X, 3.0), expected)


def test_a_dynamic_grid_keeps_state_in_a_prefetched_scalar():
    def body(count_ref, out_ref):
        count_ref[0] *= 2
        out_ref[0] = count_ref[0]

    def function(count):
        spec = pltpu.PrefetchScalarGridSpec(1, (count[0],), [], IN_SMEM)
        return pl.pallas_call(body, count, grid_spec=spec)(count) + count

    assert output(function, np.array([3], np.int32)) == 3 * 2**3 + 3


def test_a_mesh_with_too_many_cores_draws_a_warning():
    def body(x_ref, out_ref):
        half = pl.ds(16 * lax.axis_index("core"), 16)
        pltpu.sync_copy(x_ref.at[half], out_ref.at[half])

    kernel = pl.kernel(body, out_type=X, mesh=core_mesh("core", num_cores=2))
    with pytest.warns(tpusim.PortabilityWarning, match="the mesh has 2 cores and the run has 1"):
        np.testing.assert_array_equal(output(kernel, X), X)


def test_shard_map_on_one_device():
    def body(x_ref, out_ref):
        out_ref[...] = 2 * x_ref[...] + lax.axis_index("x")

    def shard(x):
        doubled = lax.psum(pl.pallas_call(body, x)(x), "x") + lax.axis_index("x")
        gathered = lax.all_gather(lax.ppermute(x, "x", [(0, 0)]), "x")
        columns = jax.vmap(lambda row: lax.pmax(row, ("x", "rows")), axis_name="rows")(x)
        scattered = lax.psum_scatter(gathered, "x") + lax.ppermute(x, "x", [])
        return doubled, gathered, columns, scattered, with_run_state(x)

    mesh = jax.sharding.Mesh(jax.devices()[:1], "x")
    function = jax.shard_map(shard, mesh=mesh, in_specs=P("x"), out_specs=P("x"), check_vma=False)
    expected = 2 * X, X[None], np.broadcast_to(X.max(0), X.shape), X, X + 1
    for found, wanted in zip(output(function, X), expected, strict=True):
        np.testing.assert_array_equal(found, wanted, strict=True)

    summed = jax.shard_map(
        lambda x: lax.psum(x + 1, "x"), mesh=mesh, in_specs=P("x"), out_specs=P()
    )
    np.testing.assert_array_equal(output(summed, X), X + 1)


def test_shard_map_on_several_devices_is_refused():
    mesh = jax.sharding.AbstractMesh((2,), ("x",), (jax.sharding.AxisType.Auto,))
    function = jax.shard_map(lambda x: x + 1, mesh=mesh, in_specs=P("x"), out_specs=P("x"))
    with pytest.raises(tpusim.Error, match="this shard_map is over 2 devices"):
        tpusim.run(from_jax(function), X)


@pytest.mark.parametrize("chip", ["v5e", "v5p"])
def test_both_forms_of_emit_pipeline(chip):
    def kernel(count_ref, x_ref, _, out_ref):
        count = count_ref[0]

        def body(x_block, out_block):
            @pl.when(count > 0)
            def _():
                out_block[...] = x_block[...] + (10 * pl.num_programs(1) + pl.program_id(1))

        pltpu.emit_pipeline(
            body,
            grid=(2, count),
            in_specs=[pl.BlockSpec((None, 8, 128), lambda i, j: (i, count - 1 - j, 0))],
            out_specs=[pl.BlockSpec((None, 8, 128), lambda i, j: (i, j, 0))],
            core_axis=0,
            dimension_semantics=(pltpu.PARALLEL, pltpu.ARBITRARY),
        )(x_ref, out_ref)

    def function(count, x):
        return pl.pallas_call(
            lambda *refs: kernel(*refs),  # so that JAX traces it afresh
            x,
            grid=jax.devices()[0].num_cores,
            in_specs=[IN_SMEM, IN_HBM, IN_HBM],
            out_specs=IN_HBM,
            input_output_aliases={2: 0},
            compiler_params=pltpu.CompilerParams(dimension_semantics=["parallel"]),
        )(count, x, jnp.zeros_like(x))

    x, expected = np.stack([BLOCKS, -BLOCKS]), np.zeros((2, *BLOCKS.shape), np.float32)
    expected[:, :3] = x[:, 2::-1] + np.float32([30, 31, 32])[:, None, None]
    arrays, results = (np.array([3], np.int32), x.reshape(2, *X.shape)), []
    for is_primitive in (False, True):
        with jax._src.config.use_emit_pipeline_primitive(is_primitive):
            results.append(assert_engines_agree(from_jax(function), *arrays, chip=chip))
        np.testing.assert_array_equal(results[-1].output.reshape(x.shape), expected)
    assert results[0].traffic == results[1].traffic
