"""Puts a program with several meshes over the same devices on one, by splitting their axes.

On `(x=4, y=2)` and `(a=2, b=4)`, x becomes x.0 and x.1. Then a is x.0, and b is x.1 and y.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

from tpusim.errors import Error
from tpusim.ir import Op, Region, ops
from tpusim.spmd.annotations import Annotation, Constrain, PerChip, Pipeline
from tpusim.spmd.partition_specs import Axes, Mesh, Spec


def common_mesh(meshes: Sequence[Mesh]) -> Mesh:
    """The first, with its axes split wherever an axis of another begins."""
    cuts = sorted({end for mesh in meshes for span in _spans(mesh).values() for end in span})
    if any(later % earlier for earlier, later in pairwise(cuts)):
        raise Error(
            f"the meshes {' and '.join(map(str, meshes))} have no common split into axes; "
            "use one of them for the whole program"
        )
    sizes: dict[str, int] = {}
    for name, (start, end) in _spans(meshes[0]).items():
        parts = [b // a for a, b in pairwise(cuts) if start <= a < end] or [1]
        sizes |= {f"{name}.{at}" if parts[1:] else name: size for at, size in enumerate(parts)}
    return Mesh(sizes)


def on_mesh(region: Region, common: Mesh, around: Mesh | None = None) -> Region:
    """The same program, in the axes of the `common` mesh. It keeps its values."""
    return replace(region, ops=[_renamed(op, common, around) for op in region.ops])


def _spans(mesh: Mesh) -> dict[str, tuple[int, int]]:
    """For each axis, the product of the sizes before it, without and with its own."""
    names = list(mesh.sizes)
    return {x: (mesh.size(names[:at]), mesh.size(names[: at + 1])) for at, x in enumerate(names)}


def _renamed(op: Op, common: Mesh, around: Mesh | None) -> Op:
    own = op.mesh if isinstance(op, Annotation) else around
    changes: dict[str, Any] = {"mesh": common} if isinstance(op, Annotation) else {}

    def axes(names: Axes) -> Axes:
        spans, parts = _spans(own or common), _spans(common).items()
        return tuple(x for n in names for x, (a, b) in parts if spans[n][0] <= a < b <= spans[n][1])

    def spec(given: Spec) -> Spec:
        return tuple(map(axes, given))

    match op:
        case Constrain():
            changes |= {"spec": spec(op.spec)}
        case PerChip():
            changes |= {"in_specs": [*map(spec, op.in_specs)], "auto": axes(op.auto)}
            changes |= {
                "out_specs": [*map(spec, op.out_specs)],
                "partial": [*map(axes, op.partial)],
            }
        case Pipeline() | ops.Collective() | ops.AxisIndex():
            changes |= {"axes": axes(op.axes)}
    if op.regions:
        changes["regions"] = tuple(on_mesh(inner, common, own) for inner in op.regions)
    return replace(op, **changes) if changes else op
