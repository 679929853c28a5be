import json
from collections import defaultdict
from functools import partial
from itertools import pairwise

import pytest
from ml_dtypes import bfloat16

import tpusim
from tpusim import Shape, kernels
from tpusim.report import perfetto

X = Shape((512, 512), bfloat16)


def traced(result, folder):
    """The trace, and its slices by process and thread. No two of a thread may overlap."""
    result.save_trace(folder / "t.json")
    trace, names, tracks = json.loads((folder / "t.json").read_bytes()), {}, defaultdict(list)
    for event in trace["traceEvents"]:
        if event["name"] in ("process_name", "thread_name"):
            names[event["pid"], event.get("tid")] = event["args"]["name"]
        elif event["ph"] == "X":
            tracks[names[event["pid"], None], names[event["pid"], event["tid"]]].append(event)
    for slices in tracks.values():
        spans = [(round(1000 * each["ts"]), round(1000 * each["dur"])) for each in slices]
        assert all(0 <= length <= later - start for (start, length), (later, _) in pairwise(spans))
    return trace, tracks


def test_tracks_times_and_details(tmp_path):
    result = tpusim.run(partial(kernels.matmul, bm=128), X, X, chip="v3")
    trace, tracks = traced(result, tmp_path)
    units = ("Grid steps", "MXU 0", "MXU 1", "VPU", "Load/store", "Scalar", "Stalls")
    assert set(tracks) == {
        *((f"Core {core}", unit) for core in (0, 1) for unit in units),
        *(("DMA queues", f"HBM {core}") for core in (0, 1)),
        ("Program", "Kernels"),
    }
    assert tracks["Program", "Kernels"][0]["dur"] == pytest.approx(result.seconds * 1e6, abs=1e-3)
    assert trace["otherData"]["left_out"] == "nothing"
    assert "a_block @ b_block" in tracks["Core 1", "MXU 0"][0]["args"]["source"]
    written = tracks["DMA queues", "HBM 1"][-1]
    assert written["name"] == "out_ref: VMEM to HBM"
    assert (written["args"]["bytes"], written["args"]["step"]) == (128 * 512 * 4, "[3, 0, 0]")


def test_a_long_run_is_merged_to_the_bound_and_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(perfetto, "MAX_SLICES", 500)
    result = tpusim.run(partial(kernels.matmul, bm=8, bk=128, bn=128), X, X)
    trace, tracks = traced(result, tmp_path)
    assert sum(map(len, tracks.values())) <= 2 * 500 + 1
    assert "averaged over bins" in trace["otherData"]["left_out"]
    last = tracks["Core 0", "Stalls"][-1]
    assert last["name"].startswith("merged")
    assert last["args"]["cycle"] + last["args"]["cycles"] == result.cycles
