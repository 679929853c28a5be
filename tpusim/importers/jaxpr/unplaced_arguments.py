"""Lets a `shard_map` on explicit axes take arrays that have no sharding, such as NumPy's.

JAX wants each operand's type to match its spec. A `Shape`, or an input at the command line, cannot
say where it is, so here it is placed as the spec says.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any

import jax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from tpusim.importers.jaxpr.jax_internals import after_shard_map_checks
from tpusim.importers.jaxpr.shardings import axis_label, spec_of
from tpusim.trace.context import setting

_PLACING: ContextVar[bool] = ContextVar("placing", default=False)


def placing_arguments() -> AbstractContextManager[None]:
    return setting(_PLACING, True)


def _place(mesh: AbstractMesh, specs: Sequence[object], operands: list[Any]) -> None:
    if not _PLACING.get() or mesh.auto_axes:
        return
    names = list(map(axis_label, mesh.explicit_axes))
    for at, spec in enumerate(specs):
        kind = jax.typeof(operands[at])
        if isinstance(spec, PartitionSpec) and hasattr(kind, "sharding"):
            has, wanted = (any(spec_of(x, kind.ndim, names)) for x in (kind.sharding.spec, spec))
            if wanted and not has:
                operands[at] = jax.reshard(operands[at], NamedSharding(mesh, spec))


after_shard_map_checks(_place)
