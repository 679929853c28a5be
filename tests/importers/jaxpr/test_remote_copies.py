"""Pallas kernels that copy to other chips, and signal them."""

from functools import partial

import numpy as np
import pytest

import tpusim
from tests.importers.jax_reference import core_mesh

jax = pytest.importorskip("jax")
jnp, lax = jax.numpy, jax.lax

from jax.experimental import pallas as pl  # noqa: E402
from jax.experimental.pallas import tpu as pltpu  # noqa: E402

from tests.distributed_pallas import (  # noqa: E402
    DMA,
    HBM,
    ahead,
    behind,
    blocks,
    like,
    racing,
    sharded,
    shift,
    shift_after_barrier,
)

slow = pytest.mark.slow

X = blocks(4)


def run(function, array=X, chip="v5e", check_vma=False, **sizes):
    program = tpusim.from_jax(sharded(function, check_vma, **sizes or {"x": 4}))
    return tpusim.run(program, array, chip=chip, topology=len(array) // 8, strict=True)


def rolled(x):
    return np.roll(x, 8, axis=0)


@pytest.mark.parametrize(
    ("to", "kind", "axes"),
    [
        (lambda: (lax.axis_index("y"), ahead()), None, [1]),
        (lambda: {"y": ahead("y")}, None, [0]),
        pytest.param(lambda: {"x": ahead(), "y": ahead("y")}, None, [0, 1], marks=slow),
        pytest.param(
            lambda: {("x", "y"): 2 * ahead() + lax.axis_index("y")}, None, [1], marks=slow
        ),
        pytest.param(lambda: 3 * ahead("y") + lax.axis_index("x"), "LOGICAL", [0], marks=slow),
    ],
    ids=["tuple", "dict", "whole dict", "joint axes", "logical"],
)
def test_each_form_of_device_id(to, kind, axes):
    x = blocks(6)
    result = run(partial(shift, to=to, kind=kind), x, y=2, x=3)
    expected = np.roll(x.reshape(2, 3, -1), 1, axes)
    np.testing.assert_array_equal(result.output, expected.reshape(x.shape))


def between_cores(x):
    """Each core sends its half to the other core of the next chip."""

    def body(x_hbm, out_hbm, inbox, sent, received):
        core = lax.axis_index("core")
        barrier = pltpu.get_barrier_semaphore()
        pl.semaphore_signal(barrier, device_id=(behind(),), core_index=1 - core)
        pl.semaphore_wait(barrier)
        to = {"x": ahead(), "core": 1 - core}
        pltpu.async_remote_copy(x_hbm.at[core], inbox, sent, received, to).wait()
        pltpu.sync_copy(inbox, out_hbm.at[core])

    halves, params = x.reshape(2, 4, 128), pltpu.CompilerParams(collective_id=0)
    options = dict(scratch_types=[pltpu.VMEM((4, 128), x.dtype), DMA, DMA], compiler_params=params)
    swapped = pl.kernel(body, like(halves), mesh=core_mesh("core"), **options)(halves)
    return swapped[::-1].reshape(x.shape)


def in_a_core_map(x):
    x_ref, out_ref = jax.new_ref(x), jax.new_ref(jnp.zeros_like(x))

    @pl.core_map(core_mesh("core"))
    def _():
        @partial(pl.run_scoped, sent=DMA, received=DMA)
        def _(sent, received):
            pltpu.async_remote_copy(x_ref, out_ref, sent, received, {"x": ahead()}).wait()

    return out_ref[...]


def through_a_pipeline(x):
    """An output in HBM is the inbox, and both kinds of index map ask for the device's index."""

    def body(x_ref, out_ref, inbox, sent, received):
        def copy(block_ref, result_ref):
            result_ref[...] = block_ref[...]

        slot = pl.BlockSpec((None, 8, 128), lambda _: (behind(), 0, 0))
        whole = pl.BlockSpec((8, 128), lambda _: (0, 0))
        mine = inbox.at[lax.axis_index("x")]
        pltpu.async_remote_copy(x_ref.at[0], mine, sent, received, ahead()).wait()
        pltpu.emit_pipeline(copy, grid=(1,), in_specs=[slot], out_specs=whole)(inbox, out_ref)

    slots = jnp.stack([jnp.where(lax.axis_index("x") == i, x, 0) for i in range(4)])
    own = pl.BlockSpec((1, 8, 128), lambda _: (lax.axis_index("x"), 0, 0))
    options = dict(grid=(1,), in_specs=[own], out_specs=[HBM, HBM], scratch_shapes=[DMA, DMA])
    return pl.pallas_call(body, [like(x), like(slots)], **options)(slots)[0]


def in_two_kernels(x):
    """One starts the copy, and the next waits for it."""
    passed = pl.BlockSpec(memory_space=pltpu.SEMAPHORE)

    def start(*refs):
        pltpu.async_remote_copy(*refs, ahead())

    def finish(x_ref, inbox, sent, received, _):
        pltpu.make_async_remote_copy(x_ref, inbox, sent, received, ahead()).wait()

    specs = [HBM, passed, passed]
    future = pl.pallas_call(start, [like(x), DMA(()), DMA(())], in_specs=[HBM], out_specs=specs)(x)
    options = dict(in_specs=[HBM, *specs], out_specs=HBM, input_output_aliases={1: 0})
    return pl.pallas_call(finish, like(x), **options)(x, *future)


def with_regular_semaphores(x):
    def body(x_ref, out_ref, sent, received):
        pltpu.async_remote_copy(x_ref, out_ref, sent, received, ahead())
        pl.semaphore_wait(sent)
        pl.semaphore_wait(received)

    scratch = [pltpu.SemaphoreType.REGULAR] * 2
    return pl.pallas_call(body, like(x), in_specs=[HBM], out_specs=HBM, scratch_shapes=scratch)(x)


@pytest.mark.parametrize(
    ("function", "options"),
    [
        (partial(shift_after_barrier, collective_id=3, has_side_effects=True), {"check_vma": True}),
        pytest.param(between_cores, {"chip": "v5p"}, marks=slow),
        pytest.param(in_a_core_map, {}, marks=slow),
        pytest.param(through_a_pipeline, {}, marks=slow),
        pytest.param(in_two_kernels, {}, marks=slow),
        pytest.param(with_regular_semaphores, {"chip": "v6e"}, marks=slow),
        pytest.param(
            partial(shift, collective_id=0, allow_collective_id_without_custom_barrier=True),
            {},
            marks=slow,
        ),
    ],
    ids=["barrier", "cores", "core_map", "pipeline", "two kernels", "regular", "spare id"],
)
def test_ways_to_shift(function, options):
    np.testing.assert_array_equal(run(function, **options).output, rolled(X))


@slow
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (racing, r"(?s)distributed_pallas.py:\d+.*distributed_pallas.py:\d+"),
        (partial(shift, skip_device_barrier=True), "barrier"),
        (partial(shift, to=lambda: lax.axis_index("x") + 1), "outside the mesh"),
        (shift_after_barrier, "give pltpu.CompilerParams a collective_id"),
        (partial(shift, collective_id=0), "collective_id has to be unspecified"),
    ],
    ids=["race", "no barrier", "past the end", "no id", "spare id"],
)
def test_mistakes(function, message):
    with pytest.raises(tpusim.Error, match=message):
        run(function)


@slow
def test_jaxs_lowering_is_asked_about_a_kernel_on_a_mesh():
    with pytest.raises(
        tpusim.Error, match=r"distributed_pallas.py:\d+: JAX's TPU lowering refuses"
    ):
        run(shift, y=1, x=4)  # a lone index, on a mesh of two axes
