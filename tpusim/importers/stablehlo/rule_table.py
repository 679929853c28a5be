"""The rules of all the StableHLO operations that are supported."""

from tpusim.importers.stablehlo import (
    collective_rules,
    control_flow_rules,
    data_movement_rules,
    dot_rules,
    elementwise_rules,
    reduction_rules,
)

RULES = {
    **elementwise_rules.RULES,
    **data_movement_rules.RULES,
    **reduction_rules.RULES,
    **dot_rules.RULES,
    **control_flow_rules.RULES,
    **collective_rules.RULES,
}
