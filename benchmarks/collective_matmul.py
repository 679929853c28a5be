"""A collective matmul on eight chips, beside Pallas' interpreter, and what its overlap gains.

Both sides run the same Pallas kernel from the same arrays, and are timed once they have compiled.
Only the interpreter that simulates memory runs copies between chips.
"""

import os
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec

import numpy as np

import tpusim
from benchmarks.fairness import best_seconds, in_a_fresh_process
from benchmarks.rows import MILLISECONDS, Row, Target, at_most
from tpusim import Shape, kernels, pod

CHIPS, TOPOLOGY = 8, "2x4"
TINY = dict(sizes=((128, 128, 1024),), layer=(128, 128, 1024), rounds=1)
WITHIN_A_TENTH = Target("0.9 to 1.1", lambda ours, peer: abs(ours / peer - 1) <= 0.1)

Size = tuple[int, int, int]  # m, k and n, of the whole product


def measure(
    sizes: tuple[Size, ...] = ((1024, 512, 1024), (2048, 2048, 4096)),
    layer: Size = (8192, 8192, 28672),
    rounds: int = 3,
) -> Iterator[Row]:
    for size in sizes:
        name = f"collective matmul, {' × '.join(map(str, size))} on {CHIPS} chips"
        if find_spec("jax") is None:
            yield Row(name, MILLISECONDS, skipped="needs JAX: pip install '.[bench]'")
            continue
        library, same, interpreted = in_a_fresh_process(_host_seconds, size, rounds)
        peer, target = "vs Pallas' TPU interpret mode", at_most(1 / 5)
        yield Row(f"{name}, its Pallas kernel {peer}", MILLISECONDS, same, interpreted, target)
        yield Row(f"{name}, the library's {peer}", MILLISECONDS, library, interpreted, target)

    m, k, n = layer
    timed = partial(tpusim.run, topology=TOPOLOGY)
    product, operands = partial(kernels.collective_matmul, out_dtype="bf16"), ((m, k), (k, n))
    together, apart = (
        timed(partial(product, overlap=overlap), *(Shape(x, "bf16") for x in operands)).seconds
        for overlap in (True, False)
    )
    name = f"simulated time of {m} × {k} × {n} on v5e {TOPOLOGY}, vs gathering first"
    yield Row(name, MILLISECONDS, together, apart)
    for mebibytes in (1, 16):
        ring = timed(kernels.all_gather, Shape((512 * mebibytes, 512), "f32")).seconds
        collective = pod.collective("all_gather", mebibytes << 20, "v5e", TOPOLOGY).seconds
        name = f"simulated time of a ring all-gather of {mebibytes} MiB, vs pod.collective"
        yield Row(name, MILLISECONDS, ring, collective, WITHIN_A_TENTH)


def _host_seconds(size: Size, rounds: int) -> list[float]:
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
    os.environ["PJRT_NPROC"] = str(4 * CHIPS)  # with few threads, the interpreter deadlocks
    import jax
    from jax.experimental.pallas import tpu as pltpu

    jax.config.update("jax_num_cpu_devices", CHIPS)
    (m, k, n), rng = size, np.random.default_rng(0)
    x, w = (tpusim.cast(rng.standard_normal(shape), "bf16") for shape in ((m, k), (k, n)))
    simulated, interpreted = tpusim.from_jax(_in_pallas(False)), _in_pallas(pltpu.InterpretParams())
    works = [
        lambda: tpusim.run(kernels.collective_matmul, x, w, topology=TOPOLOGY).output,
        lambda: tpusim.run(simulated, x, w, topology=TOPOLOGY).output,
        lambda: np.asarray(interpreted(x, w)),
    ]
    expected = x.astype(np.float32) @ w.astype(np.float32)
    for work in works:
        np.testing.assert_allclose(work(), expected, atol=1e-4 * np.abs(expected).max())
    return best_seconds(works, rounds)


def _in_pallas(interpret):
    """Whole shards go one way round the ring: the fewest steps, which suits the interpreter."""
    import jax
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import tpu as pltpu
    from jax.sharding import Mesh
    from jax.sharding import PartitionSpec as P

    def body(x_ref, w_ref, out_ref, shards, sent, received):
        hop, me = pl.program_id(0), jax.lax.axis_index("ring")

        def pass_on(hop):
            ends, right = (shards.at[hop], shards.at[hop + 1]), ((me + 1) % CHIPS,)
            return pltpu.make_async_remote_copy(*ends, sent, received.at[hop], right)

        pl.when(hop == 0)(lambda: pltpu.sync_copy(x_ref, shards.at[0]))
        pl.when(hop > 0)(lambda: pass_on(hop - 1).wait())
        pl.when(hop < CHIPS - 1)(lambda: pass_on(hop).start())
        out_ref[...] = jax.numpy.dot(shards[hop], w_ref[...], preferred_element_type=np.float32)

    def owner(hop):
        return (jax.lax.axis_index("ring") + CHIPS - hop) % CHIPS, 0

    def on_shards(x, w):
        dma = pltpu.SemaphoreType.DMA
        return pl.pallas_call(
            body,
            jax.ShapeDtypeStruct((CHIPS * len(x), w.shape[1]), np.float32),
            grid=(CHIPS,),
            in_specs=[pl.BlockSpec(memory_space=pl.ANY), pl.BlockSpec(w.shape, lambda _: (0, 0))],
            out_specs=pl.BlockSpec((len(x), w.shape[1]), owner),
            scratch_shapes=[pltpu.VMEM((CHIPS, *x.shape), x.dtype), dma, dma((CHIPS,))],
            compiler_params=pltpu.CompilerParams(vmem_limit_bytes=1 << 26),
            interpret=interpret,
        )(x, w)

    specs = dict(in_specs=(P("ring"), P(None, "ring")), out_specs=P(None, "ring"))
    mesh = Mesh(jax.devices(), ["ring"])
    return jax.jit(jax.shard_map(on_shards, mesh=mesh, check_vma=False, **specs))
