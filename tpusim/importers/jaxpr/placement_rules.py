"""The rules of the primitives that say where arrays are, and of `shard_map`."""

from collections.abc import Iterator, Sequence

from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Jaxpr
from jax.sharding import AbstractMesh, PartitionSpec

from tpusim.importers.jaxpr.refusals import Refusals
from tpusim.importers.jaxpr.shardings import axes_among, mesh_of, placed, require_devices, spec_of
from tpusim.importers.jaxpr.translator import Traits, Translator, rules
from tpusim.importers.jaxpr.values import JaxValue, Key, is_empty, is_key, zeros
from tpusim.ir.builder import active
from tpusim.spmd.partition_specs import Axes, Spec
from tpusim.spmd.per_chip import auto_axes, call_per_chip, needs_slice, one_term, sharding_slice
from tpusim.trace.context import MESH_AXES, setting
from tpusim.trace.tracer import Array


def jit(
    *operands: JaxValue,
    jaxpr: ClosedJaxpr,
    in_shardings: Sequence[object],
    out_shardings: Sequence[object],
    translator: Translator,
    **_: object,
) -> list[JaxValue]:
    results = translator.run(jaxpr, list(map(placed, operands, in_shardings)))
    return list(map(placed, results, out_shardings))


def shard_map(
    *operands: JaxValue,
    jaxpr: Jaxpr,
    mesh: AbstractMesh,
    in_specs: Sequence[PartitionSpec],
    out_specs: Sequence[PartitionSpec],
    newly_manual_axes: frozenset[object],
    check_vma: bool,
    translator: Translator,
    **_: object,
) -> Sequence[JaxValue | None]:
    own, slice_ = mesh_of(mesh), sharding_slice()
    if slice_:
        require_devices(own, slice_)
    manual = axes_among(newly_manual_axes, auto_axes(own))
    if not slice_ and own.size(manual) > 1:  # which is all that is wrong with its body
        raise Refusals({str(needs_slice("this shard_map", own.chips)): active().pinned[-1]}, jaxpr)
    if not slice_ or own.chips == 1:
        with setting(MESH_AXES, MESH_AXES.get(own.sizes) if own.chips > 1 else own.sizes):
            return translator.run(jaxpr, operands)
    inputs, outputs = (
        [x.aval for x in atoms] for atoms in ((*jaxpr.constvars, *jaxpr.invars), jaxpr.outvars)
    )

    def for_each_array(
        specs: Sequence[PartitionSpec], avals: Sequence[ShapedArray]
    ) -> list[tuple[Spec, Axes]]:
        return [
            (spec_of(spec, aval.ndim, manual), tuple(sorted(axes_among(spec.unreduced, manual))))
            for spec, aval in zip(specs, avals, strict=True)
            for _ in range(0 if is_empty(aval) else 1 + is_key(aval.dtype))
        ]

    ins, outs = for_each_array(in_specs, inputs), for_each_array(out_specs, outputs)

    def body(shards: list[Array]) -> list[Array]:
        terms = (one_term(x, own, unreduced) for x, (_, unreduced) in zip(shards, ins, strict=True))
        return _arrays(translator.run(jaxpr, _values(terms, inputs)))

    specs = [spec for spec, _ in ins], [spec for spec, _ in outs]
    results = call_per_chip(body, _arrays(operands), own, *specs, manual, [x for _, x in outs])
    return _values(iter(results), outputs)


def _arrays(values: Sequence[JaxValue]) -> list[Array]:
    words = (word for x in values for word in (x if isinstance(x, Key) else [x]))
    return [x for x in words if isinstance(x, Array)]  # an empty one is NumPy's


def _values(arrays: Iterator[Array], avals: Sequence[ShapedArray]) -> list[JaxValue]:
    """The inverse of `_arrays`."""

    def value(aval: ShapedArray) -> JaxValue:
        if is_empty(aval):
            return zeros(aval)
        return Key(next(arrays), next(arrays)) if is_key(aval.dtype) else next(arrays)

    return list(map(value, avals))


RULES = rules(Traits.GRAPH_ONLY, shard_map) | rules(
    Traits.NONE,
    jit,
    device_put=lambda *operands, devices, **_: list(map(placed, operands, devices)),
    sharding_constraint=lambda x, sharding, **_: placed(x, sharding),
    reshard=lambda x, **_: x,  # the translator shards it as its type says
)
