"""The VMEM that a run reports includes the arrays that stay on the chip between kernels."""

import json
import re
from pathlib import Path

import numpy as np

import tpusim
from tpusim.errors import format_bytes
from tpusim.report.page import card
from tpusim.report.summary import summary

X, W = tpusim.Shape((1024, 128), "f32"), tpusim.Shape((128, 128), "f32")
HIDDEN_BYTES = 1024 * 128 * 4


def layers(x, w):
    return np.tanh(x @ w) @ w


def words(run):
    return " ".join(summary(run).split())


def test_every_view_counts_them(tmp_path):
    result = tpusim.run(layers, X, W)
    run, buffers = result.to_dict(), [kernel.vmem_bytes for kernel in result.kernels]
    assert result.ops[0].memory == "VMEM"
    assert result.vmem_bytes == run["vmem_bytes"] == max(buffers) + HIDDEN_BYTES
    assert run["resident_bytes"] == {"vmem": HIDDEN_BYTES, "cmem": 0}
    total = format_bytes(result.vmem_bytes)
    assert re.search(f"VMEM {total}: .* 512 KiB for arrays kept", words(run))
    result.save_html(tmp_path / "run.html")
    page = (tmp_path / "run.html").read_text()
    assert total in page and total in card(run) and "kept between kernels" in page
    data = json.loads(re.search(r'application/json">(.*?)</script>', page)[1])
    assert [stage[-1] for stage in data["stages"]] == [size + HIDDEN_BYTES for size in buffers]


def test_arrays_kept_elsewhere_are_not_vmem():
    for options, in_cmem in ((dict(fuse=False), 0), (dict(chip="v4"), HIDDEN_BYTES)):
        result = tpusim.run(layers, X, W, **options)
        assert result.vmem_bytes == max(kernel.vmem_bytes for kernel in result.kernels)
        assert result.to_dict()["resident_bytes"] == {"vmem": 0, "cmem": in_cmem}
        assert ("CMEM 512 KiB" in words(result.to_dict())) == bool(in_cmem)


def test_a_stored_result_without_the_figure_still_shows():
    stored = json.loads((Path(__file__).parents[1] / "released" / "result_1.json").read_text())
    size = format_bytes(stored["vmem_bytes"])
    assert f"VMEM {size} for the largest kernel" in words(stored) and size in card(stored)
