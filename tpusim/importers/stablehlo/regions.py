"""What a region of scalars computes: a function that the machine has, or else any other."""

from collections.abc import Sequence
from typing import Any

from tpusim.importers.stablehlo.interpreter import Walk
from tpusim.importers.stablehlo.module import Block
from tpusim.importers.xla.reductions import Reducer

_FOLDS = {name: name for name in ("add", "multiply", "maximum", "minimum")}
_FOLDS |= {name: f"bitwise_{name}" for name in ("and", "or", "xor")}
_LONGEST = 9  # operations in a region that is recognised


def reducer(walk: Walk, block: Block) -> Reducer:
    names = set(folds(block) or ())
    if len(names) == 1:
        return names.pop()

    def combine(lefts: Sequence[Any], rights: Sequence[Any]) -> list[Any]:
        return walk.on_arrays(block, [*lefts, *rights])

    return combine


def folds(block: Block) -> list[str] | None:
    """The ufunc of each result, if each depends on its own pair of operands alone."""
    count, names = len(block.results), []
    for i, formula in enumerate(_formulas(block)):
        name, _, operands = formula.partition("(")
        if name not in _FOLDS or operands not in (f"{i},{count + i})", f"{count + i},{i})"):
            return None
        names.append(_FOLDS[name])
    return names or None


def is_copy(block: Block) -> bool:
    count = len(block.results)
    return _formulas(block) == [str(count + i) for i in range(count)]


def extreme(block: Block) -> str | None:
    """Which, if the region is that of JAX's argmax or argmin."""
    for name, direction in (("maximum", "GT"), ("minimum", "LT")):
        wins = f"or({direction}(0,2),NE(0,0))"
        usual = [f"select({wins},0,2)", f"select(or({wins},and(EQ(0,2),LT(1,3))),1,3)"]
        if _formulas(block) == usual:
            return name
    return None


def _formulas(block: Block) -> list[str]:
    """Each result in terms of the parameters' numbers, or nothing if the region is long."""
    formulas = {parameter: str(number) for number, parameter in enumerate(block.parameters)}
    for op in block.operations:
        is_plain = len(op.results) == 1 and op.attributes.get("compare_type") != "TOTALORDER"
        if block.size > _LONGEST or not is_plain or len(op.operands) > 3:
            return []
        name = op.attributes.get("comparison_direction", op.name)
        formulas[op.results[0]] = f"{name}({','.join(formulas.get(x, '?') for x in op.operands)})"
    return [formulas.get(result, "?") for result in block.results]
