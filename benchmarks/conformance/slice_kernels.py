"""JAX's and vLLM's kernels that span chips. Call `make_importable` before using vLLM's."""

from functools import partial
from importlib import import_module

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu import all_gather as gathering

from benchmarks.conformance.workloads import Call, Inputs, Workload, in_f32


def _mesh(**sizes: int) -> jax.sharding.Mesh:
    kinds = (jax.sharding.AxisType.Auto,) * len(sizes)
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), kinds)


def all_gather(inputs: Inputs, space: object, **sizes: int) -> Call:
    rows, columns = inputs.choose((32 * sizes["x"], 128), (4096, 1024))
    function = partial(gathering.all_gather, mesh=_mesh(**sizes), axis_name="x", memory_space=space)
    size = f"{rows}×{columns} of bf16"
    return Call(function, [inputs.normal(rows, columns)], lambda x: x, size, 0, "2x4")


def all_gather_matmul(inputs: Inputs) -> Call:
    module = import_module("tpu_inference.kernels.collectives.all_gather_matmul")
    m, k, n, block = inputs.choose((256, 256, 2048, 128), (1024, 8192, 28672, 512))
    function = partial(module.all_gather_matmul, mesh=_mesh(x=8), axis_name="x", bn=block, bk=block)
    args = [inputs.normal(m, k), inputs.normal(k, n)]
    return Call(function, args, in_f32(jnp.dot), f"{m}×{k}×{n}", topology="2x4")


def fused_moe(inputs: Inputs) -> Call:
    """The kernel routes the tokens itself, so even its time needs values."""
    module = import_module("tpu_inference.kernels.fused_moe.v1.kernel")
    small, production = (4, 64, 16, 2, 256, 256), (8, 512, 128, 8, 2048, 768)
    chips, tokens, experts, top_k, hidden, inner = inputs.choose(small, production)
    values, mesh = Inputs(is_production=False), _mesh(data=1, model=chips)
    # At the production size, the experts share their weights.
    distinct = inputs.choose(experts, 1)
    shapes = (2, hidden, inner), (inner, hidden)
    weights = [values.normal(distinct, *shape, scale=shape[-2] ** -0.5) for shape in shapes]
    ranks = np.argsort(values.normal(tokens, experts, dtype=np.float32))  # so that there is no tie
    args = [
        values.normal(tokens, hidden),
        *(np.broadcast_to(x, (experts, *x.shape[1:])) for x in weights),
        (ranks / 8).astype(jnp.bfloat16),
    ]
    rows, columns, depth = inputs.choose((8, 256, 256), (16, 384, 512))  # as in its tests
    blocks = dict(bt=rows, btc=rows, bf=columns, bfc=columns)
    blocks |= dict(bd1=depth, bd2=depth, bd1c=256, bd2c=256)
    function = partial(module.fused_ep_moe, mesh, top_k=top_k, **blocks)
    size = f"{tokens} tokens, {top_k} of {experts} experts of {hidden}×{inner}"
    reference = partial(module.ref_moe, top_k=top_k)
    race = ".*a2a_s_acc_x2_vmem is written before the wait for this copy from it"
    return Call(function, args, reference, size, topology=inputs.choose("2x2", "2x4"), fault=race)


JAX_WORKLOADS: dict[str, Workload] = {
    "all_gather, in VMEM": partial(all_gather, space=pltpu.VMEM, x=8),
    "all_gather, in HBM": partial(all_gather, space=pl.ANY, x=8),
    "all_gather, in VMEM, on one axis of two": partial(all_gather, space=pltpu.VMEM, x=4, y=2),
    "all_gather, in HBM, on one axis of two": partial(all_gather, space=pl.ANY, y=2, x=4),
}
VLLM_WORKLOADS: dict[str, Workload] = {
    "all-gather matmul": all_gather_matmul,
    "fused mixture of experts": fused_moe,
}
