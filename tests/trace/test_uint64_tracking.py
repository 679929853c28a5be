"""Arithmetic that NumPy does in uint64, which the machine lacks, warns, and other uses do not."""

import warnings

import numpy as np
import pytest

import tpusim
from tpusim import nn
from tpusim.ir import source_locations

TABLE = np.arange(512, dtype=np.float32).reshape(256, 2)


def updated(x):
    x += 100
    return x


MAY_WRAP = {
    "sum of two": lambda x: x + x,
    "invert": lambda x: ~x,
    "after data movement": lambda x: np.concatenate([x.T[::-1], x.T]).reshape(-1) - 4,
    "after a choice": lambda x: np.where(x > 5, x, 0).max(0) * 3,
    "matmul": lambda x: x @ x,
    "diff": lambda x: np.diff(x),
    "in place": updated,
}
EXACT = {
    "scaled": lambda x: x / 255 - 0.5,
    "cast": lambda x: x.astype(np.int32) - 128,
    "beside an int32": lambda x: x * np.int64(3) - 1,
    "by dtype": lambda x: np.sum(x, 0, dtype=np.int32) - 1000,
    "sums": lambda x: x.sum(0) + np.add.reduce(x) + x.cumsum(1)[0],
    "indices": lambda x: x.argmax(0) - 1,
    "bits": lambda x: (x >> 4) & 3 | x // 7 % 2,
    "lookup": lambda x: nn.embedding(TABLE, x),
    "one-hot": lambda x: np.eye(256)[x],
    "mean": lambda x: x.mean() - np.median(x),
}


@pytest.fixture(autouse=True)
def forget_earlier_warnings():
    source_locations._warned.clear()


@pytest.mark.parametrize("name", MAY_WRAP)
def test_arithmetic_that_may_wrap_warns_with_its_line(name):
    x = np.array([[200, 100], [3, 0]], np.uint64)
    with pytest.warns(
        UserWarning, match=r"test_uint64_tracking\.py:\d+: NumPy computes this in uint64"
    ):
        tpusim.compile(lambda tree: MAY_WRAP[name](tree["x"]), {"x": x})


@pytest.mark.parametrize("dtype", [np.uint8, np.uint64])
@pytest.mark.parametrize("name", EXACT)
def test_other_uses_are_silent_and_right(name, dtype):
    x = np.array([[200, 100], [3, 0]], dtype)
    with warnings.catch_warnings(action="error"):
        found = tpusim.run(EXACT[name], x).output
    np.testing.assert_allclose(found, EXACT[name](x), rtol=1e-6)
