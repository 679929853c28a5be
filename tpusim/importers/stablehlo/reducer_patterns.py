"""Recognises the regions of reductions and scatters that the IR has a direct form for."""

from tpusim.importers.stablehlo.module import Block
from tpusim.importers.stablehlo.translator import Translator
from tpusim.importers.xla.reduction_ops import Reducer

_UFUNCS = {name: name for name in ("add", "multiply", "maximum", "minimum")}
_UFUNCS |= {name: f"bitwise_{name}" for name in ("and", "or", "xor")}
_LONGEST = 9  # the most operations that any of the patterns has


def reducer_of(ctx: Translator, block: Block) -> Reducer:
    names = set(ufuncs_of(block) or ())
    if len(names) == 1:
        return names.pop()
    return lambda lefts, rights: ctx.run_vectorized(block, [*lefts, *rights])


def ufuncs_of(block: Block) -> list[str] | None:
    """The ufunc of each result, if each depends on its own pair of operands alone."""
    count, names = len(block.results), []
    for i, expression in enumerate(_expressions(block)):
        name, _, operands = expression.partition("(")
        if name not in _UFUNCS or operands not in (f"{i},{count + i})", f"{count + i},{i})"):
            return None
        names.append(_UFUNCS[name])
    return names or None


def is_copy(block: Block) -> bool:
    count = len(block.results)
    return _expressions(block) == [str(count + i) for i in range(count)]


def arg_extremum(block: Block) -> str | None:
    """The extremum that the region finds, if it is that of JAX's argmax or argmin."""
    for name, direction in (("maximum", "GT"), ("minimum", "LT")):
        wins = f"or({direction}(0,2),NE(0,0))"
        usual = [f"select({wins},0,2)", f"select(or({wins},and(EQ(0,2),LT(1,3))),1,3)"]
        if _expressions(block) == usual:
            return name
    return None


def _expressions(block: Block) -> list[str]:
    """Each result as text, such as `add(0,1)` with parameters by number. A long region has none."""
    expressions = {parameter: str(number) for number, parameter in enumerate(block.parameters)}
    for op in block.operations:
        is_plain = len(op.results) == 1 and op.attributes.get("compare_type") != "TOTALORDER"
        if block.size > _LONGEST or not is_plain or len(op.operands) > 3:
            return []
        name = op.attributes.get("comparison_direction", op.name)
        expressions[op.results[0]] = (
            f"{name}({','.join(expressions.get(x, '?') for x in op.operands)})"
        )
    return [expressions.get(result, "?") for result in block.results]
