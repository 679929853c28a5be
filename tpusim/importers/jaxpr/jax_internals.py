"""Every private name of JAX that tpusim uses."""

from collections.abc import Callable
from inspect import getmodule
from typing import Any

import jax
from jax._src import compiler as xla_compiler
from jax._src import xla_bridge
from jax._src.callback import _callback_op_sharding, emit_python_callback
from jax._src.config import traceback_filtering
from jax._src.core import (
    JaxprEqnContext,
    extend_axis_env_nd,
    internal_mutable_array_effect,
    jaxprs_in_params,
)
from jax._src.dispatch import runtime_tokens
from jax._src.interpreters.mlir import _lowerings, _platform_specific_lowerings
from jax._src.interpreters.pxla import ExecuteReplicated
from jax._src.lib import xla_client
from jax._src.pallas.core import (
    BlockMapping,
    GridMapping,
    Mesh,
    debug_checks_enabled,
    is_dynamic_dim,
    tracing_grid_env,
)
from jax._src.pallas.einshape import _einshape, _einshape_kernel
from jax._src.pallas.mosaic import pipeline as emitter
from jax._src.pallas.mosaic.tpu_info import TpuInfo
from jax._src.pallas.mpmd import mpmd_map_p
from jax._src.pallas.pallas_call import pallas_call_p
from jax._src.shard_map import shard_map_p
from jax._src.state import TransformedRef
from jax._src.state.discharge import discharge_state
from jax._src.state.indexing import NDIndexer
from jax._src.state.types import (
    AbstractRef,
    AccumEffect,
    BitcastTransform,
    ReshapeTransform,
    Transform,
    TransposeTransform,
    WriteEffect,
)
from jax._src.tree_util import tracing_registry

__all__ = [
    "AbstractRef",
    "AccumEffect",
    "BitcastTransform",
    "BlockMapping",
    "ExecuteReplicated",
    "GridMapping",
    "JaxprEqnContext",
    "Mesh",
    "NDIndexer",
    "ReshapeTransform",
    "Transform",
    "TransformedRef",
    "TransposeTransform",
    "WriteEffect",
    "_callback_op_sharding",
    "_einshape",
    "_einshape_kernel",
    "_lowerings",
    "_platform_specific_lowerings",
    "after_shard_map_checks",
    "debug_checks_enabled",
    "discharge_state",
    "emit_python_callback",
    "emitter",
    "extend_axis_env_nd",
    "internal_mutable_array_effect",
    "is_dynamic_dim",
    "jaxprs_in_params",
    "jitted_like",
    "mpmd_map_p",
    "pallas_call_p",
    "runtime_tokens",
    "shard_map_p",
    "tpu_info",
    "traceback_filtering",
    "tracing_grid_env",
    "tracing_registry",
    "xla_bridge",
    "xla_client",
    "xla_compiler",
]

tpu_info: Any = getmodule(TpuInfo)  # where it is depends on the release


def after_shard_map_checks(hook: Callable[[Any, Any, Any], None]) -> None:
    """`hook` gets each `shard_map`'s mesh, flat specs and list of operands, which it may change."""
    module: Any = getmodule(jax.shard_map)
    check = module._check_specs_vs_args

    def checked(fn: object, mesh: object, *rest: object) -> None:
        check(fn, mesh, *rest)
        hook(mesh, *rest[-2:])

    module._check_specs_vs_args = checked


def jitted_like(jitted: object, fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, with the shardings and static and donated arguments of `jitted`, if `jit` made that."""
    if (info := getattr(jitted, "_jit_info", None)) is None:
        return fn
    names = "static_argnums", "static_argnames", "donate_argnums", "donate_argnames"
    options = {name: getattr(info, name) for name in names}
    for name in ("in_shardings", "out_shardings"):
        tree, leaves = (getattr(info, f"{name}_{part}") for part in ("treedef", "leaves"))
        options[name] = tree.unflatten(leaves)
    new: Callable[..., Any] = jax.jit(fn, **options)
    return new
