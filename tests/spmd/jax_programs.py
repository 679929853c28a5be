"""Sharded JAX programs, each with its arguments. Both importers are checked on them."""

from functools import partial

import numpy as np
import pytest

jax = pytest.importorskip("jax")
jnp, lax, P = jax.numpy, jax.lax, jax.P
AxisType, NamedSharding = jax.sharding.AxisType, jax.sharding.NamedSharding


def mesh_of(kind=AxisType.Auto, **sizes):
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), axis_types=(kind,) * len(sizes))


GRID, LINE, WIDE = mesh_of(x=4, y=2), mesh_of(i=8), mesh_of(a=2, b=4)
XY = ("x", "y")
TILED = P(*XY)


def numbers(*shape, dtype=np.float32, seed=0):
    """Whole ones, whose sums are exact in any order."""
    return np.random.default_rng([seed, *shape]).integers(-3, 4, shape).astype(dtype)


def assert_same(ours, theirs):
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        np.testing.assert_allclose(a.astype(float), np.asarray(b, float), 1e-5, 1e-5)


def on(*spec, mesh=GRID):
    return NamedSharding(mesh, P(*spec))


def mapped(fn, ins=TILED, outs=TILED, mesh=GRID, check_vma=False, **options):
    return jax.shard_map(
        fn, mesh=mesh, in_specs=ins, out_specs=outs, check_vma=check_vma, **options
    )


def ring(n):
    return [(i, (i + 1) % n) for i in range(n)]


X, W = numbers(32, 16), numbers(16, 16, seed=1)
HALVES = [[3, 0], [1, 2]]
COLLECTIVES = {
    "psum": lambda x: lax.psum(x, "x"),
    "psum of both axes": lambda x: lax.psum((x, x[0, 0]), ("y", "x"))[0],
    "psum in groups": lambda x: lax.psum(x, "x", axis_index_groups=HALVES),
    "psum alone": lambda x: lax.psum(x, "y", axis_index_groups=[[0], [1]]),
    "psum of a scalar": lambda x: x + lax.psum(x.sum(), "y"),
    "psum of bools": lambda x: lax.psum(x > 0, "x"),
    "psum of int8": lambda x: lax.psum(x.astype(jnp.int8) * 40, XY),
    "pmean of bf16": lambda x: lax.pmean(x.astype(jnp.bfloat16), "x"),
    "pmax and pmin": lambda x: lax.pmax(x, "x") - lax.pmin(x.astype(jnp.uint32), "y") % 7,
    "all_gather": lambda x: lax.all_gather(x, "x", axis=1).reshape(8, -1),
    "all_gather tiled": lambda x: lax.all_gather(x > 0, ("y", "x"), axis=1, tiled=True),
    "all_gather in groups": lambda x: lax.all_gather(x, "x", tiled=True, axis_index_groups=HALVES),
    "all_gather of scalars": lambda x: lax.all_gather(x[1, 2], XY)[None],
    "psum_scatter": lambda x: lax.psum_scatter(x, ("y", "x"), scatter_dimension=1)[None],
    "psum_scatter tiled": lambda x: lax.psum_scatter(x, "x", tiled=True, axis_index_groups=HALVES),
    "ppermute": lambda x: lax.ppermute(x, "x", [(0, 1), (1, 3), (2, 2)]),
    "ppermute of both axes": lambda x: lax.ppermute(x, XY, ring(8)),
    "pshuffle": lambda x: lax.pshuffle(x, "x", [2, 0, 3, 1]),
    "all_to_all": lambda x: lax.all_to_all(x, XY, 0, 1),
    "all_to_all in place": lambda x: lax.all_to_all(x, "x", 1, 1, tiled=True),
    "all_to_all tiled": lambda x: lax.all_to_all(x, ("y", "x"), 1, 0, tiled=True),
    "all_to_all in groups": lambda x: lax.all_to_all(
        x, "x", 0, 1, tiled=True, axis_index_groups=HALVES
    ),
    "axis_index": lambda x: x * lax.axis_index("x") + lax.axis_index(("y", "x")),
    "in a loop": lambda x: lax.fori_loop(0, 3, lambda i, c: lax.ppermute(c + x, "x", ring(4)), x),
    "in a loop that ends by chip": lambda x: lax.fori_loop(
        0, lax.axis_index("x"), lambda i, c: lax.psum(c, "y"), x
    ),
    "in a branch": lambda x: lax.cond(
        lax.psum(x.sum(), XY) > 0, lambda: lax.psum(x, "y"), lambda: lax.pmax(x, "x")
    ),
    "under vmap": jax.vmap(lambda row: lax.psum(row, ("x", "v")), axis_name="v"),
}


def matmul(x, w):
    return lax.psum(x @ w, "y")


MATMUL = mapped(matmul, (P(*XY), P("y")), P("x"), check_vma=True)


def keyed(keys, x):
    keys = lax.ppermute(keys, "i", ring(8))
    return x + jax.random.randint(keys[0], x.shape, 0, 9), jax.random.key_data(keys)


def nested(x):
    inner = jax.shard_map(
        lambda z: lax.psum(z, XY) + lax.axis_index("x"),
        in_specs=P(None, "y"),
        out_specs=P(),
        axis_names={"y"},
    )
    return inner(x * 2)


def partly_manual(x, w):
    x = lax.with_sharding_constraint(x, P(None, "y"))
    return lax.psum_scatter(lax.all_gather(x, "x", tiled=True) @ w, "x", tiled=True)


SHARD_MAPS = {
    **{name: (mapped(fn), X) for name, fn in COLLECTIVES.items()},
    "matmul": (MATMUL, X, W),
    "grad": (jax.grad(lambda x, w: (MATMUL(x, w) ** 2).sum(), (0, 1)), X, W),
    "grad of remat": (jax.grad(lambda x, w: jax.checkpoint(MATMUL)(x * x, w).sum(), 1), X, W),
    "vmap": (jax.vmap(MATMUL, (0, None)), numbers(3, 32, 16), W),
    "scan": (
        lambda x, ws: lax.scan(lambda c, w: (MATMUL(c, w),) * 2, x, ws),
        X,
        numbers(3, 16, 16),
    ),
    "cond": (lambda x, w: lax.cond(x[0, 0] < 9, MATMUL, lambda x, w: x, x, w), X, W),
    "closed over": (lambda x, w: mapped(lambda x: x @ w + W[0], P("x"), P("x"))(x), X, W),
    "no operands": (lambda x: x + mapped(lambda: lax.axis_index("y")[None], (), P("y"))()[1], X),
    "an untiled result is the first chip's": (mapped(lambda x: x, outs=P()), X),
    "keys": (
        lambda x: mapped(keyed, P("i"), P("i"), LINE)(jax.random.split(jax.random.key(0), 8), x),
        X,
    ),
    "empty": (lambda x: mapped(lambda e, x: (e, x))(x[:0], x)[1], X),
    "pmap": (jax.pmap(lambda x: x - lax.pmean(x, "n"), "n"), numbers(8, 4)),
    "pmap with no name": (jax.pmap(lambda x: x * 2), numbers(8, 4)),
    "axes of one device": (
        mapped(lambda x: lax.psum(x, XY) + lax.all_gather(x, "y")[0], mesh=mesh_of(x=8, y=1)),
        X,
    ),
}


def partly(fn, ins, outs):
    return mapped(fn, ins, outs, axis_names={"x"}, check_vma=True)


def put(x, *spec, mesh=GRID):
    return jax.device_put(x, on(*spec, mesh=mesh))


def constrain(x, *spec, mesh=GRID):
    return lax.with_sharding_constraint(x, on(*spec, mesh=mesh))


def on_three_meshes(x):
    x = mapped(lambda x: lax.psum(x, "x"))(x) + 1
    x = mapped(
        lambda x: lax.ppermute(x, "b", ring(4)) * lax.axis_index("b"),
        P("b", "a"),
        P("a", "b"),
        WIDE,
    )(x)
    return constrain(x, None, "i", mesh=LINE) * 2


def with_unreduced(x, w):
    partial_sums = jnp.dot(x, w, out_sharding=on_explicit(P("x", None, unreduced={"y"})))
    summed = jax.shard_map(lambda z: lax.psum(z, "y"), mesh=EXPLICIT, out_specs=P("x"))
    return summed(partial_sums + partial_sums)


EXPLICIT = mesh_of(AxisType.Explicit, x=4, y=2)
on_explicit = partial(NamedSharding, EXPLICIT)
TYPED = put(X, *XY, mesh=EXPLICIT), put(W, "y", mesh=EXPLICIT)
PLACED_W = put(W, "y", "x")
SHARDINGS = {
    "jit": (jax.jit(jnp.dot, in_shardings=(on(*XY), on("y")), out_shardings=on(None, "x")), X, W),
    "placed arguments": (lambda x, w: jnp.tanh(x @ w).sum(0), put(X, "x"), PLACED_W),
    "a placed constant": (lambda x: x @ PLACED_W + W[0], put(X, "x")),
    "placed keys": (
        jax.vmap(lambda key: jax.random.randint(key, (4,), 0, 99)),
        put(jax.random.split(jax.random.key(0), 8), XY),
    ),
    "device_put": (lambda x: put(put(x, "x") + 1, None, "x"), X),
    "axes change places": (lambda x: constrain(x + 1, ("y", "x")), put(X, XY)),
    "unconstrained": (lambda x: constrain(x * 2, P.UNCONSTRAINED, "y"), put(X, "x")),
    "uneven": (lambda x, w: constrain(x[:6] @ w[:, :5], XY, None).T + 1, put(X, "x"), W),
    "a loop": (lambda x, w: lax.fori_loop(0, 3, lambda i, h: (h @ w) % 5, x), put(X, *XY), W),
    "a loop that ends by data": (
        lambda x: lax.while_loop(lambda h: h.sum() < 999, lambda h: h + 1, x),
        put(X, *XY),
    ),
    "a sum that both sides use": (
        lambda x, w: (y := x @ w, lax.cond(x.sum() < 0, lambda: y + 1, lambda: y * x)),
        put(X, *XY),
        PLACED_W,
    ),
    "sort and cumsum": (lambda x: jnp.sort(x, 1).cumsum(0), put(X[:8, :4], *XY)),
    "an embedding's gradient": (
        jax.grad(lambda w, ids: (w[ids] ** 2).sum()),
        PLACED_W,
        put(numbers(32, dtype=np.int32), "x"),
    ),
    "a cache that is sharded by position": (
        lambda x, i: lax.dynamic_update_slice(x, lax.dynamic_slice(x, (0, i), (32, 1)), (0, i + 7)),
        put(X, *XY),
        np.int32(3),
    ),
    "a cache that is sharded by batch": (
        lambda x, at: x.at[jnp.arange(32), at].set(x[jnp.arange(32), at - 1]),
        put(X, "x"),
        put(numbers(32, dtype=np.int32), "x"),
    ),
    "three meshes": (on_three_meshes, X),
    "nested": (partly(nested, P("x"), P("x")), X),
    "partly manual": (partly(partly_manual, (P("x"), P()), P("x")), put(X, *XY), put(W, "y")),
    "explicit": (lambda x, w: jnp.dot(x, w, out_sharding=on_explicit(P("x"))) + 1, *TYPED),
    "reshard": (lambda x, w: jax.reshard(x, on_explicit(P(None, "x"))).T, *TYPED),
    "inferred in_specs": (jax.shard_map(matmul, mesh=EXPLICIT, out_specs=P("x")), *TYPED),
    "unreduced": (with_unreduced, *TYPED),
}
PROGRAMS = SHARD_MAPS | SHARDINGS


def names(*quick, without=()):
    """Of the programs, with all but the `quick` ones among the slow tests."""
    assert set(quick) <= PROGRAMS.keys()
    kept = (name for name in PROGRAMS if name not in without)
    return [pytest.param(x, marks=() if x in quick else pytest.mark.slow) for x in kept]
