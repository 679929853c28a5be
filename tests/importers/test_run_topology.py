"""Topologies on a bare array and on a whole chip."""

import json
import math

import pytest

import tpusim
from benchmarks.topology import HEADER, PeerMissingError, ask_peer, resnet50
from tpusim.importers.scalesim.run_topology import run_topology
from tpusim.mxu import SystolicArray

MIXED = (
    HEADER + "odd,12,9,3,2,5,7,2,\nwide,10,19,1,19,1,7,1,\nDP1,8,8,3,3,3,2,1,\nfc,1,1,1,1,40,9,1,\n"
)
# SCALE-Sim 3.0.0's stall-free cycles for MIXED on 8 × 4 PEs. It lists DP1's channels apart.
RECORDED = {
    "ws": [383, 167, 107, 107, 107, 284],
    "is": [799, 224, 359, 359, 359, 134],
    "os": [319, 115, 94, 94, 94, 149],
}


@pytest.mark.parametrize("dataflow", RECORDED)
def test_a_bare_array_counts_as_scale_sim_did(saved, dataflow):
    result = run_topology(saved(MIXED), chip=SystolicArray(8, 4, dataflow, overlap=False))
    odd, wide, *channels, fc = RECORDED[dataflow]
    assert [layer.scalesim_cycles for layer in result.layers] == [odd, wide, sum(channels), fc]
    for layer in result.layers:
        assert layer.cycles - layer.drain_cycles - layer.products == layer.scalesim_cycles
    flops = 2 * (30 * 7 * 30 + 10 * 7 * 19 + 3 * 36 * 2 * 9 + 9 * 40)
    assert result.to_dict()["flops"] == flops
    assert result.utilization == pytest.approx(flops / (2 * 32 * result.cycles))


@pytest.mark.slow
@pytest.mark.parametrize("dataflow", RECORDED)
def test_scale_sim_still_counts_so(dataflow):
    try:
        _, cycles, _ = ask_peer(dict(topology=MIXED, rows=8, cols=4, dataflow=dataflow))
    except PeerMissingError as reason:
        pytest.skip(str(reason))
    assert cycles == RECORDED[dataflow]


def test_every_public_file_runs_and_matches_the_closed_form(public_data):
    folder = public_data("scalesim")
    topologies = list(folder.glob("*.csv"))
    assert topologies
    for path in topologies:
        named = [line for line in path.read_text("utf-8").splitlines()[1:] if line.strip(", ")]
        for config, rows, cols in (("scale.cfg", 32, 32), ("eyeriss.cfg", 12, 14)):
            layers = run_topology(path, chip=folder / config).layers
            assert len(layers) == len(named)
            for each in layers:
                tiles = math.ceil(each.k / rows) * math.ceil(each.n / cols)
                assert each.scalesim_cycles == tiles * (2 * rows + cols + each.m - 2) - 1


def test_the_benchmarks_resnet_has_the_published_size(saved):
    array = SystolicArray(128, 128, overlap=False)
    layers = run_topology(saved(HEADER + "".join(resnet50())), chip=array).layers
    assert len(layers) == 50 + 4  # with the shortcuts
    assert 3.8e9 < sum(layer.flops for layer in layers) / 2 < 3.9e9
    assert round(sum(layer.k * layer.n for layer in layers), -5) == 25_500_000


@pytest.mark.parametrize(
    "text",
    [
        "Layer,M,N,K\ng,64,24,200",
        f"{HEADER}wide,64,200,1,200,1,24,1",
        f"{HEADER}pointwise,8,8,1,1,200,24,1",
    ],
)
def test_on_a_chip_a_gemm_is_a_matmul_however_it_is_written(saved, text):
    options = {"chip": "v4", "cores": 1}
    operands = (tpusim.Shape(shape, "int8") for shape in ((64, 200), (200, 24)))
    alone = tpusim.run(tpusim.kernels.matmul, *operands, **options)
    (layer,) = run_topology(saved(text), dtype="int8", **options).layers
    assert (layer.cycles, layer.seconds, layer.flops) == (alone.cycles, alone.seconds, alone.flops)


def test_on_a_chip_the_layers_do_the_same_work_as_on_an_array(saved):
    result = run_topology(saved(MIXED + "again,12,9,3,2,5,7,2,"))
    v5e = tpusim.chip("v5e")
    for layer in result.layers:
        peak = 2 * v5e.mxus * v5e.mxu_size**2 * layer.cycles
        assert layer.utilization == pytest.approx(layer.flops / peak)
    assert result.layers[0].cycles == result.layers[-1].cycles
    record = json.loads(json.dumps(result.to_dict()))
    assert (record["dtype"], record["cycles"]) == ("bf16", result.cycles)
    assert "scalesim_cycles" not in record


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"chip": SystolicArray(4, 4)}, "overlap=False"),
        ({"chip": "a.cfg", "dtype": "int8"}, "a bare array has no dtype"),
        ({"chip": "missing.cfg"}, "cannot read missing.cfg"),
        ({"topology": "2x2"}, "run on one chip"),
        ({"core": 1}, "did you mean 'cores'"),
        ({}, r"line 2 \('huge'\): .*HBM"),
    ],
)
def test_refusals(saved, options, cause):
    with pytest.raises(tpusim.Error, match=cause):
        run_topology(saved("Layer,M,N,K\nhuge,262144,65536,128"), **options)
