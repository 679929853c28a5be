"""What one run leaves for the next: the library's lowered kernels, and the collector's settings."""

import gc

import pytest

import tpusim
from tpusim import Shape, kernels
from tpusim.runtime.compiled import forget_compiled

X = Shape((200, 256), "f32")


def test_a_library_kernel_follows_each_runs_options():
    settings = [{}, {"precision": "highest"}, {"fuse": False}, {"chip": "v4"}]
    reused = [tpusim.run(kernels.matmul, X, Shape((256, 128), "f32"), **x) for x in settings * 2]
    for options, result in zip(settings, reused[len(settings) :], strict=True):
        forget_compiled()
        fresh = tpusim.run(kernels.matmul, X, Shape((256, 128), "f32"), **options)
        assert result.cycles == fresh.cycles


def test_a_library_kernel_warns_each_time():
    x = Shape((128, 128), "int8")
    for _ in range(2):
        with pytest.raises(tpusim.Error, match="cannot multiply int8"):
            tpusim.run(kernels.matmul, x, x, chip="v4", strict=True)


def test_a_failed_trace_restores_the_garbage_collector():
    before = gc.get_threshold()
    with pytest.raises(tpusim.Error, match="must return arrays"):
        tpusim.run(lambda x: None, X)
    assert gc.get_threshold() == before
