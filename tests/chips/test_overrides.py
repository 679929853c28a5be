"""Keyword overrides, good and bad."""

import ml_dtypes
import numpy as np
import pytest

from tpusim.chips import chip
from tpusim.chips.model import FIGURES
from tpusim.errors import Error
from tpusim.numerics.formats import BF16, INT8

MIB = 2**20


def test_an_override_is_the_users_and_leaves_the_preset_alone():
    small = chip("v5e", mxu_size=64)
    assert small.peak_flops() == chip("v5e").peak_flops() / 4
    assert small.sources["mxu_size"] == ("user", "an override")
    assert small.sources["clock_hz"] == chip("v5e").sources["clock_hz"]


def test_whole_floats_and_numpy_scalars_become_plain_numbers():
    mine = chip(
        "v5e",
        vmem_bytes=16e6,
        mxus=np.int8(2),
        vregs=np.float32(16),
        clock_hz=np.int64(10**9),
        cores_share_hbm=np.False_,
    )
    figures = (mine.vmem_bytes, mine.mxus, mine.vregs, mine.clock_hz, mine.cores_share_hbm)
    assert figures == (16_000_000, 2, 16, 1e9, False)
    assert [type(figure) for figure in figures] == [int, int, int, float, bool]


def test_dtypes_merge_key_by_key():
    mine = chip("v7", dtypes={"int8": "widened", ml_dtypes.float8_e5m2: "Native"})
    assert (
        mine.dtypes
        == {**chip("v7").dtypes, "e5m2": "native", "int8": "widened"}
        != chip("v7").dtypes
    )
    assert (mine.dtypes["bf16"], mine.dtypes["e4m3"]) == ("native", "double")
    assert mine.operand_format(INT8) is BF16
    bases = [mine.sources[f"dtypes.{name}"].basis for name in ("int8", "e4m3")]
    assert bases == ["user", "published"]


def test_an_inherited_vmem_limit_follows_vmem_down_but_not_up():
    assert chip("v5e", vmem_bytes=4 * MIB).vmem_limit_bytes == 4 * MIB
    assert chip("v5e", vmem_bytes=4 * MIB).sources["vmem_limit_bytes"].basis == "derived"
    assert chip("v5e", vmem_bytes=256 * MIB).vmem_limit_bytes == 16 * MIB


def test_push_and_pop_slots_follow_the_mxus_until_they_are_set():
    assert (chip("v5e").push_slots, chip("v5e", mxus=8).pop_slots) == (4, 8)
    assert chip("v3", mxus=8).push_slots == 1
    fixed = chip(chip("v5e", push_slots=2), mxus=8)
    assert (fixed.push_slots, fixed.pop_slots) == (2, 8)


SWITCHES = ("cores_share_hbm", "mxu_integer_rows", "mxu_widens_rows", "ici_overlaps_reduce_scatter")


@pytest.mark.parametrize("key", SWITCHES)
def test_a_switch_takes_no_number(key):
    with pytest.raises(Error, match=f"{key} is 1; it must be true or false"):
        chip("v5e", **{key: 1})


@pytest.mark.parametrize("key", [key for key in FIGURES if key not in SWITCHES])
def test_every_number_is_checked(key):
    bad = [-1, float("nan"), float("inf"), 1e30, 10**400, 10**5000, True, np.True_, "4", None, [4]]
    may_be_zero = (
        "cmem_bytes",
        "hbm_run_bytes",
        "dma_write_hold",
        "ici_dimensions",
        "sparse_cores",
    )
    if not key.endswith((*may_be_zero, "_seconds", "_joules", "_watts")):
        bad.append(0)
    for value in bad:
        with pytest.raises(Error, match=rf"^chip v5e: {key} is [^\n]{{1,60}}; it must be a .*\Z"):
            chip("v5e", **{key: value})


@pytest.mark.parametrize(
    ("key", "last", "past"),
    [
        ("cores", 16, 17),
        ("mxus", 64, 65),
        ("mxu_size", 1024, 1025),
        ("mxu_rows_per_cycle", 16, 17),
        ("mxu_fifo_rows", 32, 31),
        ("vregs", 8, 7),
        ("hbm_efficiency", 1, 1.001),
        ("dma_latency_seconds", 0, -1e-9),
        ("local_dma_latency_seconds", 0, -1e-9),
        ("signal_cycles", 1, 0),
        ("hbm_channels", 64, 65),
        ("hbm_run_bytes", 0, -1),
        ("vmem_limit_bytes", 128 * MIB, 128 * MIB + 1),
    ],
)
def test_both_sides_of_a_limit(key, last, past):
    assert getattr(chip("v5e", **{key: last}), key) == last
    with pytest.raises(Error, match=key):
        chip("v5e", **{key: past})


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"mxu_sise": 64}, "unknown key 'mxu_sise'; did you mean 'mxu_size'"),
        ({"mxus": 2.5}, "mxus is 2.5; it must be a whole number from 1 to 64"),
        ({"clock_hz": 1.5}, r"clock_hz is 1.5; it must be a number from 1e\+06"),
        ({"hbm_bandwidth": 819}, "bytes a second"),
        ({"hbm_efficiency": 1e-300}, "leaves under 1000 bytes/s"),
        ({"cores_share_hbm": 1}, "true or false"),
        ({"name": "a\nb"}, "one line"),
        ({"notes": 3}, "must be text"),
        ({"ici_dimensions": 1}, "ici_dimensions is 1; it must be 2 or 3, or 0"),
        ({"ulps": 3}, "must be a table"),
        ({"ulps": {"f32": {"tahn": 1}}}, "f32.tanh"),
        ({"ulps": {"f32.exp": -1}}, "from 0 to"),
        ({"dtypes": "int8"}, "must be a table"),
        ({"dtypes": {"int88": "native"}}, "no entry 'int88'; did you mean 'int8'"),
        ({"dtypes": {"f32": "native"}}, "no entry 'f32'"),
        ({"dtypes": {"int8": "widen"}}, "did you mean 'widened'"),
        ({"dtypes": {"int8": "native", "i8": "double"}}, "int8 is given twice"),
        ({"dtypes": {"bf16": "refused"}}, "widening e4m3 needs a native bf16"),
        ({"dtypes": {"bf16": "widened"}}, "needs a native bf16"),
        ({"dtypes": dict.fromkeys(["bf16", "e4m3", "e5m2", "int8"], "refused")}, "every dtype"),
    ],
)
def test_bad_overrides(overrides, message):
    with pytest.raises(Error, match=message):
        chip("v5e", **overrides)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("v6", "unknown chip 'v6'; did you mean 'v6e'"),
        ("", "unknown chip ''"),
        ("_defaults", "unknown chip"),
        ("nowhere.toml", "there is no chip file 'nowhere.toml'"),
        (5, "the chip is 5; give a Chip"),
    ],
)
def test_unknown_chips(name, message):
    with pytest.raises(Error, match=message):
        chip(name)
