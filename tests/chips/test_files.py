"""Users' chip files: the format, `extends`, and files as people really save them."""

from pathlib import Path

import pytest

from tpusim.chips import chip
from tpusim.errors import Error

# Format 1, which every release must go on reading.
SAMPLE = """\
format = 1
extends = "v5e"
name = "little"
mxu_size = 64
clock_hz = { value = 1e9, basis = "assumed", source = "a café napkin" }
notes = '''
Half the array,
same memory.'''

[dtypes]
int8 = "widened"
"""

HEADLINES = """\
clock_hz = 1e9
mxus = 3
mxu_size = 32
hbm_bytes = 1e9
hbm_bandwidth = 100e9
vmem_bytes = 2e6
"""


@pytest.fixture
def save(tmp_path):
    def save(content, name="mine.toml"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


def test_a_file_extends_a_preset(save):
    mine = chip(save(SAMPLE))
    assert mine == chip(
        "v5e",
        name="little",
        mxu_size=64,
        clock_hz=1e9,
        notes="Half the array,\nsame memory.",
        dtypes={"int8": "widened"},
    )
    assert mine.sources["mxu_size"] == ("user", "mine.toml")
    assert mine.sources["clock_hz"] == ("assumed", "a café napkin")
    assert mine.sources["mxus"] == chip("v5e").sources["mxus"]


def test_the_headline_figures_are_enough(save):
    mine = chip(str(save(HEADLINES)))
    assert (mine.name, mine.peak_flops()) == ("mine", 3 * 32 * 32 * 2 * 1e9)
    assert (mine.pop_slots, mine.vmem_limit_bytes) == (3, 2_000_000)
    assert mine.sources["branch_cycles"].basis == "assumed"


def test_extends_is_relative_to_the_file(save):
    save(SAMPLE, "base.toml")
    child = chip(save('extends = "../base.toml"\ndtypes.e4m3 = "double"', "sub/child.toml"), mxus=1)
    assert (child.name, child.mxu_size, child.mxus) == ("child", 64, 1)
    assert (child.dtypes["int8"], child.dtypes["e4m3"]) == ("widened", "double")
    assert child.sources["mxu_size"] == ("user", "base.toml")


def test_an_edited_file_is_read_again(save):
    assert chip(save(SAMPLE)).mxu_size == 64
    assert chip(save(SAMPLE.replace("64", "32"))).mxu_size == 32


def test_a_name_means_the_preset_and_a_path_the_file(save, monkeypatch):
    monkeypatch.chdir(save(HEADLINES, "v5e").parent)
    assert [chip(name).mxus for name in ("v5e", "./v5e", Path("v5e"), Path("v3"))] == [4, 3, 3, 2]


def test_a_circle_of_extends(save):
    save('extends = "a.toml"', "b.toml")
    with pytest.raises(Error, match=r"circle \('a.toml' -> 'b.toml' -> 'a.toml'\)"):
        chip(save('extends = "b.toml"', "a.toml"))


def test_a_long_chain_of_extends(save):
    parents = ["v5e", *(f"{index}.toml" for index in range(32))]
    paths = [save(f'extends = "{parent}"', f"{i}.toml") for i, parent in enumerate(parents)]
    assert chip(paths[31]).mxus == 4
    with pytest.raises(Error, match="over 32 files"):
        chip(paths[32])


def test_the_file_at_fault_is_named(save):
    save('extends = "v5e"\ncores = 0', "base.toml")
    with pytest.raises(Error, match=r"^chip file '[^']*base.toml': cores is 0"):
        chip(save('extends = "base.toml"'))


@pytest.mark.parametrize(
    "content",
    [
        SAMPLE.encode("utf-8-sig"),
        SAMPLE.encode("utf-16"),
        SAMPLE.replace("\n", "\r\n"),
        SAMPLE.replace("\n", "\r"),
        SAMPLE.replace(" = ", "\xa0=\xa0"),
        SAMPLE.replace("format = 1\n", ""),
        SAMPLE.replace("v5e", "V5E").replace("mxu_size", "MXU_Size").replace("int8", "INT8"),
        SAMPLE.replace("[dtypes]", "[DTypes]").replace("widened", "Widened"),
    ],
    ids=["bom", "utf-16", "crlf", "cr", "nbsp", "no format", "case", "case of dtypes"],
)
def test_files_as_people_save_them(save, content):
    assert chip(save(content, "saved.toml")) == chip(save(SAMPLE))


def test_a_name_may_be_any_one_line(save):
    name = "Büro 👨\u200d💻"
    assert chip(save(SAMPLE.replace("little", name))).name == name


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no value for clock_hz, mxus, mxu_size, hbm_bytes, hbm_bandwidth, vmem_bytes;"),
        ("format = 2\nnew_key = 1", "format 2 and this tpusim reads 1; upgrade"),
        ("format = true", "write format = 1"),
        ("extends = 5", "extends is 5"),
        ('extends = "v6"', "did you mean 'v6e'"),
        ('extends = "gone.toml"', "there is no chip file .*gone.toml"),
        ('extends = "mine.toml"', "circle"),
        ('extend = "v5e"', "did you mean 'extends'"),
        ("\nvmem_bytes = 16 MiB", "not valid TOML.*line 2.*'vmem_bytes = 16 MiB'"),
        ('notes = "cut off', "not valid TOML"),
        ("mxus = " + "[" * 5000, "not valid TOML"),
        ("mxus = " + "9" * 5000, "not valid TOML"),
        (HEADLINES + "MXUS = 4", "mxus is given twice"),
        (HEADLINES + 'cores = "2"', "without quotes"),
        (HEADLINES + "cores = 2024-01-01", "cores is datetime"),
        (HEADLINES + "vmem_limit_bytes = 3e6", "above vmem_bytes"),
        (HEADLINES + 'cores = { source = "me" }', "cores has no value"),
        (HEADLINES + 'cores = { value = 2, sauce = "me" }', "in cores; did you mean 'source'"),
        (HEADLINES + 'cores = { value = 2, basis = "guess" }', "cores.basis is 'guess'"),
        (SAMPLE + "cores = 2", r"cores is inside dtypes; move it above the line \[dtypes\]"),
        (SAMPLE.encode("cp1252"), "line 5 is not UTF-8"),
        ("#" * (2**20 + 1), "over 1 MiB"),
    ],
    ids=lambda value: repr(value[-24:]),
)
def test_bad_files_get_one_line(save, content, message):
    with pytest.raises(Error, match=rf"^chip file '.*mine.toml': .*{message}") as caught:
        chip(save(content))
    assert "\n" not in str(caught.value)


def test_a_folder_is_no_chip_file(tmp_path):
    with pytest.raises(Error, match="there is no chip file"):
        chip(tmp_path)


def test_a_file_that_says_nothing_of_sparsecores_has_those_of_its_parent(save):
    assert chip(save(f"format = 1\n{HEADLINES}")).sparse_cores == 0
    assert chip(save(SAMPLE.replace("v5e", "v5p"))).sparse_cores == 4


def test_ulps_merge_entry_by_entry_and_leave_the_timings_checked(save):
    text = 'extends = "v5e"\n[ulps.f32]\ntanh = 2\nPower = { value = 9, source = "ours" }'
    fine = chip(save(text))
    assert [fine.ulps[f"f32.{name}"] for name in ("tanh", "power", "exp")] == [2, 9, 116]
    assert fine.sources["ulps.f32.power"] == ("user", "ours")
    assert "is checked against silicon" in fine.accuracy
    assert chip("v1", ulps=fine.ulps).ulps == fine.ulps
