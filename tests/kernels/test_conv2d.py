from functools import partial

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import tpusim
from tests.kernels.checks import checked, f64, normal
from tests.strategies import random_array
from tpusim import Shape, kernels


def plain(x, w, stride, padding):
    widths = []
    for size, taps in zip(x.shape[1:3], w.shape[:2], strict=True):
        total = max(taps - (size % stride or stride), 0)
        named = {"same": (total // 2, total - total // 2), "valid": (0, 0)}
        widths.append(named.get(padding, (padding, padding)))
    padded = np.pad(f64(x), [(0, 0), *widths, (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, w.shape[:2], (1, 2))
    return np.einsum("byxcij,ijcf->byxf", windows[:, ::stride, ::stride], f64(w), optimize=True)


@settings(max_examples=35)
@given(
    st.tuples(st.integers(1, 3), st.integers(1, 7), st.sampled_from([1, 6, 19, 41])),
    st.tuples(st.integers(1, 3), st.integers(1, 4), *[st.sampled_from([3, 130])] * 2),
    st.integers(1, 3),
    st.sampled_from(["same", "valid", 1, 9]),
    st.fixed_dictionaries({}, optional=dict(bb=st.just(2), bh=st.just(2), bw=st.just(8))),
    st.sampled_from([None, 128]),
    st.sampled_from(["bf16", "int8"]),
)
def test_any_shape(images, filters, stride, padding, tiles, channels, dtype):
    overhang = max(filters[0] - images[1], filters[1] - images[2])
    assume(padding == "same" or overhang <= (0 if padding == "valid" else 2 * padding))
    x, w = random_array((*images, filters[2]), dtype), random_array(filters, dtype, 1)
    expected = plain(x, w, stride, padding)
    keywords = dict(stride=stride, padding=padding, bk=channels, bn=channels, **tiles)
    result = checked(kernels.conv2d, (x, w), expected, chip="v4", **keywords)
    assert result.flops == 2 * expected.size * w[..., 0].size


@pytest.mark.parametrize(
    ("size", "filters", "stride"),
    [
        pytest.param(224, (7, 7, 3, 64), 2, marks=pytest.mark.slow),
        (56, (3, 3, 64, 64), 1),
        (14, (1, 1, 1024, 2048), 2),
        (7, (3, 3, 512, 512), 1),
    ],
)
def test_layers_of_resnet_50(size, filters, stride):
    x, w = normal((1, size, size, filters[2])), normal(filters, seed=1)
    checked(kernels.conv2d, (x, w), plain(x, w, stride, "same"), stride=stride)


def test_only_the_rows_under_the_filter_are_read_and_no_patches():
    x = Shape((1, 16, 16, 128), "bf16")
    for taps, stride, rows in ((3, 1, 16), (1, 2, 8)):
        w = Shape((taps, taps, 128, 128), "bf16")
        result = tpusim.run(partial(kernels.conv2d, stride=stride, padding="valid"), x, w)
        assert result.traffic["hbm_read"] == 2 * (rows * 16 * 128 + w.size)
