"""The energy estimate, against counts worked out from the shapes."""

import json
from functools import partial

import numpy as np
import pytest
from ml_dtypes import bfloat16

import tpusim
from tpusim import Shape, kernels
from tpusim import lang as tl

FIGURES = ("float_mac", "int8_mac", "vector_op", "vmem_byte", "cmem_byte", "hbm_byte")
NANO = 1e-9


def counts(fn, *args, base="v5e", **options):
    """On a chip where everything costs 1 nJ, the energy counts events."""
    chip = tpusim.chip(base, **{f"{name}_joules": NANO for name in FIGURES})
    energy = tpusim.run(fn, *args, chip=chip, **options).energy
    return {part: round(joules / NANO) for part, joules in energy.items()}


@pytest.mark.parametrize("base", ["v5e", "v4"])
@pytest.mark.parametrize(("precision", "passes"), [("default", 1), ("high", 3), ("highest", 6)])
def test_every_pass_of_every_core_is_counted(base, precision, passes):
    x = Shape((256, 256), np.float32)
    found = counts(partial(kernels.matmul, bm=128), x, x, base=base, precision=precision)
    assert found["macs"] == passes * 256**3


def test_a_vector_kernel():
    def body(x_ref, y_ref, out_ref):
        out_ref[...] = np.exp(x_ref[...] + y_ref[...])

    x, spec = Shape((256, 128), np.float32), tl.BlockSpec((64, 128), lambda i: (i, 0))
    found = counts(tl.kernel(body, x, grid=4, in_specs=[spec] * 2, out_specs=spec), x, x)
    assert found["hbm"] == 3 * 4 * x.size
    assert found["vmem"] == 2 * found["hbm"]  # a DMA, and a load or a store
    assert found["vector"] == 2 * x.size
    assert found["macs"] == found["cmem"] == 0


def test_each_figure_prices_its_own_component():
    x = Shape((256, 256), bfloat16)
    result = tpusim.run(kernels.cmem_pipeline, x, x, x, chip="v4")
    assert result.energy["static"] == pytest.approx(90 * result.seconds)
    priced = {"float_mac": "macs", "vector_op": "vector"}
    for figure in FIGURES:
        chip = tpusim.chip("v4", **{f"{figure}_joules": 0})
        energy = tpusim.run(kernels.cmem_pipeline, x, x, x, chip=chip).energy
        changed = {part for part in energy if energy[part] != result.energy[part]}
        assert changed == {priced.get(figure, figure.removesuffix("_byte"))} - {"int8_mac"}


def test_int8_has_its_own_cost_unless_it_is_widened():
    x, v5e = Shape((256, 256), np.int8), tpusim.chip("v5e")
    widening = tpusim.chip(v5e, dtypes={"int8": "widened"})
    for chip, joules in ((v5e, v5e.int8_mac_joules), (widening, v5e.float_mac_joules)):
        assert tpusim.run(kernels.matmul, x, x, chip=chip).energy["macs"] == 256**3 * joules


@pytest.mark.parametrize(("chip", "watts"), [("v1", 40), ("v3", 220), ("v4", 192)])
def test_a_large_matmul_is_within_a_quarter_of_the_published_power(chip, watts):
    x = Shape((4096, 4096), np.int8 if chip == "v1" else bfloat16)
    result = tpusim.run(kernels.matmul, x, x, chip=chip)
    assert sum(result.energy.values()) / result.seconds == pytest.approx(watts, rel=0.25)


def test_it_is_labelled_as_an_estimate():
    result = tpusim.run(kernels.softmax, Shape((64, 128), np.float32))
    assert json.loads(json.dumps(result.to_dict()))["estimated_energy_joules"] == result.energy
