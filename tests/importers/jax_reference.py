"""JAX's own results, for the importers to be compared with."""

from importlib.metadata import version

import numpy as np

IS_OLDEST_JAX = version("jax").startswith("0.10.")
# Each reference runs once, on a few elements, so compiling it is nearly all of its cost.
_COMPILE_QUICKLY = {"xla_backend_optimization_level": 0}
if IS_OLDEST_JAX:
    _COMPILE_QUICKLY["xla_cpu_use_fusion_emitters"] = False


def core_mesh(axis_name, **size):
    from jax.experimental.pallas import tpu as pltpu

    make = pltpu.create_tensorcore_mesh if IS_OLDEST_JAX else pltpu.TensorCoreMesh
    return make(axis_name=axis_name, **size)


def run_by_jax(function, *args):
    """The leaves of `function(*args)`, as NumPy arrays, from one compilation for the CPU."""
    import jax

    results = jax.jit(function, compiler_options=_COMPILE_QUICKLY)(*args)
    return [np.asarray(x) for x in jax.tree.leaves(results)]


def stablehlo_for_tpu(function, *args):
    """The text of `function`, as JAX lowers it for a TPU."""
    import jax

    traced = jax.jit(function, keep_unused=True).trace(*args)
    return traced.lower(lowering_platforms=("tpu",)).as_text(debug_info=True)
