"""Checks that a region is well formed."""

from tpusim.errors import Error
from tpusim.ir.graph import Op, Region, Source, Value
from tpusim.ir.source_locations import located


def verify(region: Region) -> None:
    """Every value is made before it is used, where the use can see it, and has its op's type."""
    _verify(region, {})


def verified(region: Region) -> Region:
    """The same graph, if it passes `verify` and every op is as its definition asks."""
    for op in region.walk():
        try:
            verify_op(op)
        except Error as error:
            raise located(error, op.source) from None
    verify(region)
    return region


def verify_op(op: Op) -> None:
    extra = len(op.operands) - op.arity
    if extra < 0 or (extra and not op.variadic):
        count = f"{op.arity}{' or more' * op.variadic}"
        raise Error(f"{op.opcode} takes {count} operands, not {len(op.operands)}")
    op.verify()


def _verify(region: Region, visible: dict[Value, None]) -> None:
    """`visible` is a set that keeps its order, so that the region's own values can be popped."""
    outside = len(visible)
    visible.update(dict.fromkeys(region.parameters))
    for op in region.ops:
        _require_visible(op.uses, visible, op.source)
        for inner in op.regions:
            _verify(inner, visible if op.open_regions else {})
        if op.result_types() != [result.type for result in op.results]:
            raise located(Error(f"the results of {op.opcode} have the wrong types"), op.source)
        for result in op.results:
            visible[result] = None
    _require_visible(region.results, visible, None)
    for _ in range(len(visible) - outside):
        visible.popitem()


def _require_visible(
    uses: tuple[Value, ...], visible: dict[Value, None], source: Source | None
) -> None:
    if not all(map(visible.__contains__, uses)):
        problem = "a value is used outside the branch, loop or kernel that made it"
        fix = "return it, or pass it on through a ref"
        raise located(Error(f"{problem}, or is left from an earlier run; {fix}"), source)
