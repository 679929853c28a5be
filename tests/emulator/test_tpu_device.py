"""Code that asks what device it is on is told of the chip in use."""

import numpy as np
import pytest

import tpusim
from tests.importers.jax_reference import core_mesh

jax = pytest.importorskip("jax")

from jax._src import test_util as jtu  # noqa: E402
from jax.experimental.pallas import tpu as pltpu  # noqa: E402


def info_when_emulated(**options):
    with tpusim.emulate(**options):
        return pltpu.get_tpu_info()


def info_when_traced(**options):
    found = []
    program = tpusim.from_jax(lambda x: found.append(pltpu.get_tpu_info()) or -x)
    tpusim.compile(program, np.ones(1, np.float32), **options)
    return found[0]


both_ways = pytest.mark.parametrize("info_of", [info_when_emulated, info_when_traced])


@both_ways
@pytest.mark.parametrize("chip", ["v2", "v3", "v4i", "v4", "v5e", "v5p", "v6e", "v7", "8i"])
def test_a_preset_is_close_to_jaxs_own_description(info_of, chip):
    version = pltpu.ChipVersion("7x" if chip == "v7" else chip)
    ours, theirs = info_of(chip=chip), pltpu.get_tpu_info_for_chip(version, 1)
    assert ours.num_cores == version.num_physical_tensor_cores_per_chip
    for name in ["chip_version", "mxu_column_size", "num_mxus", "vmem_capacity_bytes"]:
        assert getattr(ours, name) == getattr(theirs, name), name
    for name in ("bf16_ops_per_second", "hbm_capacity_bytes", "mem_bw_bytes_per_second"):
        assert getattr(ours, name) == pytest.approx(getattr(theirs, name), rel=0.15), name
    assert ours.sparse_core == theirs.sparse_core


@both_ways
def test_a_changed_chip_is_described_as_changed(info_of, tmp_path):
    path = tmp_path / "mine.toml"
    path.write_text('format = 1\nextends = "v6e"\nmxu_size = 64\ncores = 4\n')
    chip = tpusim.chip(path, vmem_bytes=2**26, hbm_bandwidth=4e12)
    assert info_of(chip="v6e").vmem_capacity_bytes == 2**27
    info = info_of(chip=chip, cores=3)
    assert (info.generation, info.mxu_column_size, info.num_cores) == (6, 64, 3)
    assert (info.vmem_capacity_bytes, info.mem_bw_bytes_per_second) == (2**26, 10**12)
    assert info.bf16_ops_per_second == chip.peak_flops() / 4


def test_the_usual_questions():
    with tpusim.emulate("v5p"):
        device = jax.devices()[0]
        assert (jax.default_backend(), device.platform) == ("tpu", "tpu")
        assert (device.device_kind, device.num_cores) == ("TPU v5", 2)
        assert jax.devices("tpu") == jax.local_devices(backend="tpu") == jax.devices()
        assert pltpu.is_tpu_device()
        assert jtu.test_device_matches(["tpu"]) and not jtu.test_device_matches(["cpu"])
        assert jtu.is_device_tpu(5, "p") and not jtu.is_device_tpu_at_least(6)
        assert dict(core_mesh("core").shape) == {"core": 2}
        assert jax.jit(lambda: jax.lax.platform_dependent(tpu=lambda: 1, cpu=lambda: 2))() == 1
    assert jtu.test_device_matches(["cpu"])
