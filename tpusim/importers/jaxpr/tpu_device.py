"""Makes JAX's device look like the simulated chip to code that asks what it runs on.

The hooks are installed once, and change nothing outside `on_chip`. JAX's own dispatch and
compilation always see the real device, because they go on running there.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import wraps
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.experimental.pallas import tpu as pltpu

from tpusim import chips
from tpusim.chips import Chip
from tpusim.ici.topology import compact_shape
from tpusim.importers.jaxpr.jax_internals import tpu_info, xla_bridge, xla_client
from tpusim.trace.context import SLICE, TARGET, Target

# It is part of the keys of JAX's caches, so what was traced for one chip is not used for another.
CHIP_IN_USE = jax.make_user_context(None)
SLICE_IN_USE = jax.make_user_context(None)  # if a topology was given

# The parts of JAX that ask about the device on behalf of a kernel or of a test.
_ASKERS = (
    "jax._src.pallas.",
    "jax._src.tpu_info",
    "jax._src.test_util",
    "jax._src.public_test_util",
)


@contextmanager
def on_chip() -> Iterator[None]:
    """A context for the chip being traced for; failing that the one being emulated, or a v5e."""
    target = TARGET.get(None) or CHIP_IN_USE.value or Target(chips.chip("v5e"), 1)
    slice_ = SLICE.get() if TARGET.get(None) else SLICE_IN_USE.value
    with CHIP_IN_USE(target), SLICE_IN_USE(slice_):
        yield


def device_kind(chip: Chip) -> str:
    """A chip that JAX does not know, such as v1, passes for a v5e."""
    is_known = tpu_info.chip_version_from_device_kind(chip.device_kind)
    return chip.device_kind if is_known else chips.chip("v5e").device_kind


def _described(real: pltpu.TpuInfo, chip: Chip) -> pltpu.TpuInfo:
    """JAX's description of a generation, with the chip's own figures, each for one core."""
    sparse_core = None
    if chip.sparse_cores and real.sparse_core:
        # JAX counts those of one device, and some chips are two devices.
        devices = 1 if chip.cores_share_hbm else chip.cores
        sparse_core = replace(
            real.sparse_core,
            num_cores=max(chip.sparse_cores // devices, 1),
            num_subcores=chip.sparse_tiles,
            num_lanes=chip.sparse_lanes,
            vmem_capacity_bytes=chip.spmem_bytes,
        )
    return replace(
        real,
        mxu_column_size=chip.mxu_size,
        num_mxus=chip.mxus,
        vmem_capacity_bytes=chip.vmem_bytes,
        cmem_capacity_bytes=chip.cmem_bytes // chip.cores,
        smem_capacity_bytes=chip.smem_bytes,
        hbm_capacity_bytes=chip.hbm_bytes // chip.cores,
        mem_bw_bytes_per_second=int(chip.hbm_bandwidth / chip.cores),
        bf16_ops_per_second=_ops_per_second(chip, "bf16"),
        int8_ops_per_second=_ops_per_second(chip, "int8"),
        fp8_ops_per_second=_ops_per_second(chip, "e5m2"),
        int4_ops_per_second=_ops_per_second(chip, "int4"),
        sparse_core=sparse_core,
    )


def _ops_per_second(chip: Chip, dtype: str) -> int:
    """JAX gives 0 for a type that the MXU does not take as it is."""
    if chip.dtypes.get(dtype, "refused") in ("refused", "widened"):
        return 0
    return int(chip.peak_flops(dtype) / chip.cores)


def _hook_attribute(owner: type, name: str, answer: Callable[[Target, Any], object]) -> None:
    original = vars(owner).get(name)

    def attribute(self: object) -> object:
        if target := CHIP_IN_USE.value:
            asker = sys._getframe(1).f_globals.get("__name__", "")
            if not asker.startswith(("jax._src.", "jaxlib.")) or asker.startswith(_ASKERS):
                return answer(target, self)
        if original is None:
            raise AttributeError(name)  # so that the class's `__getattr__` is tried
        return original.__get__(self)

    setattr(owner, name, property(attribute))


def _hook_function(module: object, name: str, answer: Callable[..., object]) -> None:
    """`answer` takes the target, the original function, and its arguments."""
    original = getattr(module, name)

    @wraps(original)
    def function(*args: object, **keywords: object) -> object:
        if target := CHIP_IN_USE.value:
            return answer(target, original, *args, **keywords)
        return original(*args, **keywords)

    setattr(module, name, function)


def _tpu_info(
    target: Target, original: Callable[..., pltpu.TpuInfo], version: object, num_cores: int
) -> pltpu.TpuInfo:
    real, kind = original(version, num_cores), device_kind(target.chip)
    is_ours = version is tpu_info.chip_version_from_device_kind(kind)
    return _described(real, target.chip) if is_ours else real


def _core_mesh(
    target: Target,
    original: Callable[..., object],
    axis_name: str,
    devices: object = None,
    num_cores: int | None = None,
) -> object:
    """JAX would ask the mesh of an enclosing `shard_map`, which knows only the real device."""
    return original(axis_name, devices, num_cores or (None if devices else target.cores))


def _devices(_: Target, original: Callable[..., object], *args: object, **keywords: object) -> Any:
    """A request for the TPU's devices gets the default ones, but no more than the slice has."""
    args = tuple(None if x == "tpu" else x for x in args)
    found: Any = original(*args, **{name: x for name, x in keywords.items() if x != "tpu"})
    if SLICE_IN_USE.value is None or "cpu" in (*args, *keywords.values()):
        return found
    chips = SLICE_IN_USE.value.chips
    return min(found, chips) if isinstance(found, int) else found[:chips]


def _device_mesh(
    _: Target,
    original: Callable[..., object],
    mesh_shape: object,
    devices: object = None,
    **options: object,
) -> object:
    return original(mesh_shape, jax.devices() if devices is None else devices, **options)


def _coords(target: Target, device: jax.Device) -> list[int]:
    """As on a TPU, x changes fastest. With no topology, JAX's devices make a compact slice."""
    shape: tuple[int, ...] = (xla_bridge.device_count(),)
    if (slice_ := SLICE_IN_USE.value) and device.id < slice_.chips:
        shape = slice_.shape
    elif target.chip.ici_dimensions:
        shape = compact_shape(target.chip, shape[0])
    return [*map(int, np.unravel_index(device.id, shape, order="F")), 0, 0][:3]


def _tpu_branch(_: Target, original: Callable[..., Any], *args: object, **branches: Any) -> Any:
    branch = branches.get("tpu") or branches.get("default")
    return branch(*args) if branch else original(*args, **branches)


_hook_attribute(xla_client.Client, "platform", lambda *_: "tpu")
_hook_attribute(jax.Device, "platform", lambda *_: "tpu")
_hook_attribute(jax.Device, "device_kind", lambda target, _: device_kind(target.chip))
_hook_attribute(jax.Device, "num_cores", lambda target, _: target.cores)
_hook_attribute(jax.Device, "coords", _coords)
_hook_attribute(jax.Device, "core_on_chip", lambda *_: 0)
_hook_function(jax, "default_backend", lambda *_: "tpu")
for _name in ("devices", "local_devices", "device_count", "local_device_count"):
    _hook_function(jax, _name, _devices)
_hook_function(mesh_utils, "create_device_mesh", _device_mesh)
_hook_function(jax.lax, "platform_dependent", _tpu_branch)
if hasattr(pltpu, "create_tensorcore_mesh"):  # its successor asks `tpu_info`
    _hook_function(pltpu, "create_tensorcore_mesh", _core_mesh)
_hook_function(tpu_info, "get_device_kind", lambda target, _: device_kind(target.chip))
_hook_function(tpu_info, "get_num_device_cores", lambda target, _: target.cores)
_hook_function(tpu_info, "_get_tpu_info_impl", _tpu_info)
