import json
import math
import pickle
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tpusim
from tpusim import pod
from tpusim.ici.collectives import OPS, among, simulate
from tpusim.ici.logical_mesh import device_chips, groups, lay_mesh, named_factors
from tpusim.ici.topology import make_slice

HOP, V4_LINK, V5P_LINK = 1e-6, 45e9, 90e9
GIB = 2**30


def seconds(op, nbytes, chip, *args, **options):
    """On the links, which is what the closed forms give."""
    whole = pod.collective(op, nbytes, chip, *args, **options).seconds
    return whole - tpusim.chip(chip).ici_launch_seconds


def sliced(chip, topology):
    return make_slice(tpusim.chip(chip), topology)


def distances(slice_, source=0):
    table, found = slice_.neighbours().reshape(slice_.chips, -1), np.full(slice_.chips, -1)
    edge, hops = np.array([source]), 0
    while len(edge):
        found[edge], hops = hops, hops + 1
        edge = np.unique([far for far in table[edge].ravel() if far >= 0 and found[far] < 0])
    return found


@pytest.mark.parametrize(
    ("topology", "axes"),
    [((4, 4, 4), (0,)), ((4, 4, 4), (0, 1)), ((4, 8, 12), (2,)), ((16, 20, 28), (0, 1, 2))],
)
@pytest.mark.parametrize("nbytes", [64, GIB])
def test_wrapped_axes_match_the_closed_forms(topology, axes, nbytes):
    members = math.prod(topology[axis] for axis in axes)
    hops, wire = HOP * sum(topology[axis] / 2 for axis in axes), nbytes / (2 * V5P_LINK * len(axes))
    for op, times in (("all_gather", 1), ("reduce_scatter", 1), ("all_reduce", 2)):
        # The closed form also sends a chip its own shard, which matters little in a large group.
        slack = 0.02 if len(axes) == 1 else 0.02 + 1 / members
        expected = pytest.approx(times * max(hops, wire), rel=slack)
        assert seconds(op, nbytes, "v5p", topology, axes) == expected


@pytest.mark.parametrize("length", [2, 4, 8])
@pytest.mark.parametrize("nbytes", [64, GIB])
def test_an_open_axis_matches_the_closed_form(length, nbytes):
    expected = (length - 1) * max(HOP, nbytes / (length * V4_LINK))
    assert seconds("all_gather", nbytes, "v5e", (length, 4), 0) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("topology", "axes", "members"), [("2x4", None, 8), ("8x8", None, 64), ("16x16", "x:4,y:2", 8)]
)
def test_an_open_grid_keeps_both_links_of_its_corners_busy(topology, axes, members):
    least = GIB * (1 - 1 / members) / (2 * V4_LINK)
    for op, times in (("all_gather", 1), ("reduce_scatter", 1), ("all_reduce", 2)):
        assert seconds(op, GIB, "v5e", topology, axes) == pytest.approx(times * least)


def test_a_small_array_crosses_an_open_grid_by_the_fewest_hops():
    assert seconds("all_gather", 64, "v5e", "8x8") == pytest.approx(14 * HOP, rel=1e-3)


@pytest.mark.parametrize("length", [4, 8, 16])
def test_all_to_all_on_a_ring_takes_a_quarter_of_a_gather(length):
    expected = GIB / (2 * V4_LINK) / 4
    assert seconds("all_to_all", GIB, "v4", (length, 4, 4), "x") == pytest.approx(expected)


@pytest.mark.parametrize(
    ("case", "microseconds"),
    [
        (("all_gather", 2048 * 8192 * 2, "v5e", "4x4", "x"), 559),
        (("all_gather", 256 * 256 * 2, "v5e", "4x4", "x"), 3),
        (("all_gather", 2**21, "v4", "4x4x4", "x"), 23.3),
        (("all_gather", 2**23, "v4", "4x4x4", "xy"), 46.6),
        (("all_reduce", 2**19, "v4", "4x4x4", "x"), 11.65),
    ],
)
def test_the_worked_examples_of_the_scaling_book(case, microseconds):
    assert seconds(*case) == pytest.approx(microseconds * 1e-6, rel=1e-3)


@pytest.mark.parametrize(("topology", "measured"), [("4x4x8", 1.63), ("4x8x8", 1.31)])
def test_a_twist_speeds_all_to_all_up_about_as_measured(topology, measured):
    plain, twisted = (seconds("all_to_all", GIB, "v4", topology + t) for t in ("", "_twisted"))
    assert measured < plain / twisted < 1.08 * measured


@pytest.mark.parametrize(
    ("chip", "topology"), [("v4", "4x4x8_twisted"), ("v4", "4x8x8_twisted"), ("v5e", "4x16")]
)
def test_all_to_all_takes_only_shortest_ways(chip, topology):
    slice_ = sliced(chip, topology)
    sources = [0] if slice_.twisted else range(slice_.chips)
    mean_hops = np.mean([distances(slice_, source) for source in sources])
    carried = pod.collective("all_to_all", GIB, chip, topology).link_bytes.sum()
    assert carried == pytest.approx(GIB * mean_hops)


@pytest.mark.parametrize(
    ("chip", "topology"),
    [("v4", "4x4x8_twisted"), ("v4", "2x2x4"), ("v5e", "4x16"), ("v5e", "4x6")],
)
def test_a_gather_brings_each_chip_every_other_shard_once(chip, topology):
    slice_ = sliced(chip, topology)
    carried = pod.collective("all_gather", GIB, chip, topology).link_bytes
    ends = slice_.neighbours()
    received = np.bincount(ends[ends >= 0], carried.ravel()[ends >= 0])
    assert received == pytest.approx(GIB * (1 - 1 / slice_.chips))


@pytest.mark.parametrize(
    ("chip", "topology", "wraps"),
    [
        ("v5e", "8x16", (False, True)),
        ("v6e", "16x16", (True, True)),
        ("v4", "2x4x4", (False,) * 3),
        ("v5p", "4x4x8", (True,) * 3),
    ],
)
def test_each_chip_wraps_by_its_own_rule(chip, topology, wraps):
    assert sliced(chip, topology).wraps == wraps


def test_the_diameter_is_the_sum_of_half_the_axes():
    assert distances(sliced("v4", "16x16x16")).max() == 24


def test_part_of_a_ring_is_a_line_and_strided_groups_share_links():
    line = 3 * GIB / (4 * V4_LINK)
    assert seconds("all_gather", GIB, "v5e", "16x16", "x:4") == pytest.approx(line)
    assert seconds("all_gather", GIB, "v5e", "16x16", "x:4:2") == pytest.approx(2 * line)
    ring = seconds("all_gather", GIB, "v5e", "16x16", "x")
    assert seconds("all_gather", GIB, "v5e", "16x16", "x:4, x:4:4") == ring
    assert seconds("all_gather", GIB, "v5e", "16x16", "x:4:4") == pytest.approx(4 * ring)


@pytest.mark.parametrize("op", OPS[:4])
@pytest.mark.parametrize(
    ("topology", "axes"),
    [("4x4x8", "x:2,z"), ("4x4x8_twisted", None), ("4x4x8", "y,z:2:2"), ("4x8x8", "y:4,z:2:2")],
)
def test_symmetry_changes_no_result(op, topology, axes):
    slice_ = sliced("v4", topology)
    factors = named_factors(slice_, axes)
    tile = simulate(op, 2**24, slice_, factors)
    whole = simulate(op, 2**24, slice_, factors, use_symmetry=False)
    assert tile.seconds == pytest.approx(whole.seconds)
    assert tile.link_bytes == pytest.approx(whole.link_bytes)


def test_permutes_contend_for_a_link():
    shard = GIB / 8 / V4_LINK
    for pairs, times in (([(0, 1), (2, 3)], 1), ([(0, 2), (1, 3)], 2), ([(0, 2), (3, 1)], 1)):
        assert seconds("permute", GIB, "v5e", "8x1", pairs=pairs) == pytest.approx(times * shard)


@pytest.mark.parametrize("op", OPS)
def test_a_collective_is_launched_once_and_not_at_all_on_one_chip(op):
    instant, slow = (tpusim.chip("v4", ici_launch_seconds=time) for time in (0, 1e-3))
    before, after = (pod.collective(op, 2**24, chip, "2x4x4") for chip in (instant, slow))
    assert after.seconds == pytest.approx(before.seconds + 1e-3)
    assert (before.bound, after.bound) == ("bandwidth", "latency")
    assert pod.collective(op, 2**24, slow, "1x4x4", "x").seconds == 0
    assert among(op, 2**24, make_slice(slow, "2x4x4"), [[3], [5]]).seconds == 0


@pytest.mark.parametrize("op", OPS[:4])
@pytest.mark.parametrize(
    ("topology", "axes"),
    [("4x4x8", "x:2,z"), ("4x4x8_twisted", None), ("4x4x8", "y,z:2:2"), ("2x2x8", "z:2,z:2:4")],
)
def test_listed_groups_that_factors_make_get_their_schedule(op, topology, axes):
    slice_, rng = sliced("v4", topology), np.random.default_rng(0)
    listed = rng.permuted(rng.permutation(groups(slice_, named_factors(slice_, axes))), axis=1)
    found = among(op, 2**24, slice_, listed.tolist())
    expected = pod.collective(op, 2**24, "v4", topology, axes)
    assert found.seconds == expected.seconds
    assert np.array_equal(found.link_bytes, expected.link_bytes.ravel())


@pytest.mark.parametrize("op", OPS)
def test_one_listed_ring_takes_as_long_as_all_of_its_axis(op):
    slice_ = sliced("v5e", "16x16")
    found = among(op, GIB, slice_, [range(16)])
    # Listed groups reach the opposite chip one way only: 36 messages cross a link, and not 32.
    expected = seconds(op, GIB, "v5e", "16x16", "y") * (36 / 32 if op == "all_to_all" else 1)
    assert found.seconds == pytest.approx(slice_.launch_seconds + expected)
    assert not found.link_bytes[16 * slice_.ports :].any()


def test_scattered_groups_take_shortest_ways_and_share_links():
    slice_ = sliced("v5e", "4x1")
    done = among("all_gather", GIB, slice_, [[0, 3], [1, 2]])
    assert done.link_bytes.sum() == GIB / 2 * 2 * (3 + 1)
    assert done.seconds == pytest.approx(slice_.launch_seconds + GIB / V4_LINK)  # 1 to 2, twice
    used, ends = done.link_bytes > 0, done.link_end_seconds
    assert ends[used] == pytest.approx(slice_.launch_seconds + done.link_busy_seconds[used])
    assert not ends[~used].any()


def test_a_permute_follows_the_order_of_the_members():
    slice_ = sliced("v5e", "2x4")
    wound = among("permute", GIB, slice_, [device_chips(slice_, {"ring": 8})])
    assert wound.link_bytes.sum() == GIB  # one hop each
    assert among("permute", GIB, slice_, [range(8)]).link_bytes.sum() > GIB


def test_a_member_may_send_to_several_or_to_itself_or_to_none():
    permute = partial(among, "permute", GIB, sliced("v5e", "4x1"), [range(4)])
    assert permute([(0, 0), (0, 1), (0, 2)]).link_bytes.sum() == GIB / 4 * (1 + 2)
    assert permute([(1, 1)]).seconds == permute([]).seconds == 0


@pytest.mark.parametrize("listed", [[], [[]], [[0, 1], [2]], [[0, 1], [1, 2]], [[0, 4]], [[0, -1]]])
def test_bad_groups_are_refused(listed):
    with pytest.raises(tpusim.Error, match="groups"):
        among("all_gather", 1, sliced("v5e", "2x2"), listed)


def test_a_slow_link_holds_its_ring_back():
    slow = pod.collective("all_gather", GIB, "v4", "4x4x4", "x", slow_links={"0,0,0+x": 0.25})
    on_links = slow.seconds - slow.to_dict()["launch_seconds"]
    assert on_links == pytest.approx(4 * seconds("all_gather", GIB, "v4", "4x4x4", "x"))
    assert slow.to_dict()["busiest_links"][0]["link"] == "0,0,0+x"


def test_traffic_goes_round_a_dead_link():
    healthy = pod.collective("all_reduce", GIB, "v4", "4x4x4")
    hurt = pod.collective("all_reduce", GIB, "v4", "4x4x4", dead_links=["0,0,0+x"])
    assert hurt.link_bytes[0, 0, 0, 0, 0] == hurt.link_bytes[1, 0, 0, 0, 1] == 0
    rerouted = healthy.link_bytes[0, 0, 0, 0, 0] + healthy.link_bytes[1, 0, 0, 0, 1]
    assert hurt.link_bytes.sum() == pytest.approx(healthy.link_bytes.sum() + 2 * rerouted)
    assert healthy.seconds < hurt.seconds < 2 * healthy.seconds


def test_a_dead_switch_takes_a_cable_from_each_cube():
    report = pod.collective("all_gather", GIB, "v4", "8x8x8", dead_switches=[5]).to_dict()
    assert report["dead_cables"] == report["cubes"] == 8


def test_a_mesh_gives_its_last_axis_the_nearest_chips():
    slice_ = sliced("v5p", "16x20x28")
    layout = lay_mesh(slice_, {"pipeline": 5, "data": 448, "tensor": 4})
    assert all(factor.stride == 1 for factor in layout["tensor"])
    everything = groups(slice_, [factor for factors in layout.values() for factor in factors])
    assert sorted(everything.ravel()) == list(range(8960))


def test_the_error_is_stated_only_for_the_links_that_were_measured():
    def stated(chip):
        return pod.collective("all_gather", GIB, chip, "2x2").to_dict()["accuracy"]

    assert "collectives are off by" in stated("v7")
    for other in ("v5e", tpusim.chip("v7", ici_link_bandwidth=1e9)):
        assert stated(other).endswith("no measured error for collectives")


def test_the_result_is_plain_data_and_a_picture():
    result = pod.collective("All-Reduce", 2**20, "v4", "4 × 4 × 8 twisted")
    assert json.loads(json.dumps(result.to_dict()))["seconds"] == result.seconds
    assert pickle.loads(pickle.dumps(result)).to_dict() == result.to_dict()
    assert "all_reduce of 1 MiB on v4 4x4x8_twisted" in repr(result)
    assert len(result.plot().axes) == 2


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"op": "allgather"}, "did you mean 'all_gather'"),
        ({"nbytes": -1}, "from 0"),
        ({"nbytes": math.nan}, "from 0"),
        ({"chip": "v1"}, "no interconnect"),
        ({"topology": None}, "such as 8x16"),
        ({"topology": "4x4x4"}, "has 3 axes"),
        ({"topology": "32x32"}, "largest v5e pod"),
        ({"topology": "4x8_twisted"}, "cannot be twisted"),
        ({"axes": "z"}, "no axis 'z'"),
        ({"axes": "xx"}, "overlap"),
        ({"axes": "x:3"}, "divide"),
        ({"axes": "x:0"}, "no axis"),
        ({"pairs": [(0, 1)]}, "takes no pairs"),
        ({"op": "permute", "pairs": [(0, 1), (2, 1)]}, "receives twice"),
        ({"dead_links": ["3,0+x"]}, "ends there"),
        ({"dead_links": ["0,0+x", "0,0+y"]}, "cut chip 0,0 off"),
        ({"slow_links": {"0,0+x": 2}}, "share of its bandwidth"),
        ({"dead_switches": [0]}, "no optical switches"),
    ],
)
def test_bad_input_is_named(options, cause):
    with pytest.raises(tpusim.Error, match=cause):
        pod.collective(**{"op": "all_gather", "nbytes": 1, "topology": "4x4"} | options)


JUNK = st.recursive(
    st.none() | st.integers(-1, 4) | st.floats() | st.text("xy0124:,+- ", max_size=6),
    lambda inner: st.lists(inner, max_size=3),
    max_leaves=5,
)
KEYWORDS = ["nbytes", "topology", "axes", "pairs", "dead_links", "slow_links", "dead_switches"]


@settings(max_examples=200)
@given(st.sampled_from(OPS), st.sampled_from(KEYWORDS), JUNK)
def test_any_argument_gives_a_time_or_an_error(op, name, value):
    try:
        result = pod.collective(op, **{"nbytes": 1, "topology": "4x4", name: value})
    except tpusim.Error:
        return
    assert 0 <= result.to_dict()["seconds"] < math.inf
