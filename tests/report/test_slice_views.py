"""The result of a run on a slice, and each view of it."""

import json
import pickle
from collections import defaultdict
from itertools import pairwise

import numpy as np
import pytest

import tpusim
from tests.runtime.sharded_programs import mlp, on_ring, psum, shift
from tpusim import Shape, nn
from tpusim.profiler.timeline import Slice, Track
from tpusim.profiler.whole_tracks import within
from tpusim.runtime.result_views import timeline_of, window_of

SHAPES = Shape((512, 256), "bf16"), Shape((256, 1024), "bf16"), Shape((1024, 256), "bf16")


@pytest.fixture(scope="module")
def result():
    return tpusim.run(mlp, *SHAPES, topology="2x2")


def traced(result, path):
    """Each process's tracks, by name, with their events."""
    result.save_trace(path / "trace.json")
    events = json.loads((path / "trace.json").read_text())["traceEvents"]
    names = {x.get("tid", x["pid"]): x["args"]["name"] for x in events if "_name" in x["name"]}
    found = defaultdict(lambda: defaultdict(list))
    for event in (event for event in events if event["ph"] == "X"):
        found[names[event["pid"]]][names[event["tid"]]].append(event)
    return found


def test_the_figures_add_up(result):
    assert result.flops == 2 * 2 * 512 * 256 * 1024
    assert result.utilization == pytest.approx(
        result.flops / result.seconds / (4 * result.chip.peak_flops())
    )
    assert result.chip_cycles == (result.cycles,) * 4
    assert result.cycles == sum(result.breakdown.values()) == sum(x.cycles for x in result.ops)
    assert result.profile.cycles == result.cycles
    moved = result.traffic["hbm_read"] + result.traffic["hbm_write"]
    assert moved == 4 * sum(row.hbm_bytes for row in result.ops)
    assert result.energy["hbm"] == pytest.approx(moved * result.chip.hbm_byte_joules)
    assert result.energy["static"] == pytest.approx(4 * result.seconds * result.chip.idle_watts)


def test_a_collective_has_a_row_and_a_line(result):
    (collective,) = result.collectives
    row = result.ops[collective.op]
    assert row.name == "all_reduce" and row.source.startswith("sharded_programs.py:")
    (line,) = (line for line in result.profile.lines if line.location == row.source)
    assert line.breakdown["sync_wait"] == row.cycles == collective.stall_cycles > 0


def test_the_json_only_adds_to_one_chips(result):
    run, alone = json.loads(json.dumps(result.to_dict())), tpusim.run(mlp, *SHAPES)
    assert run == result.to_dict() and run.keys() > alone.to_dict().keys()
    assert (run["topology"], run["mesh"], run["chips"]) == ("2x2", {"x": 2, "y": 2}, 4)
    assert run["outputs"] == [{"shape": [512, 256], "dtype": "f32"}]
    assert [link["link"] for link in run["links"]] == ["0,0+y", "0,1-y", "1,0+y", "1,1-y"]
    assert run["measured_error"] is None and "programs on several chips" in run["accuracy"]
    assert str(tpusim.diff(alone, run)).startswith("From mlp on v5e to mlp on v5e 2x2")
    assert (alone.topology, alone.mesh, alone.chip_cycles) == (None, {}, (alone.cycles,))


def test_the_summary_names_the_slice_and_its_collectives(result):
    words = " ".join(str(result).split())
    assert "2x2, as the mesh x=2, y=2" in words and "all_reduce over y" in words
    assert "waiting for other chips" in words and "Bound by the interconnect" in words
    assert max(map(len, str(result).split("\n"))) <= 80


def test_a_pickled_result_keeps_its_views(result, tmp_path):
    copy = pickle.loads(pickle.dumps(result))
    assert copy.to_dict() == result.to_dict()
    assert traced(copy, tmp_path) == traced(result, tmp_path)


def test_the_trace_shows_every_chip_and_each_used_link(result, tmp_path):
    trace = traced(result, tmp_path)
    assert list(trace) == ["Chip 0", "Chip 1", "Chip 2", "Chip 3", "Links"]
    assert {"Core 0: MXU 0", "Core 0: Collective waits"} <= trace["Chip 3"].keys()
    sent = {name: sum(x["args"]["bytes"] for x in own) for name, own in trace["Links"].items()}
    assert sent == {link["link"]: link["bytes"] for link in result.links}


def test_a_kernels_copies_are_on_the_links_too(tmp_path):
    result = tpusim.run(tpusim.kernels.all_gather, Shape((1024, 512), "f32"), topology="2x2")
    trace = traced(result, tmp_path)
    sent = {
        name: sum(x["args"].get("bytes", 0) for x in own) for name, own in trace["Links"].items()
    }
    assert sent == {link["link"]: link["bytes"] for link in result.links}
    assert sum(sent.values()) == 3 * (2 << 20) and result.bound == "interconnect"
    assert pickle.loads(pickle.dumps(result)).to_dict() == result.to_dict()


@pytest.mark.parametrize(
    ("kernel", "shapes"),
    [(tpusim.kernels.all_gather, SHAPES[:1]), (tpusim.kernels.collective_matmul, SHAPES[:2])],
)
def test_copies_between_chips_stay_out_of_a_chips_own_queues(kernel, shapes, tmp_path):
    result = tpusim.run(kernel, *shapes, topology="2x2")
    tracks = traced(result, tmp_path)["Chip 0"]
    for name, events in tracks.items():
        assert all(("between chips" in x["name"]) == ("Remote" in name) for x in events)
        spans = [(x["args"]["cycle"], x["args"]["cycles"]) for x in events if "DMA" in name]
        assert all(cycles > 0 for _, cycles in spans)
        assert all(start + cycles <= later for (start, cycles), (later, _) in pairwise(spans))
    at_both_ends = 2 * sum(link["bytes"] for link in result.links)
    assert 4 * sum(x["args"]["bytes"] for x in tracks["DMA queues: Remote"]) == at_both_ends
    moved = result.traffic["hbm_read"] + result.traffic["hbm_write"]
    assert 4 * timeline_of(result, 10_000).hbm_bytes.sum() == pytest.approx(moved)
    longest = max(window_of(result, (0, 10_000)).cores[0].stalls, key=lambda x: x.end - x.start)
    assert "the links" in longest.why and "queue" not in longest.why


def test_the_timeline_accounts_for_the_wait(result):
    timeline, (collective,) = timeline_of(result, 10_000), result.collectives
    waits = timeline.busy[Track("Core 0", "Collective waits", "idle")]
    assert waits @ np.diff(timeline.edges) == pytest.approx(collective.stall_cycles)
    assert not any("SparseCore" in track.name for track in timeline.busy)
    assert sum(track.group == "Links" for track in timeline.busy) == 4
    (stall,) = window_of(result, (collective.end - 10, collective.end)).cores[0].stalls
    assert stall.what.startswith("the all_reduce over y")


def test_slices_never_overlap_and_keep_their_bytes():
    slices = [Slice(at * 3, at * 3 + at % 7 + 1, "send", size_bytes=1) for at in range(100)]
    for most in (1, 7, 1000):
        fitted = within(slices, most)
        assert len(fitted) <= most and sum(x.size_bytes for x in fitted) == 100
        assert all(a.start < a.end <= b.start for a, b in pairwise(fitted))


@pytest.mark.slow
def test_a_long_run_on_many_chips_has_a_trace_of_bounded_size(tmp_path):
    def program(x):
        return nn.fori_loop(0, 300, lambda _, y: psum(shift(y, "x") + 1, "y"), x)

    sharded = tpusim.pod.per_chip(program, [()], [()])
    result = tpusim.run(sharded, Shape((8, 128), "f32"), topology="16x16")
    trace = traced(result, tmp_path)
    assert len(trace) == 257 and len(trace["Links"]) == len(result.links)
    assert sum(len(x) for group in trace.values() for x in group.values()) < 150_000


@pytest.mark.slow
def test_the_page_the_plot_and_the_advice(tmp_path):
    result = tpusim.run(on_ring(lambda x: psum(x * 2)), Shape((4096, 512), "f32"), topology=4)
    assert "Storing the inputs as bf16" in [advice.change for advice in result.advice]
    result.save_html(tmp_path / "page.html")
    assert "all_reduce over i" in (tmp_path / "page.html").read_text()
    assert "as the mesh i=4" in result._repr_html_()
    labels = [label.get_text() for label in result.plot().axes[0].get_yticklabels()]
    assert {"Kernels: Chip 3", "Links: 0,0+x", "Collective waits"} <= set(labels)
