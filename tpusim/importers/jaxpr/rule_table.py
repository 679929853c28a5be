"""The rules of all the JAX primitives that are supported, and the translator that uses them."""

from tpusim import lang as tl
from tpusim.importers.jaxpr import (
    collective_rules,
    control_flow_rules,
    data_movement_rules,
    dma_rules,
    dot_rules,
    elementwise_rules,
    pallas_call_rules,
    pallas_value_rules,
    placement_rules,
    prng_rules,
    reduction_rules,
    ref_rules,
)
from tpusim.importers.jaxpr.jax_internals import AbstractRef
from tpusim.importers.jaxpr.translator import Traits, Translator, rules
from tpusim.importers.jaxpr.weights import abstract_weight
from tpusim.ir import Buffer

RULES = {
    **elementwise_rules.RULES,
    **data_movement_rules.RULES,
    **reduction_rules.RULES,
    **dot_rules.RULES,
    **control_flow_rules.RULES,
    **placement_rules.RULES,
    **collective_rules.RULES,
    **prng_rules.RULES,
    **pallas_value_rules.RULES,
    **pallas_call_rules.RULES,
    **ref_rules.RULES,
    **dma_rules.RULES,
    **rules(Traits.GRAPH_ONLY, abstract_weight),
}


def _placeholder_ref(aval: AbstractRef) -> tl.Ref:
    scratch = ref_rules.scratch_for(aval)
    return ref_rules.as_declared(
        tl.Ref(Buffer("a ref", scratch.type, scratch.space, "scratch")), aval
    )


TRANSLATOR = Translator(RULES, _placeholder_ref)
