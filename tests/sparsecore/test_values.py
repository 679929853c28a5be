"""Lookups and updates against NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings

import tpusim
from tests.graphs import assert_same_bits
from tests.sparsecore import jobs
from tests.sparsecore.jobs import random_lookup, random_update
from tpusim import sparsecore
from tpusim.sparsecore import Job, Options

TABLE = np.array([[1, 10], [2, 20], [4, 40]], np.float32)


def bag_matrix(lookup):
    """The lookup as a matrix in float64, which multiplies the table."""
    matrix = np.zeros((lookup.output_shape[0], len(lookup.table)))
    weights = np.ones(len(lookup.ids)) if lookup.weights is None else lookup.weights.astype(float)
    for bag, row in enumerate(matrix):
        part = slice(*lookup.offsets[bag : bag + 2])
        own = weights[part]
        divisor = {"sum": 1, "mean": own.sum(), "sqrtn": np.linalg.norm(own)}[lookup.combiner]
        np.add.at(row, lookup.ids[part], own / (divisor or 1))
    return matrix


def arrays(lookup):
    return lookup.table, lookup.ids, lookup.offsets


@pytest.mark.parametrize(
    ("combiner", "weights", "expected"),
    [
        ("sum", None, [5, 0, 4]),
        ("mean", None, [2.5, 0, 2]),
        ("sqrtn", None, [5 / 2**0.5, 0, 4 / 2**0.5]),
        ("sum", [3, 4, 1, -1], [19, 0, 0]),
        ("Mean", [3, 4, 1, -1], [19 / 7, 0, 0]),  # the last bag's weights add up to 0
        ("sqrtn", [3, 4, 0, 0], [19 / 5, 0, 0]),
    ],
)
def test_by_hand(combiner, weights, expected):
    found = sparsecore.lookup(TABLE, [0, 2, 1, 1], [0, 2, 2, 4], weights, combiner)
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, np.outer(expected, [1, 10]), rtol=3e-7)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("combiner", ["sum", "mean", "sqrtn"])
@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_a_lookup_is_within_the_bound_of_its_roundings(dtype, combiner, weighted):
    bags = random_lookup(dtype=dtype, combiner=combiner, weighted=weighted)
    found = sparsecore.lookup(*arrays(bags), bags.weights, combiner)
    matrix, table = bag_matrix(bags), bags.table.astype(float)
    roundings = np.diff(bags.offsets)[:, None] + 1  # of a term: its gain, its product, the adds
    assert (abs(found - matrix @ table) <= 1.01 * roundings * 2**-24 * (matrix @ abs(table))).all()


@given(jobs.lookups)
@settings(max_examples=30)
def test_a_sum_has_the_bits_of_numpy_adding_in_order(bags):
    expected = np.zeros(bags.output_shape, np.float32)
    weights = np.float32(1) if bags.weights is None else bags.weights[:, None]
    with np.errstate(all="ignore"):
        np.add.at(expected, bags.bags(), weights * bags.table[bags.ids].astype(np.float32))
    np.testing.assert_array_equal(sparsecore.lookup(*arrays(bags), bags.weights), expected)


@pytest.mark.parametrize("combiner", ["sum", "mean", "sqrtn"])
@pytest.mark.parametrize(("dtype", "rtol"), [("f32", 1e-6), ("bf16", 2**-8)])
def test_the_optimizers(dtype, rtol, combiner):
    bags = random_lookup(100, dtype=dtype, combiner=combiner)
    gradients, before = random_update(bags).gradients, bags.table.copy()
    given = *arrays(bags), gradients, bags.weights, combiner
    table, slope = bags.table.astype(float), bag_matrix(bags).T @ gradients

    stepped = sparsecore.sgd(*given, learning_rate=0.5)
    np.testing.assert_allclose(stepped.astype(float), table - 0.5 * slope, rtol, 1e-5)
    scaled, accumulator = sparsecore.adagrad(*given, learning_rate=0.5)
    np.testing.assert_allclose(accumulator, 0.1 + slope**2, 1e-5, 1e-5)
    expected = table - 0.5 * slope / np.sqrt(0.1 + slope**2)
    np.testing.assert_allclose(scaled.astype(float), expected, rtol, 1e-5)

    unused = np.setdiff1d(np.arange(100), bags.ids)
    assert len(unused) > 10
    assert stepped.dtype == scaled.dtype == before.dtype
    assert_same_bits(scaled[unused], before[unused])
    assert_same_bits(bags.table, before)


def test_adagrad_squares_the_whole_gradient_of_a_repeated_id():
    start = np.zeros_like(TABLE)
    gradients = [[1, 0], [2, 0]]
    table, accumulator = sparsecore.adagrad(
        TABLE, [1, 1], [0, 1, 2], gradients, learning_rate=1, accumulator=start
    )
    assert accumulator.tolist() == [[0, 0], [9, 0], [0, 0]]
    assert table.tolist() == [[1, 10], [1, 20], [4, 40]]
    assert not start.any()


def test_the_gradients_of_a_repeated_id_add_in_the_order_of_the_ids():
    def slope(*gradients):
        column = np.float32(gradients)[:, None]
        return -sparsecore.sgd([[0.0]], [0, 0, 0], [0, 1, 2, 3], column, learning_rate=1).item()

    assert (slope(1e8, 1, -1e8), slope(1e8, -1e8, 1)) == (0, 1)


@pytest.mark.parametrize("is_update", [False, True])
def test_no_layout_and_no_chip_changes_a_bit(is_update):
    tables = [random_lookup(combiner="mean"), random_lookup(300, 5, dtype="bf16", seed=1)]
    work = [random_update(each) for each in tables] if is_update else tables
    expected = [x for each in work for x in sparsecore.run(Job([each])).outputs]
    for chip, options in [
        ("v4", Options(sharding="block", max_unique_ids_per_partition=5)),
        ("v7", Options(sharding="hash", hot_rows=5, sparse_cores=3)),
        (tpusim.chip("v6e", spmem_bytes=1024, sparse_tiles=1), Options(deduplicate=False)),
    ]:
        assert_same_bits(sparsecore.run(Job(work, options), chip, "stepped").outputs, expected)


def test_nothing_to_look_up():
    assert sparsecore.lookup(TABLE, [], [0]).shape == (0, 2)
    assert sparsecore.lookup(TABLE, [], [0, 0], combiner="mean").tolist() == [[0, 0]]
    np.testing.assert_array_equal(sparsecore.sgd(TABLE, [], [0, 0], [[1, 1]]), TABLE)


def test_arrays_may_be_views_read_only_or_of_any_width():
    table = np.asfortranarray(TABLE.astype(">f8"))
    table.flags.writeable = False
    ids = np.array([2, 9, 0, 9], np.uint8)[::2]
    weights = np.array([1, 9, 2, 9], np.float32)[::2]
    assert sparsecore.lookup(table, ids, np.uint64([0, 2]), weights).tolist() == [[6, 60]]
