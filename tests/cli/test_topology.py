"""`tpusim run topology.csv`."""

import json
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def files(cli):
    Path("net.csv").write_text("Layer,M,N,K,\nfirst,10,7,19,\n\x1b[2Jsecond,4,4,4,\n")
    Path("os.cfg").write_text("ArrayHeight: 8\nArrayWidth: 4\nDataflow: os\nBandwidth: 10\n")


def test_the_report_shows_the_layers_the_convention_and_what_is_ignored(cli):
    code, out, err = cli("run net.csv --chip os.cfg")
    assert (code, err) == (0, "")
    rows = [" ".join(line.split()) for line in out.splitlines()]
    assert "first 10 7 19 4 54.7% 28.1% 148 32 115" in rows
    assert "Total 5 25.6% 170 40 128" in rows
    assert "SCALE-Sim = Cycles - Drain - 1" in out
    assert "never stalls: Bandwidth." in out
    assert "\x1b" not in out


def test_json(cli):
    record = json.loads(cli("run net.csv --chip os.cfg --json --timing-only").out)
    assert (record["format"], record["rows"], record["cols"], record["dataflow"]) == (1, 8, 4, "os")
    assert [layer["scalesim_cycles"] for layer in record["layers"]] == [115, 13]
    assert "Bandwidth" in record["notes"][0]


def test_a_whole_chip_is_the_default(cli):
    assert "net.csv on v5e: 1 core at 1.5 GHz, bf16" in cli("run net.csv").out
    record = json.loads(cli("run net.csv --chip v4 --cores 1 --dtype INT8 --json").out)
    assert (record["chip"], record["cores"], record["dtype"]) == ("v4", 1, "int8")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("run matmul 8x8 8x8 --chip os.cfg", "runs only topologies"),
        ("step matmul 8x8 8x8 --chip os.cfg", "runs only topologies"),
        ("chips os.cfg", "runs only topologies"),
        ("step net.csv", "use `tpusim run net.csv`"),
        ("run net.csv os.cfg", "write --chip os.cfg"),
        ("run net.csv 8x8", "takes no inputs"),
        ("run net.csv --check", "--check does not apply to a topology"),
        ("run net.csv --set bm=8", "--set does not apply"),
        ("run net.csv --html a.html", "--html does not apply"),
        ("run net.csv --chip os.cfg --dtype int8", "--dtype does not apply to a bare array"),
        ("run net.csv --chip os.cfg --cores 0", "--cores does not apply to a bare array"),
        ("run net.csv --dtype f6", "f6"),
        ("run none.csv", "cannot read none.csv"),
    ],
)
def test_refusals(refusal, line, cause):
    assert cause in refusal(line)
