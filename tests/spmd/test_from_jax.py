"""JAX's `shard_map`, collectives and shardings, against JAX itself on eight devices."""

from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest

import tpusim
from tests.graphs import evaluated, graph_of
from tests.spmd import lockstep
from tests.spmd.jax_programs import (
    EXPLICIT,
    GRID,
    PROGRAMS,
    TILED,
    XY,
    AxisType,
    P,
    W,
    X,
    assert_same,
    constrain,
    jax,
    jnp,
    lax,
    mapped,
    matmul,
    names,
    on,
    put,
    ring,
)
from tpusim.importers.jaxpr.weights import stand_in
from tpusim.ir import ops
from tpusim.trace.arguments import flat_program

QUICK = "psum in groups", "all_gather tiled", "psum_scatter", "all_to_all in place", "ppermute"
QUICK += "scan", "jit", "three meshes", "partly manual", "unreduced"


@pytest.mark.parametrize("name", names(*QUICK))
def test_values_match_jax(name):
    fn, *args = PROGRAMS[name]
    assert_same(lockstep.run(tpusim.from_jax(fn), *args), jax.jit(fn)(*args))


@pytest.mark.slow
@pytest.mark.parametrize("name", PROGRAMS)
def test_values_match_jax_on_the_machine(name):
    fn, *args = PROGRAMS[name]
    result = tpusim.run(tpusim.from_jax(fn), *args, topology="2x4", precision="highest")
    assert_same(result.output, jax.jit(fn)(*args))


def run(fn, *args, **options):
    return lockstep.run(tpusim.from_jax(fn), *args, **options)


def collectives(fn, *args):
    return lockstep.collectives(tpusim.from_jax(fn), *args)


def test_pbroadcast():
    """JAX runs it on GPUs alone."""
    found = run(mapped(lambda x: lax.pbroadcast(x, "x", 2)), X)
    assert_same(found, np.tile(X[16:24], (4, 1)))


def test_ragged_all_to_all():
    """The example in JAX's documentation, which it cannot run on a CPU."""
    columns = np.int32([[0, 1, 0, 1], [1, 2, 1, 1], [0, 0, 1, 2], [1, 1, 2, 1]])
    fn = mapped(partial(lax.ragged_all_to_all, axis_name="y"), P("y"), P("y"))
    found = run(fn, np.int32([1, 2, 2, 3, 4, 0]), np.full(8, 9, np.int32), *columns)
    assert found.tolist() == [1, 3, 9, 9, 2, 2, 4, 9]


def test_an_abstract_mesh_needs_no_devices():
    mesh = jax.sharding.AbstractMesh((4, 16), XY, (AxisType.Auto,) * 2)
    found = run(mapped(matmul, (TILED, P("y")), P("x"), mesh), X, W, chips=64)
    assert_same(found, X @ W)


def test_ppermute_takes_its_axes_in_any_order():
    fn = mapped(lambda x: lax.ppermute(x, ("y", "x"), ring(8)))
    with getattr(jax._src.config, "raise_on_ppermute_sort_diff", nullcontext)(False):
        assert_same(run(fn, X), jax.jit(fn)(X))


def test_a_shard_map_on_explicit_axes_takes_arrays_with_no_sharding():
    fn = jax.jit(lambda x, w: mapped(matmul, (TILED, P("y")), P("x"), EXPLICIT)(x + 1, w))
    assert_same(run(fn, X, W), (X + 1) @ W)
    assert_same(tpusim.from_jax(fn)(X, W), (X + 1) @ W)
    with pytest.raises(tpusim.Error, match="does not match the specs of the input"):
        run(fn, put(X, "y", mesh=EXPLICIT), W)
    with pytest.raises(ValueError, match="does not match the specs of the input"):
        mapped(jnp.negative, mesh=EXPLICIT)(X)  # JAX itself is as it was


@pytest.mark.slow
def test_a_jitted_function_that_updates_a_model_keeps_its_shardings():
    nnx = pytest.importorskip("flax.nnx")
    layer = nnx.Linear(16, 16, rngs=nnx.Rngs(0))

    def update(x):
        layer.kernel[...] -= x.T @ x
        return x

    placed = jax.jit(lambda x: layer(x), in_shardings=on("x"), out_shardings=on(*XY))
    assert lockstep.partitioned(tpusim.from_jax(placed), X)[0].out_specs == [(("x",), ("y",))]
    layer.kernel[...] = put(W, "x")
    found = lockstep.partitioned(tpusim.from_jax(update), put(X, "x"))[0].region.walk()
    assert [op.opcode for op in found if isinstance(op, ops.Collective)] == ["reduce_scatter"]


def test_a_sharded_weight_is_quantised():
    program = tpusim.quantize(tpusim.from_jax(jnp.dot), weights="int8")
    args = put(X, "x"), put(W, None, "y")
    partition = lockstep.partitioned(program, *args)[0]
    (dot,) = (op for op in partition.region.ops if isinstance(op, ops.DotGeneral))
    assert any(isinstance(op, ops.Offline) for op in partition.region.ops)
    assert dot.result.type.shape == (8, 8) and not lockstep.collectives(program, *args)
    assert_same(lockstep.run(program, *args), program(X, W))


def test_a_mesh_that_is_set_is_used():
    def doubled(x):
        return lax.with_sharding_constraint(x * 2, P("y"))

    with jax.set_mesh(GRID):
        partition = lockstep.partitioned(tpusim.from_jax(doubled), X)[0]
    assert partition.in_specs == partition.out_specs == [(("y",), ())]


@pytest.mark.slow
@pytest.mark.parametrize("is_abstract", [False, True])
def test_each_chip_holds_its_part_of_a_model(is_abstract):
    nnx = pytest.importorskip("flax.nnx")

    def make():
        first = nnx.with_partitioning(nnx.initializers.normal(), (None, "y"))
        second = nnx.with_partitioning(nnx.initializers.normal(), ("y", None))
        layer = partial(nnx.Linear, 16, 16, use_bias=False, rngs=nnx.Rngs(0))
        return nnx.Sequential(layer(kernel_init=first), nnx.relu, layer(kernel_init=second))

    with jax.set_mesh(GRID):
        model = nnx.eval_shape(make) if is_abstract else make()
    partition = lockstep.partitioned(tpusim.from_jax(model), put(X, "x"))[0]
    assert [spec for _, spec in partition.weights] == [((), ("y",)), (("y",), ())]
    assert collectives(model, put(X, "x")) == {"all_reduce y": 1}
    if not is_abstract:
        assert_same(run(model, put(X, "x")), model(X))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("matmul", {"all_reduce y": 1}),
        ("scan", {"all_reduce y": 1}),
        ("a loop", {"all_gather y": 1}),
        ("axes change places", {"permute x+y": 1}),
        ("a cache that is sharded by position", {"all_reduce y": 1}),
        ("a cache that is sharded by batch", {}),
        ("unconstrained", {}),
        ("psum alone", {}),
    ],
)
def test_it_takes_the_collectives_that_it_needs(name, expected):
    assert collectives(*PROGRAMS[name]) == expected


def test_shardings_flow_back_from_the_results():
    program = tpusim.from_jax(jax.jit(lambda x, w: jnp.tanh(x @ w), out_shardings=on(*XY)))
    assert lockstep.partitioned(program, X, W)[0].in_specs == [(("x",), ()), ((), ("y",))]


@pytest.mark.parametrize("name", ["jit", "placed arguments", "a placed constant", "reshard"])
def test_without_a_slice_shardings_only_place_data(name):
    fn, *args = PROGRAMS[name]
    program, leaves = flat_program(tpusim.from_jax(fn), args)
    assert_same(evaluated(program, *leaves), jax.jit(fn)(*args))


@pytest.mark.parametrize("name", ["psum", "inferred in_specs", "pmap"])
def test_without_a_slice_a_shard_map_asks_for_one(name):
    fn, *args = PROGRAMS[name]
    with pytest.raises(tpusim.Error, match=r'^[^\n]*is over 8 devices.*topology="2x4"$'):
        tpusim.run(tpusim.from_jax(fn), *args)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_mesh_of_one_device_is_for_one_chip(kind):
    """As `jax.devices()` makes it by default. Every chip of a slice would do all of the work."""
    mesh = jax.make_mesh((1,), ("x",), axis_types=(kind,))
    placed, jitted = put(X, "x", mesh=mesh), jax.jit(jnp.negative, in_shardings=on("x", mesh=mesh))
    by_hand = mapped(jnp.negative, P("x"), P("x"), mesh)
    for fn, x in [(jnp.negative, placed), (jitted, X), (by_hand, X)]:
        with pytest.raises(tpusim.Error, match=r"one device.*JAX_NUM_CPU_DEVICES=8"):
            run(fn, x)
        assert_same(run(fn, x, chips=1), -X)
        program, leaves = flat_program(tpusim.from_jax(fn), [x])
        assert_same(evaluated(program, *leaves), -X)


def test_a_sum_over_chips_is_whole_before_a_division_by_zero():
    found = run(lambda x, count: x.sum(0) / count, put(X, "x"), np.float32(0))
    with np.errstate(all="ignore"):
        assert_same(found, X.sum(0) / 0)


def test_without_a_slice_an_abstract_weight_has_no_explicit_axes():
    w = jax.ShapeDtypeStruct(W.shape, W.dtype, sharding=on(None, "y", mesh=EXPLICIT))
    program = tpusim.from_jax(lambda: (x := stand_in(w, "w")) @ x.T)  # ambiguous, with its axes
    (result,) = graph_of(program).results
    assert result.type.shape == W.shape


def test_an_unreduced_argument_is_its_sum():
    terms = jax.NamedSharding(EXPLICIT, P("x", None, unreduced={"y"}))
    x = jnp.dot(put(X, *XY, mesh=EXPLICIT), put(W, "y", mesh=EXPLICIT), out_sharding=terms)
    summed = jax.shard_map(lambda z: lax.psum(z, "y"), mesh=EXPLICIT, out_specs=P("x"))
    assert_same(run(summed, x), X @ W)


def test_an_export_is_pointed_to_load():
    exported = jax.export.export(jax.jit(jnp.negative))(X)
    for fn in (exported, exported.call, jax.jit(jnp.negative).lower(X)):
        with pytest.raises(tpusim.Error, match=r"tpusim\.load"):
            run(fn, X)


def on_a_mesh_of(*sizes):
    mesh = jax.sharding.AbstractMesh(sizes, XY, (AxisType.Auto,) * 2)
    return mapped(jnp.negative, P(), P(), mesh)


@pytest.mark.parametrize(
    ("fn", "chips", "cause"),
    [
        (mapped(jnp.negative), 4, r"\(x=4, y=2\) has 8 devices.* has 4 chips; pass topology=8"),
        (lambda x: constrain(x, "x"), 16, "has 8 devices.* has 16 chips"),
        (lambda x: on_a_mesh_of(2, 3)(on_a_mesh_of(3, 2)(x)), 6, "no common split"),
        (mapped(lambda x: lax.ppermute(x, "x", [(0, 1), (2, 1)])), 8, "must be unique"),
        (mapped(lambda x: lax.psum(x, "x", axis_index_groups=[[0], [1, 2, 3]])), 8, "in size"),
    ],
    ids=range(5),
)
def test_what_cannot_run_is_named(fn, chips, cause):
    with pytest.raises(tpusim.Error, match=cause):
        run(fn, X, chips=chips)
