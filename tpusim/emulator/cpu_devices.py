"""Gives JAX a CPU device to stand for each chip of a slice."""

import os
import re

import jax

from tpusim.errors import Error
from tpusim.ici.topology import Slice
from tpusim.importers.jaxpr.jax_internals import xla_bridge

MAX_DEVICES = 256  # XLA has no more threads, and each device needs one in a collective

_FLAG = re.compile(r"--xla_force_host_platform_device_count=(\d+)")


def provide_devices(slice_: Slice) -> None:
    """JAX fixes their number when it first uses one. A larger number that was asked for stays."""
    if (chips := slice_.chips) > MAX_DEVICES:
        raise Error(
            f"the {slice_.name} slice has {chips:,} chips, and emulate takes at most "
            f"{MAX_DEVICES}; choose a smaller one, or see tpusim.pod"
        )
    if not xla_bridge.backends_are_initialized() and _requested() < chips:
        jax.config.update("jax_num_cpu_devices", chips)
    if (count := xla_bridge.device_count()) < chips:
        raise Error(
            f"the {slice_.name} slice needs {chips} devices, and JAX has already started with "
            f"{count}; set JAX_NUM_CPU_DEVICES={chips} in the environment, or enter emulate "
            "before JAX makes its first array"
        )


def _requested() -> int:
    if (configured := int(jax.config.jax_num_cpu_devices)) >= 0:
        return configured
    return int([1, *_FLAG.findall(os.environ.get("XLA_FLAGS", ""))][-1])
