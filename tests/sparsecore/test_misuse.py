"""Bad input is an error that names its place and its fix."""

import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tpusim
from tpusim import Error, Shape, sparsecore
from tpusim.sparsecore import Job, Lookup, Options, Update

GOOD = {"table": np.ones((10, 4), np.float32), "ids": [1, 2, 3], "offsets": [0, 1, 3]}
BAGS = Lookup(**GOOD)
GRADIENTS = np.ones((2, 4))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ids": [1, -2, 3]}, "ids[1] is -2, in bag 1, and the table has 10 rows; keep ids in the"),
        ({"ids": [10, 2, 11]}, "ids[0] is 10, in bag 0"),
        ({"ids": [10, 2, 11]}, "range 0 to 9 (2 ids are outside it)"),
        ({"ids": [-1, 2, 3], "offsets": [0, 0, 0, 3]}, "ids[0] is -1, in bag 2"),
        ({"ids": np.uint64([1, 2, 2**64 - 1])}, "ids[2] is 18446744073709551615"),
        ({"ids": [1, 2, 2**32 + 1]}, "ids[2] is 4294967297"),
        ({"ids": [1.0, 2.5, 3.0]}, "ids is float64; convert it to integers"),
        ({"ids": [[1], [2, 3]]}, "pass one flat array"),
        ({"ids": [[1, 2, 3]]}, "offsets to mark the bags"),
        ({"ids": Shape(3, np.int32)}, "pass a real array"),
        ({"ids": np.broadcast_to(1, 10**10)}, "split the batch"),
        ({"offsets": []}, "offsets is empty"),
        ({"offsets": [1, 3]}, "must start at 0"),
        ({"offsets": [0, 2, 1, 3]}, "offsets[2] is 1, after 2"),
        ({"offsets": [0, 1]}, "must end at 3"),
        ({"weights": [1, 2]}, "must be (3,), one for each id"),
        ({"combiner": "avg"}, "choose from sum, mean, sqrtn"),
        ({"table": np.ones(10)}, "[rows, width]"),
        ({"table": np.ones((10, 4), int)}, "cast it to f32 or bf16"),
        ({"table": Shape((2**41, 4), "f32")}, "split it into tables"),
        ({"table": Shape((10, 4), "f32")}, "a shape has no values"),
        ({"shardng": "mod"}, "did you mean 'sharding'"),
        ({"sharding": "div"}, "unknown sharding"),
        ({"hot_rows": -1}, "0 or more"),
        ({"max_ids_per_partition": 0}, "1 or more"),
        ({"deduplicate": "no"}, "True or False"),
    ],
)
def test_a_bad_lookup(change, message):
    with pytest.raises(Error, match=re.escape(message)):
        sparsecore.lookup(**GOOD | change)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: Update(BAGS, np.ones((3, 4))), "like the lookup's output"),
        (lambda: Update(BAGS, GRADIENTS, "adam"), "sgd, adagrad"),
        (lambda: Update(BAGS, GRADIENTS, learning_rate=np.nan), "finite number"),
        (lambda: Update(BAGS, GRADIENTS, accumulator=BAGS.table), "sgd has no accumulator"),
        (lambda: Update(BAGS, GRADIENTS, "adagrad", 1, GRADIENTS), "like the table"),
        (lambda: Update(GOOD, GRADIENTS), "takes a Lookup first"),
        (lambda: Job([]), "at least one"),
        (lambda: Job([BAGS, Update(BAGS, GRADIENTS)]), "a list of Lookups or a list of Updates"),
        (lambda: Job([BAGS] * 1025), "at most 1,024 tables"),
        (lambda: Job([BAGS], {"sharding": "mod"}), "pass a sparsecore.Options"),
        (lambda: Job([Update(BAGS, GRADIENTS)], Options(sharding="replicated")), "one owner"),
        (lambda: sparsecore.run(BAGS), "pass sparsecore.Job"),
        (lambda: sparsecore.run(Job([BAGS]), "v5e"), "v5e has no SparseCore"),
        (lambda: sparsecore.run(Job([BAGS]), engine="slow"), "fast, stepped"),
        (lambda: sparsecore.run(Job([BAGS], Options(sparse_cores=3)), "v6e"), "v6e has 2"),
        (lambda: sparsecore.run(Job([BAGS]), load=[1, 2, 3]), "rows of three integers"),
        (lambda: sparsecore.run(Job([BAGS]), load=[(0, 1, 2), (1, 0, 5)]), "load[1] is [1, 0, 5]"),
        (lambda: sparsecore.run(Job([BAGS]), load=[(0, 0, 2**60)]), "count from the start"),
        (lambda: sparsecore.debug(Job([BAGS])).tile(4, 0), "choose a core from 0 to 3"),
        (lambda: sparsecore.debug(Job([BAGS])).step(-1), "0 or more"),
        (lambda: sparsecore.run(Job([BAGS])).record.intervals("all"), "1 or more"),
    ],
)
def test_a_bad_job(attempt, message):
    with pytest.raises(Error, match=re.escape(message)):
        attempt()


def test_spmem_too_small():
    chip = tpusim.chip("v5p", sparse_tiles=1, spmem_bytes=1024)

    def run(width, hot_rows):
        bags = Lookup(Shape((99, width), "f32"), np.arange(99), [0, 99])
        return sparsecore.run(Job([bags], Options(hot_rows=hot_rows)), chip).record

    with pytest.raises(Error, match="a row does not fit"):
        run(257, 0)
    with pytest.raises(Error, match="set hot_rows to at most 7"):
        run(32, 8)
    assert run(32, 7).rows_fetched == 92


ODD = [None, "x", b"x", -1, 1.5, True, 10**400, 1j, {}, [], [[]], [None], ["1"], [2**70], object()]


@given(
    st.sampled_from([*GOOD, "gradients", "weights", "combiner", "learning_rate", "accumulator"]),
    st.sampled_from(ODD),
)
@settings(max_examples=130)
def test_any_argument_gives_a_result_or_an_error(name, value):
    try:
        table, _ = sparsecore.adagrad(**GOOD | {"gradients": GRADIENTS, name: value})
    except Error:
        return
    assert table.shape == (10, 4)
