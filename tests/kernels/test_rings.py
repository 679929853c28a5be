"""The kernels that span chips."""

from functools import partial

import numpy as np
import pytest

import tpusim
from tests.strategies import assert_engines_agree, random_array
from tpusim import Shape, kernels, pod


@pytest.mark.parametrize(("topology", "rows"), [("1x1", 3), ("2x1", 16), ("3x1", 5), ("2x2", 3)])
def test_all_gather(topology, rows):
    x = random_array((12 * rows, 2, 130), "bf16")
    np.testing.assert_array_equal(tpusim.run(kernels.all_gather, x, topology=topology).output, x)


@pytest.mark.parametrize("mebibytes", [1, 4, pytest.param(64, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("chip", "topology"), [("v5e", "4x1"), ("v5e", "2x2"), ("v6e", "16x1"), ("v7", "2x2x1")]
)
def test_a_ring_all_gather_costs_what_the_collective_does(chip, topology, mebibytes):
    x = Shape((512 * mebibytes, 512), "f32")
    ring = tpusim.run(kernels.all_gather, x, chip=chip, topology=topology)
    collective = pod.collective("all_gather", mebibytes << 20, chip, topology)
    assert ring.seconds == pytest.approx(collective.seconds, rel=0.1)


@pytest.mark.parametrize(
    ("chip", "topology", "shard", "bm", "dtype"),
    [
        ("v5e", (1, 1), (9, 5), None, "bf16"),
        ("v5e", (2, 1), (48, 300), 8, "bf16"),
        ("v5e", (3, 1), (24, 7), 8, "int8"),
        ("v4", (1, 2, 2), (32, 128), 8, "bf16"),
        pytest.param("v5e", (1, 5), (5, 3), None, "f32", marks=pytest.mark.slow),
        pytest.param("v6e", (4, 4), (32, 128), 8, "bf16", marks=pytest.mark.slow),
    ],
)
def test_a_collective_matmul_gives_the_bits_of_one_chip(chip, topology, shard, bm, dtype):
    m, n = np.prod(topology) * np.array(shard)
    x, w = random_array((m, 200), dtype), random_array((200, n), dtype, 1)
    chip = tpusim.chip(chip, ici_launch_seconds=0, ici_hop_seconds=1e-7)
    program = partial(kernels.collective_matmul, bm=bm, bn=128)
    result = assert_engines_agree(program, x, w, chip=chip, topology=topology)
    np.testing.assert_array_equal(result.output, tpusim.run(kernels.matmul, x, w, chip=chip).output)


def test_overlap_hides_most_of_the_gather():
    x, w = Shape((4096, 1024), "bf16"), Shape((1024, 8192), "bf16")
    timed = partial(tpusim.run, chip="v5e", topology="2x2")
    together = timed(partial(kernels.collective_matmul, out_dtype="bf16"), x, w)
    apart = timed(partial(kernels.collective_matmul, out_dtype="bf16", overlap=False), x, w)
    gather = pod.collective("all_gather", 2 * x.size, "v5e", "2x2")
    assert apart.seconds - together.seconds > 0.7 * gather.seconds


@pytest.mark.parametrize(
    ("shapes", "keywords", "message"),
    [
        (((6, 8), (8, 8)), {}, "4 chips cannot share the 6 rows of x"),
        (((8, 8), (8, 6)), {}, "the 6 columns of w"),
        (((8, 8), (9, 8)), {}, r"shapes \(m, k\) and \(k, n\)"),
        (((96, 8), (8, 8)), dict(bm=16), "divides a chip's 24 rows"),
    ],
)
def test_bad_arguments(shapes, keywords, message):
    program = partial(kernels.collective_matmul, **keywords)
    with pytest.raises(tpusim.Error, match=message):
        tpusim.run(program, *(Shape(shape, "bf16") for shape in shapes), topology="2x2")
