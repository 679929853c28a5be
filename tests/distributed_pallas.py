"""Small Pallas kernels that span chips. Each is a function of one device's shard."""

import jax
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

HBM, DMA = pl.BlockSpec(memory_space=pl.ANY), pltpu.SemaphoreType.DMA


def like(x):
    return jax.ShapeDtypeStruct(x.shape, x.dtype, manual_axis_type=jax.typeof(x).manual_axis_type)


def blocks(count):
    """A block of 8 rows for each device, and no two elements alike."""
    return np.arange(count * 8 * 128, dtype=np.float32).reshape(-1, 128)


def mesh_of(**sizes):
    kinds = (jax.sharding.AxisType.Auto,) * len(sizes)
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), kinds)


def sharded(function, check_vma=False, **sizes):
    """Rows are split over all the axes."""
    spec = jax.P(tuple(sizes))
    return jax.shard_map(
        function, mesh=mesh_of(**sizes), in_specs=spec, out_specs=spec, check_vma=check_vma
    )


def ahead(axis="x", steps=1):
    return lax.rem(lax.axis_index(axis) + steps, lax.axis_size(axis))


def behind(axis="x"):
    return ahead(axis, lax.axis_size(axis) - 1)


def exchange(body, x, **parameters):
    """`body` takes `x` and the result in HBM, and two DMA semaphores."""
    options = dict(in_specs=[HBM], out_specs=HBM, scratch_shapes=[DMA, DMA])
    compiler_params = pltpu.CompilerParams(**parameters)
    return pl.pallas_call(body, like(x), compiler_params=compiler_params, **options)(x)


def shift(x, to=ahead, kind=None, **parameters):
    def body(*refs):
        given = {"device_id_type": pl.DeviceIdType[kind]} if kind else {}
        pltpu.async_remote_copy(*refs, to(), **given).wait()

    return exchange(body, x, **parameters)


def shift_after_barrier(x, **parameters):
    def body(*refs):
        pl.semaphore_signal(barrier := pltpu.get_barrier_semaphore(), device_id=behind())
        pl.semaphore_wait(barrier)
        pltpu.async_remote_copy(*refs, ahead()).wait()

    return exchange(body, x, **parameters)


def plus_index(x):
    """It reaches no other chip."""

    def body(x_ref, out_ref):
        out_ref[...] = x_ref[...] + lax.axis_index("x").astype(x.dtype)

    return pl.pallas_call(body, like(x))(x)


def racing(x):
    """Devices 1 and 2 both write device 0's result."""

    def body(*refs):
        copy, me = pltpu.make_async_remote_copy(*refs, 0), lax.axis_index("x")

        @pl.when((me == 1) | (me == 2))
        def _():
            copy.start()
            copy.wait_send()

        @pl.when(me == 0)
        def _():
            copy.wait_recv()
            copy.wait_recv()

    return exchange(body, x)


def deadlocked(x):
    """Device 0 sends nothing."""

    def body(*refs):
        copy = pltpu.make_async_remote_copy(*refs, ahead())

        @pl.when(lax.axis_index("x") > 0)
        def _():
            copy.start()
            copy.wait_send()

        copy.wait_recv()

    return exchange(body, x)
