"""Checks that no parameter of a primitive is silently ignored.

A rule reads the parameters that its signature names. Any other must be listed here, as one that
cannot change a value, or it is an error.
"""

import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping
from functools import cache

from tpusim.errors import Error
from tpusim.importers.name_tables import names_for

_CALLS = "jit remat2 call closed_call custom_jvp_call custom_vjp_call custom_vmap_call composite"
_CALLS += " eval_jaxpr"
_SCATTERS = "scatter scatter-add scatter-sub scatter-mul scatter-min scatter-max"
_TRANSCENDENTALS = "cbrt cos erfc exp exp2 expm1 log log2 log1p logistic rsqrt sin sqrt tan tanh"

# Each table maps primitives to parameters that their rules may ignore.
_IN_THE_RESULTS_TYPE = {
    "argmax argmin": "index_dtype",
    "bitcast": "ty",
    "bitcast_convert_type convert_element_type": "new_dtype weak_type",
    "broadcast_in_dim broadcast_to empty empty2 iota": "shape dtype",
    "conv_general_dilated dot_general ragged_dot_general": "preferred_element_type",
    "dynamic_slice": "slice_sizes",
    "mul": "out_dtype",
    "prng_join random_seed random_wrap": "impl",
    "reshape": "new_sizes",
    "squeeze": "dimensions",
    "stochastic_round unpack_elementwise": "target_dtype unpacked_dtype",
}
_FOR_TRANSFORMATIONS = {  # such as grad and vmap, which JAX has already applied
    "cond": "branches_platforms",
    "custom_jvp_call": "jvp_jaxpr_fun num_consts symbolic_zeros",
    "custom_vjp_call": "fwd_jaxpr_thunk bwd num_consts out_trees symbolic_zeros",
    "custom_vmap_call": "rule in_tree out_tree",
    "reduce": "computation",
    "remat2": "differentiated policy prevent_cse",
    "run_scoped": "ref_transforms",
    "scan": "linear _split_transpose",
}
_PLACEMENTS = {
    "broadcast_in_dim convert_element_type iota reshape": "sharding",
    "device_put": "srcs copy_semantics",
    "dma_start dma_wait semaphore_signal": "device_id_type insert_dummy_device is_wait_send",
    "empty2 with_memory_space_constraint": "memory_space",
    "jit": "in_layouts out_layouts ctx_mesh donated_invars",
    "layout_constraint sharding_constraint": "layout sharding context_mesh unconstrained_dims",
    "reshard": "dst_sharding concrete_mesh reduction_order",
}
_HINTS = {  # names, promises, and advice to another compiler
    f"{_CALLS} name": "name",
    f"{_SCATTERS} gather": "indices_are_sorted unique_indices",
    _TRANSCENDENTALS: "accuracy",  # the machine has one way to compute each
    "composite": "attributes version",
    "debug_callback": "callback effect partitioned",
    "debug_print": "has_placeholders logging_record np_printoptions ordered partitioned",
    "dma_start": "priority",
    "jit": "inline keep_unused compiler_options_kvs",
    "masked_load masked_swap": "cache_modifier eviction_policy is_volatile",
    "pallas_call mpmd_map": "debug interpret metadata",
    "dma_start dma_wait semaphore_signal semaphore_wait": "_unsafe_no_write_effect",
    "empty_ref new_ref": "pin",
    "polynomial": "unroll",
    "program_order": "enforce strict_in strict_out exclude_mask",
    "relayout": "dst_layout",
    "request_p_state": "p_state",
    "top_k": "is_stable",  # the machine's always is
    "xla_metadata_call": "xla_metadata ad_metadata",
    "reciprocal": "approx full_range",
    "trace_value": "label",
}
_ONLY_UNSET = {  # these may be ignored only while they are empty or None
    "mpmd_map": "external_meshes",
    "pallas_call": "mesh",
    "semaphore_signal semaphore_wait": "memory_scope",
}

# The fields of Pallas' own parameters: those that a rule reads, and then the hints.
_FIELDS = {
    "CompilerParams": "dimension_semantics vmem_limit_bytes "
    "allow_input_fusion collective_id has_side_effects flags internal_scratch_in_bytes "
    "serialization_format disable_bounds_checks disable_semaphore_checks skip_device_barrier "
    "allow_collective_id_without_custom_barrier shape_invariant_numerics use_tc_tiling_on_sc "
    "needs_layout_passes fuse_transposed_lhs_in_matmul kernel_type opt_level "
    "use_compiler_pipeline_emitter "
    "num_warps num_stages",  # a GPU's
    "CostEstimate": "flops transcendentals bytes_accessed remote_bytes_transferred",
    "Buffered": "buffer_count revisit use_lookahead",
    "BlockMapping": "block_shape block_aval transformed_block_aval index_map_jaxpr pipeline_mode "
    "index_map_out_tree array_aval origin debug",
}


def require_known(
    primitive: str, rule: Callable[..., object], parameters: Mapping[str, object]
) -> None:
    for error in unknown_parameters(primitive, rule, parameters):
        raise error


def unknown_parameters(
    primitive: str, rule: Callable[..., object], parameters: Mapping[str, object]
) -> Iterator[Error]:
    for name in sorted(parameters.keys() - _known(primitive, rule)):
        if name not in names_for(primitive, _ONLY_UNSET) or parameters[name]:
            yield _unknown(name, f"the JAX primitive {primitive}")


def require_known_fields(record: object) -> None:
    """A field of one of Pallas' dataclasses that `_FIELDS` does not list must have its default."""
    kind = type(record).__name__
    for field in dataclasses.fields(record) if dataclasses.is_dataclass(record) else ():
        is_known = field.name in _FIELDS.get(kind, "").split()
        if not is_known and (value := getattr(record, field.name)) and value != field.default:
            raise _unknown(field.name, f"Pallas' {kind}")


def _unknown(name: str, owner: str) -> Error:
    return Error(
        f"the parameter {name} of {owner} is not supported, and may change the result; leave it "
        "out, or use a release of JAX that does not set it"
    )


@cache
def _known(primitive: str, rule: Callable[..., object]) -> set[str]:
    tables = _IN_THE_RESULTS_TYPE, _FOR_TRANSFORMATIONS, _PLACEMENTS, _HINTS
    return _read_by(rule) | names_for(primitive, *tables) | {"out_sharding"}  # see `as_stated`


def _read_by(rule: Callable[..., object]) -> set[str]:
    own = set(inspect.signature(rule, follow_wrapped=False).parameters)
    return own | _read_by(rule.__wrapped__) if hasattr(rule, "__wrapped__") else own
