"""The summary and the profile of a program with many layers."""

import io
import json
import sys
from pathlib import Path

import numpy as np
import pytest

import tpusim
from tpusim import Shape, kernels
from tpusim import lang as tl
from tpusim.report.summary import summary

X, W = Shape((16, 128), "bf16"), Shape((128, 128), "bf16")
STORED = Path(__file__).parents[1] / "released" / "result_1.json"


def network(x, weights, name="encoder.layer", product=np.matmul):
    for number, w in enumerate(weights):
        with tl.named_scope(f"{name}.{number}.dense"):
            x = np.tanh(product(x, w)).astype(w.dtype)
    return x


@pytest.fixture(scope="module")
def deep():
    return tpusim.run(network, X, [W] * 40)


def test_printing_gives_the_summary_and_repr_stays_short(deep, monkeypatch):
    assert str(deep) == summary(deep.to_dict())
    assert str(deep).startswith("network on v5e: 40 kernels, 1 core")
    assert "\n" not in repr(deep)
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252"))
    assert str(deep).isascii()


def test_layers_share_a_line(deep):
    words = " ".join(str(deep).split())
    assert f"encoder.layer.*.dense 40 {deep.cycles:,} 100.0%" in words
    assert "encoder.layer.*.dense: dot_general+tanh bf16[16,128] at test_model_summary.py" in words
    assert len(str(deep).splitlines()) < 40
    (line,) = deep.profile.ranked().lines
    assert (line.scope, line.cycles + line.stalls) == ("encoder.layer.*.dense", deep.cycles)
    assert len(deep.profile.lines) == 40


def test_the_picture_has_each_ops_label():
    assert "encoder.layer.1.dense: dot_general+tanh" in tpusim.compile(network, X, [W, W]).picture


def test_long_and_unprintable_scopes_stay_in_their_columns():
    result = tpusim.run(
        lambda x, w: network(x, w, "\x1b[2J" + "very_long/" * 20 + "\n"), X, [W] * 2
    )
    assert max(map(len, str(result).splitlines())) <= 80
    assert "\x1b" not in str(result) + str(result.profile)


def test_many_launches_of_a_kernel_fold_too():
    def chain(x, w):
        for _ in range(12):
            x = kernels.matmul(x, w, out_dtype=x.dtype)
        return x

    text = " ".join(str(tpusim.run(chain, X, W)).split())
    assert "Tiles" not in text
    assert text.count("matmul (test_model_summary.py:") == 2  # in the table, and as the costliest


@pytest.mark.parametrize(
    "bound", ["mxu", "vector", "mxu_latency", "scalar", "hbm_bandwidth", "dma_latency"]
)
def test_a_graph_is_not_told_to_change_tiles(deep, bound):
    text = " ".join(summary(deep.to_dict() | {"bound": bound}).split()).partition("Bound by")[2]
    assert "tile" not in text
    assert text.endswith("is encoder.layer.*.dense: dot_general+tanh.")


@pytest.mark.parametrize("busy", [0.28, 0.9])
def test_fewer_bytes_are_not_oversold_while_hbm_idles(deep, busy):
    text = summary(deep.to_dict() | {"bound": "hbm_bandwidth", "hbm_utilization": busy})
    assert ("But HBM is busy only" in " ".join(text.split())) == (busy < 0.5)


def test_a_stored_result_has_a_summary():
    assert "dot_general+tanh (r.py:4)" in summary(json.loads(STORED.read_text()))


def test_a_bare_kernel_is_titled_by_its_name():
    def double(x_ref, out_ref):
        out_ref[...] = 2 * x_ref[...]

    assert tpusim.run(tl.kernel(double, X), X).to_dict()["name"] == "double"
