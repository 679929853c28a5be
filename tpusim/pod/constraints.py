"""Sharding annotations for user programs. On one chip, each has its unsharded meaning.

`mesh` maps names to sizes. By default it is that of `pod.run`, or the slice's own axes: x, y, z.
"""

from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from tpusim.errors import Error
from tpusim.ir import Shape
from tpusim.ir.builder import active, is_tracing, recording
from tpusim.ir.source_locations import located_errors
from tpusim.numerics.formats import HostArray
from tpusim.numerics.integers import is_integer
from tpusim.spmd.annotations import Annotation, Constrain, PerChip, Pipeline
from tpusim.spmd.partition_specs import Axes, Mesh
from tpusim.trace.arguments import Program
from tpusim.trace.context import MESH_AXES, SLICE, setting
from tpusim.trace.promotion import as_value
from tpusim.trace.tracer import Array

MAX_MICROBATCHES = 1024

MESH: ContextVar[Mesh | None] = ContextVar("mesh", default=None)
_STAGES: ContextVar[Axes] = ContextVar("stages", default=())  # the axes of the pipelines around

Sizes = Mapping[str, int] | None


def constrain(x: Any, spec: object, *, mesh: Sizes = None) -> Any:
    """`x`, sharded by `spec` from here on."""
    if not (whole := _mesh(mesh)):
        return x
    with located_errors():
        value = as_value(x)
        parsed = _free(whole).even_spec(spec, value.type, "the constrained array")
    return _annotate(Constrain((value,), mesh=whole, spec=parsed))[0]


def per_chip(
    fn: Program,
    specs: Sequence[object],
    out_specs: Sequence[object],
    *,
    summed: object = None,
    mesh: Sizes = None,
) -> Program:
    """`fn`, called on each chip's shards. This is how a kernel is sharded.

    `specs` shard its inputs, and `out_specs` say how its results fit together. Along the mesh axes
    `summed`, the results are partial sums. `validate` checks that those claims are true.
    """
    if not callable(fn):
        raise Error(f"per_chip takes a function, such as tpusim.kernels.matmul, not {fn!r:.40}")

    def sharded(*args: Array | HostArray) -> object:
        if not (whole := _mesh(mesh)):
            return fn(*args)
        free = _free(whole)
        with located_errors():
            values = list(map(as_value, args))
            given = zip(free.specs(specs, len(args), "input of per_chip"), values, strict=True)
            ins = [free.even_spec(spec, x.type, "an input of per_chip") for spec, x in given]
            types = list(map(free.shard_type, (value.type for value in values), ins))
            with recording(types, nested=True) as body, setting(MESH_AXES, whole.sizes):
                returned = fn(*map(Array, body.parameters))
                several = isinstance(returned, tuple | list)
                body.results = tuple(map(as_value, returned if several else [returned]))
            shards, what = [result.type for result in body.results], "result of per_chip"
            claims = zip(free.specs(out_specs, len(shards), what), shards, strict=True)
            outs = [free.spec(spec, shard.ndim, f"a {what}") for spec, shard in claims]
            partial = tuple(dict.fromkeys(free.axes(summed, "summed")))
            if any(axis in axes for spec in outs for axes in spec for axis in partial):
                raise Error("an axis is both summed and in out_specs; leave it out of one")
        op = PerChip(
            tuple(values),
            regions=(body,),
            mesh=whole,
            in_specs=ins,
            out_specs=outs,
            partial=[partial] * len(outs),
        )
        results = _annotate(op)
        return tuple(results) if several else results[0]

    return sharded


def pipeline(
    layer: Program,
    x: Any,
    *weights: Any,
    axis: str = "stage",
    microbatches: int = 1,
    mesh: Sizes = None,
) -> Any:
    """`x = layer(x, *(w[i] for w in weights))` for each `i`, with the layers spread over `axis`.

    The first dimension of `x` is split into microbatches, so its rows must not affect one another.
    """
    depths = {np.shape(w)[:1] for w in weights}
    if not callable(layer) or len(depths) != 1 or () in depths or not np.shape(x):
        raise Error(
            "pipeline takes a layer's function, a batch, and weights that all have the layers "
            "as their first dimension"
        )
    is_in_range = is_integer(microbatches) and 0 < microbatches <= MAX_MICROBATCHES
    if not is_in_range or len(x) % microbatches:
        raise Error(
            f"microbatches is {microbatches!r:.40}; give a number up to {MAX_MICROBATCHES:,} that "
            f"divides the batch of {len(x)}"
        )
    whole = _mesh(mesh)
    if not whole or not _free(whole).axes([axis], "the pipeline"):
        for depth in range(len(weights[0])):
            x = layer(x, *(w[depth] for w in weights))
        return x

    with located_errors():
        batch, *stacks = values = list(map(as_value, (x, *weights)))
        for stack in stacks:
            whole.even_spec([axis], stack.type, "a stack of the pipeline's weights")
        part = Shape((len(x) // microbatches, *batch.type.shape[1:]), batch.type.format)
        types = [part, *(Shape(stack.type.shape[1:], stack.type.format) for stack in stacks)]
        with (
            recording(types, nested=True) as body,
            setting(MESH, whole),
            setting(_STAGES, (*_STAGES.get(), axis)),
        ):
            body.results = (as_value(layer(*map(Array, body.parameters))),)
        if (returned := body.results[0].type) != part:
            raise Error(f"a pipeline's layer must keep its type, and {part} became {returned}")
    op = Pipeline(
        tuple(values), regions=(body,), mesh=whole, axes=(axis,), microbatches=microbatches
    )
    return _annotate(op)[0]


def _mesh(sizes: Sizes) -> Mesh | None:
    """None where the code is for one chip."""
    if not is_tracing() or active().in_kernel or MESH_AXES.get(None) is not None:
        return None
    with located_errors():
        given = None if sizes is None else Mesh.of(sizes)
        if own := MESH.get():
            if given and given != own:
                raise Error(f"the mesh here is {own}, not {given}; leave out mesh=")
            return own
        if not (slice_ := SLICE.get()):
            return None
        mesh = given or Mesh.of_slice(slice_)
        mesh.require_slice(slice_)
        return mesh


def _free(mesh: Mesh) -> Mesh:
    """The axes that a spec may name."""
    return Mesh({name: size for name, size in mesh.sizes.items() if name not in _STAGES.get()})


def _annotate(op: Annotation) -> list[Array]:
    return list(map(Array, active().add(op)))
