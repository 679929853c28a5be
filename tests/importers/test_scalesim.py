"""SCALE-Sim's topologies and configs, as people write them."""

from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tpusim.errors import Error
from tpusim.importers.scalesim.config import read_config
from tpusim.importers.scalesim.topology_file import read_topology

HEAD = "Layer name, IFMAP Height, IFMAP Width, Filter Height, Filter Width, Channels, Num Filter, "
HEAD += "Strides,"
BODY = "first, 12, 9, 3, 2, 5, 7, 2,\nsecond, 4, 4, 1, 1, 7, 6, 1,\n"
CONVS = f"{HEAD}\n{BODY}"
LAYERS = [("first", (6 * 5, 7, 3 * 2 * 5)), ("second", (16, 6, 7))]
CONFIG = "[general]\nrun_name = x\n\n[architecture_presets]\n"
CONFIG += "ArrayHeight: 12\nArrayWidth:  14\nDataflow : os\n"


def shapes(topology):
    return [(layer.name, layer.shape) for layer in topology.layers]


@pytest.mark.parametrize(
    "text",
    [
        CONVS,
        CONVS.replace(",\n", "\r\n").strip(),
        CONVS.replace(",", "\t"),
        CONVS.replace(",", ";").encode("utf-16"),
        "\ufeff" + CONVS.replace(", ", ",\xa0"),
        CONVS.replace("IFMAP Height", "IFMAP Width"),
        CONVS.replace("Channels", "Chanels"),
        CONVS.replace("Num Filter", "# Filters"),
        CONVS.replace("2,\n", "2,#dw\n,,,,\n\n# a comment, 1, 2, 3\n").replace("1,\n", "1 # 2\n"),
        CONVS.replace("2,\n", "2, 2\n").replace("first,", f"{HEAD}\nfirst,"),
    ],
)
def test_a_file_reads_like_a_clean_one(saved, text):
    assert shapes(read_topology(saved(text))) == LAYERS


@pytest.mark.parametrize(
    ("text", "note"),
    [
        (BODY, "no header, so line 1 is a layer"),
        (f"a,b,c,d,e,f,g,h\n{BODY}", "titles: 1."),
        (f"My net, 2024\n{HEAD}\n\nPart 1,\n{BODY}", "titles: 1, 4."),
        (f"{HEAD} Batch Size,\n" + BODY.replace("\n", "4,\n"), "ignored: Batch Size."),
        (f"{HEAD},,Eh\n" + BODY.replace("2,\n", "2,,,6,30\n"), "ignored: Eh, column 12."),
        (CONVS.replace("2,\n", "2, 2:4,\n"), "sparsity (every layer runs dense)"),
        (
            "Strides,Channels,Filters,H,W,Fh,Fw,Layer\n2,5,7,12,9,3,2,first\n1,7,6,4,4,1,1,second",
            "follow the header on line 1",
        ),
    ],
)
def test_what_is_passed_over_is_said(saved, text, note):
    topology = read_topology(saved(text))
    assert shapes(topology) == LAYERS
    (only,) = topology.notes
    assert note in only


@pytest.mark.parametrize(
    "text",
    ["L,M,N,K,\n1,2,3,4,", "1,2,3,4", "Layer,M,K,N\n1,2,4,3", "x,M,N,K,Sparsity\n1,2,3,4,1:4"],
)
def test_gemms(saved, text):
    assert shapes(read_topology(saved(text))) == [("1", (2, 3, 4))]


def test_dp_in_a_convolutions_name_is_a_product_for_each_channel(saved):
    text = f"{HEAD}\nc_DP,8,8,3,3,5,2,1\nc_dp,8,8,3,3,5,2,1\nLayer,M,N,K\nDP,36,2,45"
    found = [(layer.matmuls, layer.shape) for layer in read_topology(saved(text)).layers]
    assert found == [(5, (36, 2, 9)), (1, (36, 2, 45)), (1, (36, 2, 45))]


def test_a_second_stride_counts_if_it_is_named(saved):
    text = HEAD.replace("Strides", "Stride height, Stride width") + "\nc,9,9,1,1,1,1,2,4"
    assert shapes(read_topology(saved(text))) == [("c", (5 * 3, 1, 1))]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "has no layers"),
        (HEAD, "has no layers"),
        (f"{CONVS}c, 1, B, 1, 1, H, H, 1,", r"line 4, column 3 \(width\): 'B' is not a number"),
        (f"{CONVS}c, 1, 1, 1, ,1 2, 2, 1,", r"line 4, column 5 \(filter width\): it is empty"),
        (f"{CONVS}c, 8, 8, 8", "line 4, column 5"),
        (f"{CONVS}c;8;8;1;1;1;1;1", "line 4, column 2"),
        (f"{CONVS}c, 8, 8, 1, 1, 1, 1, 0", r"line 4.*\(stride\): 0 is too small"),
        (f"{CONVS}c, 8, 8, 1, 1, 1.5, 1, 1", "line 4.*fraction"),
        (f"{CONVS}c, 8, 2, 3, 3, 1, 1, 1", "line 4: a filter of 3x3 does not fit an input of 8x2"),
        (f"{CONVS}c, 8, 8, 3, 3, 1, 1, 1, 2", "line 4, column 9: 2 is one number too many"),
        ("Layer,M,N,K\ng,1,024,8,8", "line 2, column 5: 8 is one number too many"),
        ("Layer,M,N,K\ng,1e12,8,8", "line 2.*too large"),
        ("Layer,M,N,K\ng,#REF!,8,8", "line 2.*'#REF!' is not a number"),
        ("Layer,M,N,K\ng,8,8,8\nTotal,8,8,8", "line 3: this looks like a row of totals"),
        ("c,1,2,3,4,5", "line 1: this is neither"),
        (CONVS.replace("IFMAP Height", "Batch, IFMAP H8"), "line 1: column 4 is 'IFMAP Width'"),
    ],
)
def test_an_ambiguous_line_is_named(saved, text, cause):
    with pytest.raises(Error, match=cause):
        read_topology(saved(text))


@pytest.mark.parametrize(
    "text",
    [
        CONFIG,
        CONFIG.upper().replace(":", "=").replace("\n", "\r\n").encode("utf-16"),
        CONFIG.replace("\n", "  # why: so\n\t").replace("os", '"os"').replace(": ", ":\xa0"),
        f"; about\n{CONFIG}ArrayWidth: 14",
    ],
)
def test_a_config_reads_like_a_clean_one(saved, text):
    assert read_config(saved(text)) == (12, 14, "os", [])


def test_every_other_setting_is_said_to_be_ignored(saved):
    text = f"{CONFIG}IfmapSramSzkB: 64\nBandwidth: 10,20\n[sparsity]\nSparsitySupport: True\nNew: 1"
    ignored, sparse = read_config(saved(text)).notes
    assert ignored.endswith(": IfmapSramSzkB, Bandwidth, SparsitySupport, New.")
    assert "SparsitySupport is on" in sparse


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CONFIG.replace("ArrayWidth", "Width"), "has no ArrayWidth"),
        (CONFIG.replace("12", "12,24"), "line 5: ArrayHeight is '12,24'"),
        (CONFIG.replace("14", "0"), "line 6: ArrayWidth is '0'"),
        (CONFIG.replace("14", "4097"), "from 1 to 4096"),
        (CONFIG.replace("os", "rs"), "line 7: unknown dataflow 'rs'"),
        (f"{CONFIG}dataflow = ws", "line 8: dataflow has another value on line 7"),
        (f"{CONFIG}Bandwidth 10", "line 8: 'Bandwidth 10' is no setting"),
    ],
)
def test_a_bad_config_is_refused(saved, text, cause):
    with pytest.raises(Error, match=cause):
        read_config(saved(text))


@settings(max_examples=300)
@given(st.data())
def test_a_damaged_file_is_read_or_refused(saved, data):
    read, text = data.draw(st.sampled_from([(read_topology, CONVS), (read_config, CONFIG)]))
    for _ in range(3):
        at, cut = data.draw(st.integers(0, len(text))), data.draw(st.integers(0, 9))
        inserted = data.draw(st.text(',;\t\n"#:=[]-.019e²DPMNK ', max_size=4))
        text = text[:at] + inserted + text[at + cut :]
    with suppress(Error):
        found = read(saved(text))
        sizes = found[:2] if read is read_config else [min(each.shape) for each in found.layers]
        assert min(sizes) >= 1
