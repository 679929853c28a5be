"""Which rule traces each operator, and which operators PyTorch breaks down for us."""

from functools import cache

from tpusim.importers.pytorch import (
    control_flow_rules,
    creation_rules,
    data_movement_rules,
    dot_rules,
    elementwise_rules,
    indexing_rules,
    normalization_rules,
    reduction_rules,
    window_rules,
)
from tpusim.importers.pytorch.rules import Rule

_RULES = {
    **control_flow_rules.RULES,
    **creation_rules.RULES,
    **data_movement_rules.RULES,
    **dot_rules.RULES,
    **elementwise_rules.RULES,
    **indexing_rules.RULES,
    **normalization_rules.RULES,
    **reduction_rules.RULES,
    **window_rules.RULES,
}

# Export keeps these, but PyTorch knows how to write them in terms of others.
DECOMPOSED = ("addmv", "col2im", "dist", "elu", "grid_sampler_2d", "hardtanh", "leaky_relu")


def name_of(operator: object) -> str:
    """Such as `aten.add`, whatever the overload."""
    if hasattr(operator, "overloadpacket"):
        return str(operator.overloadpacket)
    return str(getattr(operator, "__name__", operator))


@cache
def rule_for(operator: object) -> Rule | None:
    """One that writes to an operand has none: export makes it functional first."""
    schema = getattr(operator, "_schema", None)
    if schema is None:  # a branch, a loop, or Python's arithmetic on a number from `.item()`
        return control_flow_rules.WITHOUT_SCHEMA.get(name_of(operator))
    name = name_of(operator).removeprefix("aten.").replace(".", "__")
    overload = f"{name}__{schema.overload_name or 'default'}"
    return None if schema.is_mutable else _RULES.get(overload) or _RULES.get(name)
