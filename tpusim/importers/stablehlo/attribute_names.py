"""Which attributes of an operation its rule reads, and which cannot change a value.

Every other attribute is an error, so that none is silently ignored.
"""

from collections.abc import Iterable

from tpusim.errors import Error
from tpusim.importers.name_tables import names_for

_WINDOW = "window_dimensions window_strides padding"
_GROUPS = "replica_groups channel_handle"
_READ = {
    "all_gather": f"{_GROUPS} use_global_device_ids all_gather_dim",
    "all_reduce": f"{_GROUPS} use_global_device_ids",
    "all_to_all": f"{_GROUPS} split_dimension concat_dimension",
    "batch_norm_grad batch_norm_inference batch_norm_training": "epsilon feature_index",
    "broadcast_in_dim dynamic_broadcast_in_dim": "broadcast_dimensions",
    "chlo.top_k @mhlo.topk": "k largest",
    "chlo.ragged_dot": "ragged_dot_dimension_numbers precision_config",
    "cholesky": "lower",
    "collective_broadcast": f"{_GROUPS} has_dynamic_root",
    "collective_permute": "source_target_pairs channel_handle",
    "compare": "comparison_direction compare_type",
    "concatenate get_dimension_size": "dimension",
    "constant chlo.constant": "value",
    "convolution": "dimension_numbers window_strides padding lhs_dilation rhs_dilation "
    "window_reversal feature_group_count batch_group_count precision_config",
    "dot": "precision_config",
    "dot_general": "dot_dimension_numbers precision_config algorithm",
    "gather": "dimension_numbers slice_sizes",
    "get_tuple_element": "index",
    "iota dynamic_iota": "iota_dimension",
    "pad": "edge_padding_low edge_padding_high interior_padding",
    "reduce reverse": "dimensions",
    "reduce_precision": "exponent_bits mantissa_bits",
    "reduce_scatter": f"{_GROUPS} use_global_device_ids scatter_dimension",
    "reduce_window": f"{_WINDOW} base_dilations window_dilations",
    "scatter": "scatter_dimension_numbers unique_indices",
    "sdy.manual_computation": "in_shardings out_shardings manual_axes",
    "select_and_scatter": _WINDOW,
    "slice": "start_indices limit_indices strides",
    "sort": "dimension is_stable",
    "transpose": "permutation",
    "triangular_solve": "left_side lower unit_diagonal transpose_a",
}
# These repeat what the types or the callee say, or they are advice to another compiler.
_HARMLESS = {
    "all_to_all": "split_count",
    "broadcast": "broadcast_sizes",
    "cbrt cosine exp2 exponential exponential_minus_one log log2 log_plus_one logistic rsqrt sine "
    "sqrt tan tanh": "result_accuracy",
    "chlo.top_k @mhlo.topk": "is_stable",  # ours always is
    "composite chlo.erf chlo.ragged_dot chlo.top_k": "name version decomposition "
    "composite_attributes",
    "dynamic_broadcast_in_dim": "known_expanding_dimensions known_nonexpanding_dimensions",
    "dynamic_slice": "slice_sizes",
    "func.call": "callee no_inline arg_attrs res_attrs",
    "gather scatter": "indices_are_sorted",
    "map": "dimensions",
    "sdy.sharding_constraint sdy.reshard": "sharding",  # which the reader puts on the result
}
_OF_A_CUSTOM_CALL = (
    "call_target_name api_version backend_config called_computations has_side_effect "
    "operand_layouts result_layouts output_operand_aliases"
)
_LAYOUTS = "result_layout source_layout xla_shape layout minor_to_major"  # as XLA's export has them


def names_to_read(operation: str, given: Iterable[str]) -> list[str]:
    """Those of the `given` attributes that the operation's rule reads. An unknown one is an error.

    A name with a dialect's prefix, such as `mhlo.layout_mode`, is discardable in MLIR, so it is
    ignored. So are XLA's own annotations, which start with an underscore.
    """
    read = names_for(operation, _READ)
    known = {*read, *names_for(operation, _HARMLESS), *_LAYOUTS.split()}
    if operation.startswith("@"):
        known.update(_OF_A_CUSTOM_CALL.split())
    for name in (names := list(given)):
        if name not in known and "." not in name and not name.startswith("_"):
            raise Error(
                f"the attribute {name!r:.60} of {operation} is not supported, and may change the "
                "result; remove it if it is only a hint"
            )
    return [name for name in names if name in read]
