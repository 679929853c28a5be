"""JAX's ragged dots give what JAX gives, and a mixture of experts costs about what it must."""

import numpy as np
import pytest

import tpusim
from tpusim import Shape

jax = pytest.importorskip("jax")
jnp, lax = jax.numpy, jax.lax


def whole_numbers(*shape, dtype=np.float32):
    return np.random.default_rng(shape).integers(-4, 5, shape).astype(dtype)


def general(contracting, batch, ragged, group):
    numbers = lax.RaggedDotDimensionNumbers((contracting, batch), [ragged], group)
    return lambda a, b, sizes: lax.ragged_dot_general(a, b, sizes, numbers)


def assert_matches_jax(fn, *args, **options):
    output = tpusim.run(tpusim.from_jax(fn), *args, **options).output
    for ours, theirs in zip(*map(jax.tree.leaves, (output, jax.jit(fn)(*args))), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


NONE, SIZES, PER_BATCH = ([], []), [3, 0, 5], [[3, 0, 5], [7, 9, 1]]
FORMS = {
    "rows": (lax.ragged_dot, (11, 6), (3, 6, 4), SIZES),
    "turned": (general(([1], [2]), NONE, 0, [0]), (11, 6), (3, 4, 6), SIZES),
    "columns": (general(([0], [0]), NONE, 1, [2]), (6, 11), (6, 4, 3), SIZES),
    "batched": (general(([2], [2]), ([0], [1]), 1, [0]), (2, 11, 6), (3, 2, 6, 4), PER_BATCH),
    "vmap": (jax.vmap(lax.ragged_dot), (2, 11, 6), (2, 3, 6, 4), PER_BATCH),
    "axis before": (general(([2], [1]), NONE, 1, [0]), (2, 11, 6), (3, 6, 4), PER_BATCH),
    "axis after": (general(([2], [1]), NONE, 0, [0]), (11, 2, 6), (3, 6, 4, 2), SIZES),
    "contracted": (general(([1], [0]), NONE, 1, []), (6, 11), (11, 4), SIZES),
    "and batched": (general(([2], [1]), ([0], [0]), 2, []), (2, 6, 11), (2, 11, 4), PER_BATCH),
    "and another": (general(([0, 1], [0, 1]), NONE, 1, []), (2, 11, 6), (2, 11, 4), PER_BATCH),
    "batch": (general(([2], [1]), ([0], [0]), 0, []), (8, 2, 6), (8, 6, 4), SIZES),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_matches_jax(form):
    fn, left, right, sizes = FORMS[form]
    assert_matches_jax(fn, whole_numbers(*left), whole_numbers(*right), np.int32(sizes))


@pytest.mark.parametrize(
    ("dtype", "result"),
    [(jnp.bfloat16, None), (jnp.int8, jnp.int32), (jnp.int8, jnp.float32), (jnp.int32, None)],
)
def test_formats_match_jax(dtype, result):
    def fn(x, w, sizes):
        return lax.ragged_dot(x, w, sizes, preferred_element_type=result)

    x, w = whole_numbers(11, 6, dtype=dtype), whole_numbers(3, 6, 4, dtype=dtype)
    assert_matches_jax(fn, x, w, np.uint8(SIZES))


def test_gradients_match_jax():
    grad = jax.grad(lambda x, w, sizes: (lax.ragged_dot(x, w, sizes) ** 2).sum(), (0, 1))
    args = whole_numbers(11, 6), whole_numbers(3, 6, 4), np.int32(SIZES)
    assert_matches_jax(grad, *args, precision="highest")


@pytest.mark.slow
def test_a_stated_precision_overrides_the_runs():
    def fn(x, w, sizes):
        return lax.ragged_dot(x, w, sizes, precision="highest")

    args = whole_numbers(11, 6) + 1000, whole_numbers(3, 6, 4) + 300, np.int32(SIZES)
    assert_matches_jax(fn, *args)
    assert tpusim.validate(tpusim.from_jax(fn), *args).ok


def test_a_group_offset_is_refused_as_jax_refuses_it():
    def fn(x, w, sizes):
        return lax.ragged_dot(x, w, sizes, group_offset=np.int32([1]))

    # Later releases of JAX fail on it as they trace.
    with pytest.raises(tpusim.Error, match=r"group_offset|JAX cannot trace"):
        tpusim.run(tpusim.from_jax(fn), whole_numbers(11, 6), whole_numbers(3, 6, 4), SIZES)


def mixture_of_experts(top):
    def layer(x, router, gate, up, down):
        weights, chosen = lax.top_k(jax.nn.softmax(x @ router), top)
        order = jnp.argsort(chosen.ravel())
        sizes = jnp.bincount(chosen.ravel(), length=len(gate))
        rows = x[order // top]
        hidden = jax.nn.silu(lax.ragged_dot(rows, gate, sizes)) * lax.ragged_dot(rows, up, sizes)
        outputs = lax.ragged_dot(hidden, down, sizes)[jnp.argsort(order)]
        return (outputs.reshape(len(x), top, -1) * weights[..., None]).sum(axis=1)

    return tpusim.from_jax(layer)


def shapes_of(tokens, experts, width, hidden):
    up = experts, width, hidden
    return (tokens, width), (width, experts), up, up, (experts, hidden, width)


@pytest.mark.slow
def test_a_mixture_of_experts_validates_and_both_engines_agree():
    rng, layer = np.random.default_rng(0), mixture_of_experts(2)
    args = [rng.normal(size=shape).astype(np.float32) for shape in shapes_of(6, 4, 16, 24)]
    fast, stepped = tpusim.validate(layer, *args), tpusim.run(layer, *args, engine="stepped")
    assert fast.ok and fast.result.cycles == stepped.cycles
    np.testing.assert_array_equal(fast.result.output, stepped.output)


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [1, 2048])
@pytest.mark.parametrize(
    ("experts", "top", "width", "hidden"), [(8, 2, 4096, 14336), (128, 8, 2048, 768)]
)
def test_a_mixture_of_experts_runs_near_its_floor(tokens, experts, top, width, hidden):
    """At the sizes of Mixtral-8x7B and of Qwen3-30B-A3B."""
    shapes = (Shape(shape, "bf16") for shape in shapes_of(tokens, experts, width, hidden))
    result, chip = tpusim.run(mixture_of_experts(top), *shapes, chip="v5e"), tpusim.chip("v5e")
    weights = 3 * width * hidden
    reading = 2 * weights * min(experts, tokens * top) / chip.hbm_bandwidth * chip.clock_hz
    multiplying = tokens * top * weights / (chip.mxus * chip.mxu_size**2)
    assert 1 < result.cycles / max(reading, multiplying) < 2


@pytest.mark.parametrize("form", ["turned", "and batched"])
def test_stablehlo_for_a_tpu_keeps_the_ragged_dot(form, tmp_path):
    fn, left, right, sizes = FORMS[form]
    args, jitted = (whole_numbers(*left), whole_numbers(*right), np.int32(sizes)), jax.jit(fn)
    lowered = jitted.trace(*args).lower(lowering_platforms=("tpu",))
    for text in (
        lowered.as_text(),
        jax.export.export(jitted, platforms=["tpu"])(*args).mlir_module(),
    ):
        (path := tmp_path / "ragged.mlir").write_text(text)
        result = tpusim.run(tpusim.load(path), *args)
        np.testing.assert_array_equal(result.output, jitted(*args))
        assert any(row.name.startswith("ragged") for row in result.ops)
