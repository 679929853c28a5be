"""Gathers and scatters: their bits against the reference semantics, and their times."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tpusim
from tests.graphs import assert_same_bits
from tpusim import Shape, nn
from tpusim.compiler import driver
from tpusim.ir import ops
from tpusim.ir.evaluator import evaluate
from tpusim.ir.parser import parse_graph
from tpusim.trace import hlo

FUNCTIONS = ("copy", "add", "maximum", "minimum", "multiply")
DTYPES = ("f32", "bf16", "int32", "int8", "bool", "e4m3", "f16", "int4", "uint32")
ODD_FLOATS = [np.nan, -np.nan, np.inf, -np.inf, 0.0, 1e-40, -0.0, -1e-40]


def draw(rng, shape, dtype, odd=ODD_FLOATS):
    """Small numbers, so that products stay finite, among a few of every odd kind."""
    kind = Shape(shape, dtype)
    x = rng.normal(size=shape) * 2
    if kind.format.is_float:
        x = np.where(rng.random(shape) < 0.05, rng.choice(odd, shape), x)
        return x.astype(np.float32).astype(kind.dtype)
    return x.astype(np.int8).astype(kind.dtype)


def check(program, *args, **options):
    """The run has the bits of the traced graph, which the compiler has not touched."""
    result = tpusim.run(program, *args, **options)
    graph = parse_graph(tpusim.compile(program, *args, **options).graph)
    assert_same_bits(result.output, evaluate(graph, args))
    return result


def names(result):
    return [op.name for op in result.ops]


@pytest.fixture
def hazards_checked(monkeypatch):
    """Runs look for hazards in the compiler's DMAs too, as they do in a user's."""
    start = ops.DmaStart.__init__
    monkeypatch.setattr(
        ops.DmaStart, "__init__", lambda *args, **given: start(*args, **given | {"trusted": None})
    )
    driver.clear_caches()
    yield
    driver.clear_caches()


def random_case(seed):
    """A gather and a scatter along some axes, at indices that repeat, collide and miss."""
    rng = np.random.default_rng(seed)
    sizes = [[3000, 40000, 7], [1, 9, 300, 900], [2, 5, 16, 130]]
    rank = int(rng.integers(1, 4))
    shape = [[sizes[0]], [sizes[1], [16, 128, 300]], [[1, 3], sizes[1][:3], sizes[2]]][rank - 1]
    shape = tuple(int(rng.choice(choices)) for choices in shape)
    axes = rng.permutation(rank)[: rng.integers(1, rank + 1)].tolist()
    order = axes + [axis for axis in range(rank) if axis not in axes]
    count, dtype = int(rng.choice([1, 6, 50, 300])), rng.choice(DTYPES)
    function = rng.choice(FUNCTIONS[:1] if dtype == "bool" else FUNCTIONS)
    pool = [rng.integers(-1, shape[axis] + 1, count, np.int32) for axis in axes]
    again = rng.integers(count, size=count)
    odd = ODD_FLOATS[: -2 if function in FUNCTIONS[2:4] else None]  # NumPy may give either zero
    x = draw(rng, shape, dtype, odd)
    updates = draw(rng, (count, *x.transpose(order).shape[len(axes) :]), dtype, odd)

    def program(x, updates, *ids):
        updated = hlo.scatter(x.transpose(order), ids, updates, str(function))
        return hlo.gather(x.transpose(order), ids), updated.transpose(np.argsort(order))

    return program, (x, updates, *(ids[again] for ids in pool)), ("v5e", "v2", "v4")[seed % 3]


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(n, marks=pytest.mark.slow) for n in range(6, 48))]
)
def test_both_engines_give_the_reference_bits(seed, hazards_checked):
    program, args, chip = random_case(seed)
    fast = check(program, *args, chip=chip)
    if fast.cycles < 100_000:
        stepped = tpusim.run(program, *args, chip=chip, engine="stepped")
        assert stepped.cycles == fast.cycles
        assert_same_bits(stepped.output, fast.output)


@pytest.mark.parametrize("memory", [{"smem_bytes": 1024}, {"vmem_bytes": 128 << 10}])
@pytest.mark.parametrize(
    ("shape", "count", "dtype"),
    [
        ((400_000,), 150, "f32"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [((700, 600), 100, "bf16"), ((9, 5, 500), 260, "int8"), ((900,), 70, "f32")]
        ),
    ],
)
def test_single_elements_move_on_a_chip_with_little_memory(
    shape, count, dtype, memory, hazards_checked
):
    def program(x, updates, *ids):
        return hlo.gather(x, ids), hlo.scatter(x, ids, updates, "add")

    rng, chip = np.random.default_rng(0), tpusim.chip("v4", **memory)
    again = rng.integers(count, size=count)
    ids = [rng.integers(-1, n + 1, count, np.int32)[again] for n in shape]
    check(program, draw(rng, shape, dtype), draw(rng, (count,), dtype), *ids, chip=chip, cores=2)


def floor_seconds(result, size_bytes):
    return size_bytes / result.chip.hbm_bandwidth


def test_lines_that_want_one_slot_are_updated_in_order():
    """Six updates have 37 slots, and a sum of floats shows its order."""
    ids = np.int32([5, 5 + 37, 5, 5 + 74, 5 + 37, 5]) * 128
    updates = np.float32([1e8, 2, 1, 3, 4, -1e8])
    result = check(lambda *args: [nn.scatter_add(*args)], np.zeros(20000, "f4"), ids, updates)
    assert result.output[0][ids[[0, 1, 3]]].tolist() == [0, 6, 3]


@pytest.mark.parametrize("cores", [1, 2])
def test_rows_too_large_for_vmem_are_cut_into_ragged_parts(cores):
    rng, chip = np.random.default_rng(0), tpusim.chip("v4", vmem_limit_bytes=1 << 20)
    ids = np.int32([3, 59, 3, 60, -1, 7, 3, 0, 59])
    for row in ((4500,), (21, 700)):
        x, updates = (draw(rng, (n, *row), "bf16") for n in (60, len(ids)))

        def program(x, ids, updates):
            return nn.embedding(x, ids), nn.scatter_add(x, ids, updates)

        check(program, x, ids, updates, chip=chip, cores=cores)


@pytest.mark.parametrize("size", [8, 1 << 14])
@pytest.mark.parametrize("function", ["min", "max"])
def test_xlas_extrema_order_their_zeros_in_one_scatter(function, size):
    def program(x, ids, updates):
        return getattr(x.at[ids], function)(updates)

    x, updates = np.resize(np.float32([0.0, -0.0]), size), np.float32([0.0, 0.0, -0.0, -0.0, 0.0])
    args = x, np.int32([0, 1, 2, 3, 2]), updates
    result = tpusim.run(tpusim.from_jax(program), *args)
    assert_same_bits(result.output, np.asarray(jax.jit(program)(*args)))
    assert names(result).count("scatter_along") == 1


def test_a_uint32_index_past_int32_takes_the_last_element():
    x, ids = np.arange(8, dtype=np.float32), np.uint32([2**31, 1, 2**32 - 1])
    numbers = jax.lax.GatherDimensionNumbers((), (0,), (0,))
    program = tpusim.from_jax(
        lambda x, ids: jax.lax.gather(x, ids[:, None], numbers, (1,), mode="clip")
    )
    for fn in (program, nn.embedding):
        assert tpusim.run(fn, x, ids).output.tolist() == [7, 1, 7]


@pytest.mark.parametrize(
    "dtype", [*DTYPES[:2], *(pytest.param(x, marks=pytest.mark.slow) for x in DTYPES[2:])]
)
@pytest.mark.parametrize("axis", [1, 2])
def test_one_element_of_each_row_is_selected_bit_for_bit(axis, dtype):
    rng = np.random.default_rng(axis)
    x = draw(rng, (3, 20, 140), dtype, odd=ODD_FLOATS * 3)
    rows = ops.with_size(Shape(x.shape, dtype), axis, 1).shape
    labels, updates = rng.integers(-2, x.shape[axis] + 2, rows, np.int32), draw(rng, rows, dtype)
    if Shape((), dtype).format.is_float:
        odd = np.resize(np.float32(ODD_FLOATS), rows).astype(x.dtype)
        np.put_along_axis(x, labels.clip(0, x.shape[axis] - 1), odd, axis)

    def program(x, labels, updates):
        ids = [labels if i == axis else hlo.iota(rows, i) for i in range(3)]
        functions = FUNCTIONS[: 1 if dtype == "bool" else 2]
        return hlo.gather(x, ids), *(hlo.scatter(x, ids, updates, f) for f in functions)

    for fuse in ("full", False):
        result = check(program, x, labels, updates, fuse=fuse)
        assert not {"gather_along", "scatter_along"} & set(names(result))


def test_a_selected_label_out_of_bounds_still_warns():
    x, labels = np.arange(12, dtype=np.float32).reshape(3, 4), np.int32([1, 9, -1])
    with pytest.warns(UserWarning, match=r"test_gather_scatter.py:\d+: index 9 is out of bounds"):
        result = tpusim.run(lambda x, labels: x[np.arange(3), labels], x, labels)
    assert result.output.tolist() == [1, 7, 11] and "gather_along" not in names(result)


def test_rows_out_of_order_are_gathered():
    x, labels = np.arange(12, dtype=np.float32).reshape(3, 4), np.int32([1, 2, 0])
    result = tpusim.run(lambda x, labels: x[np.array([0, 2, 1]), labels], x, labels)
    assert result.output.tolist() == [1, 10, 4]


def test_an_array_that_is_read_and_then_updated_is_changed_in_place():
    def program(x, labels):
        y = x * 2
        y[np.arange(len(y)), labels] -= 1
        return [y]

    result = check(program, np.ones((4, 600), "f4"), np.int32([0, 599, 7, 7]))
    assert {"gather_along", "scatter_along"} <= set(names(result)) and "copy" not in names(result)


def log_likelihood(logits, labels):
    return jnp.take_along_axis(jax.nn.log_softmax(logits), labels[..., None], -1).mean()


def indexed_likelihood(logits, labels):
    rows = jax.nn.log_softmax(logits.reshape(labels.size, -1))
    return rows[jnp.arange(labels.size), labels.ravel()].mean()


def likelihood_by_logsumexp(logits, labels):
    picked = jnp.take_along_axis(logits, labels[..., None], -1)[..., 0]
    return (picked - jax.nn.logsumexp(logits, -1)).mean()


def one_hot_likelihood(logits, labels):
    return (jax.nn.log_softmax(logits) * jax.nn.one_hot(labels, logits.shape[-1])).sum(-1).mean()


@pytest.mark.slow
@pytest.mark.parametrize("transform", [lambda f: f, jax.value_and_grad], ids=["loss", "gradient"])
def test_integer_labels_cost_no_more_than_one_hot_labels(transform):
    def seconds(loss):
        args = Shape((8, 1024, 50304), "f32"), Shape((8, 1024), "int32")
        return tpusim.run(tpusim.from_jax(transform(loss)), *args).seconds

    losses = log_likelihood, indexed_likelihood, likelihood_by_logsumexp
    assert max(map(seconds, losses)) < 1.1 * seconds(one_hot_likelihood)


@pytest.mark.parametrize("loss", [log_likelihood, indexed_likelihood, likelihood_by_logsumexp])
def test_the_gradient_with_integer_labels_is_jaxs(loss):
    rng, program = np.random.default_rng(0), jax.grad(loss)
    args = rng.normal(size=(2, 5, 600)).astype("f4"), rng.integers(-9, 600, (2, 5), np.int32)
    result = tpusim.run(tpusim.from_jax(program), *args)
    np.testing.assert_allclose(result.output, jax.jit(program)(*args), rtol=1e-4, atol=1e-9)
    assert "scatter_along" not in names(result)


@pytest.mark.parametrize("size", [10**4, 10**8])
def test_single_elements_take_under_60_ns_on_v2_whatever_the_table(size):
    """A real v2 takes about 20 ns an update: pytorch/xla issue 8720."""
    count = 13_000
    args = Shape(size, "f32"), Shape(count, "int32"), Shape(count, "f32")
    for program in (lambda x, ids, updates: x.at[ids].min(updates), lambda x, ids, _: x[ids]):
        result = tpusim.run(tpusim.from_jax(program), *args, chip="v2", cores=1)
        (kernel,) = (op for op in result.ops if op.name.endswith("_along"))
        assert 4e-9 < kernel.cycles / result.chip.clock_hz / count < 60e-9


def test_an_embedding_moves_two_rows_of_bf16_for_each_id():
    """The pair shares its words. A real v5e takes 501 µs."""
    result = tpusim.run(nn.embedding, Shape((128256, 4096), "bf16"), Shape(8192, "int32"))
    assert result.traffic["hbm_read"] == pytest.approx(8192 * 2 * 4096 * 2, rel=0.01)
    assert result.seconds == pytest.approx(501e-6, rel=0.15)


@pytest.mark.parametrize("width", [16, pytest.param(4096, marks=pytest.mark.slow)])
def test_an_embeddings_gradient_costs_its_ids_and_one_zeroing(width):
    def gradient(ids, rows, words):
        return nn.scatter_add(np.zeros((words, width), rows.dtype, like=rows), ids, rows)

    def cycles(words, count):
        args = Shape(count, "int32"), Shape((count, width), "bf16")
        result = tpusim.run(lambda *args: gradient(*args, words), *args)
        table_bytes = words * max(width, 128) * 2
        zeroing, scatter = (op.cycles for op in result.ops)
        assert zeroing / result.chip.clock_hz < 1.6 * floor_seconds(result, table_bytes)
        return scatter

    least = cycles(1 << 17, 4096)
    assert cycles(1 << 19, 4096) == pytest.approx(least, rel=0.05)
    assert cycles(1 << 17, 8192) == pytest.approx(2 * least, rel=0.05)
    assert least < 4096 * (40 + width / 20)


@pytest.mark.parametrize(
    "update",
    [
        lambda cache, at, new: cache.at[jnp.arange(len(at)), :, at].set(new),
        jax.vmap(
            lambda cache, at, new: jax.lax.dynamic_update_slice(cache, new[:, None], (0, at, 0))
        ),
    ],
    ids=["at", "vmap"],
)
def test_each_sequences_token_goes_into_its_cache_in_place(update):
    rng, program = np.random.default_rng(0), tpusim.from_jax(update)
    cache, new = draw(rng, (3, 2, 40, 128), "f32"), draw(rng, (3, 2, 128), "f32")
    args = cache, np.int32([39, 0, 41]), new
    assert_same_bits(tpusim.run(program, *args).output, np.asarray(jax.jit(update)(*args)))

    args = Shape((64, 8, 2048, 128), "bf16"), Shape(64, "int32"), Shape((64, 8, 128), "bf16")
    assert tpusim.run(program, *args, donate=(0,)).seconds < 10e-6


def test_a_gather_that_repeats_every_row_is_a_broadcast():
    jax = pytest.importorskip("jax")
    x = np.random.default_rng(0).standard_normal((2, 5, 6, 8), np.float32)
    for shape, gathers in (((2, 10, 18, 8), 0), ((2, 10, 9, 8), 1)):
        resize = lambda x: jax.image.resize(x, shape, "nearest")  # noqa: B023, E731
        result = tpusim.run(tpusim.from_jax(resize), x)
        np.testing.assert_array_equal(result.output, resize(x))
        assert sum("gather" in row.name for row in result.ops) == gathers


def test_taking_every_element_in_order_is_no_gather():
    def masked(x):
        return x[np.arange(8)[:, None, None], np.arange(640)] * 2

    x = np.arange(8 * 640, dtype=np.float32).reshape(8, 640)
    result = tpusim.run(masked, x)
    np.testing.assert_array_equal(result.output, masked(x))
    assert result.cycles < 1.5 * tpusim.run(lambda x: x * 2, x).cycles
