"""MLIR's types and attributes as plain Python and NumPy values."""

import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from tpusim.errors import Error
from tpusim.importers.stablehlo.mlir_bindings import chlo, ir, stablehlo
from tpusim.importers.stablehlo.module import Tensor, Type
from tpusim.importers.xla.dot_precision import Algorithm
from tpusim.importers.xla.indexed_ops import DimensionNumbers
from tpusim.numerics.casts import admit
from tpusim.numerics.formats import BOOL, F32, FORMATS, INT32, HostArray, format_of

_FLOATS = {"f32": "f32", "bf16": "bf16", "f16": "f16", "f8E4M3FN": "e4m3", "f8E5M2": "e5m2"}
_FLOATS |= {"f8E4M3B11FNUZ": "e4m3b11", "f4E2M1FN": "e2m1"}
_INTEGERS = [fmt for fmt in FORMATS if not fmt.is_float and fmt is not BOOL]
ELEMENT_TYPES = {
    **{theirs: format_of(ours) for theirs, ours in _FLOATS.items()},
    **{f"{'i' if fmt.is_signed else 'ui'}{fmt.bits}": fmt for fmt in _INTEGERS},
    "i64": INT32,
    "i1": BOOL,
}
MAX_ELEMENTS = 2**40  # of one tensor: more than any chip's HBM holds

# Gives the bytes of a `dense_resource` by its name.
Resources = Callable[[str], bytes]


def read_type(kind: ir.Type) -> Type:
    if isinstance(kind, ir.TupleType):
        return [read_type(kind.get_type(i)) for i in range(kind.num_types)]
    if stablehlo.TokenType.isinstance(kind):
        return None
    return read_tensor_type(kind)


def read_tensor_type(kind: ir.Type) -> Tensor:
    if not isinstance(kind, ir.RankedTensorType) or not kind.has_static_shape:
        raise Error(f"the type {kind} is not supported; export tensors of fixed shapes")
    if (element := str(kind.element_type)) not in ELEMENT_TYPES:
        raise Error(
            f"the type {element} is not supported (in {kind}); the machine takes "
            f"{', '.join(ELEMENT_TYPES)}, so cast to one of those before you export"
        )
    if math.prod(max(size, 1) for size in kind.shape) > MAX_ELEMENTS or kind.rank > 24:
        raise Error(f"{kind} is too large: the most is 2^40 elements, in 24 dimensions")
    return Tensor(tuple(kind.shape), ELEMENT_TYPES[element])


def read_attribute(attribute: ir.Attribute, resources: Resources) -> object:
    """An attribute of a kind that no rule needs is returned as its text."""
    match attribute:
        case ir.BoolAttr() | ir.IntegerAttr() | ir.FloatAttr():
            return attribute.value
        case ir.DenseI64ArrayAttr() | ir.DenseBoolArrayAttr():
            return list(attribute)
        case ir.ArrayAttr():
            return [read_attribute(item, resources) for item in attribute]
        case ir.DenseElementsAttr():
            return _elements(attribute)
    for name, fields in _STRUCTURES.items():
        if (kind := getattr(stablehlo, name)).isinstance(attribute):
            return fields(kind(attribute))
    if chlo.PrecisionAttr.isinstance(attribute):
        return chlo.PrecisionAttr(attribute).value
    if chlo.RaggedDotDimensionNumbers.isinstance(attribute):
        return _ragged_dot(chlo.RaggedDotDimensionNumbers(attribute))
    if resource := re.match(r"dense_resource<(.*?)> :", text := str(attribute)):
        return _from_bytes(resources(resource[1]), attribute)
    return text


def _elements(attribute: ir.DenseElementsAttr) -> HostArray:
    """A splat becomes a broadcast view, which takes no memory."""
    shape, fmt = read_tensor_type(attribute.type)
    if 0 in shape:
        return np.empty(shape, fmt.dtype)
    if fmt is F32 or not (fmt.is_float or fmt.bits == 4):
        array = np.asarray(memoryview(attribute))  # type: ignore[arg-type]
        array = admit(np.array(array.flat[0] if attribute.is_splat else array))
        return np.broadcast_to(array, shape)
    # The bindings give no buffer of the other types, but MLIR prints them exactly.
    text = str(attribute)
    text = text[len("dense<") : text.index(">")]
    if text.startswith('"'):
        return _from_bytes(bytes.fromhex(text[3:-1]), attribute)
    numbers = [
        np.array(int(word, 16), f"u{fmt.itemsize}").view(fmt.dtype) if "x" in word else float(word)
        for word in re.findall(r"[^][, ]+", text)
    ]
    array = np.array(list(map(float, numbers))).astype(fmt.dtype)
    return np.broadcast_to(array.reshape(() if attribute.is_splat else shape), shape)


def _from_bytes(data: bytes, attribute: ir.Attribute) -> HostArray:
    shape, fmt = read_tensor_type(attribute.type)
    is_i64 = str(ir.ShapedType(attribute.type).element_type) == "i64"
    dtype = np.dtype(np.int64) if is_i64 else fmt.dtype
    if len(data) != math.prod(shape) * dtype.itemsize:
        raise Error(f"a constant of {attribute.type} has {len(data)} bytes; export it again")
    bits = np.frombuffer(data, np.uint8) & 0xF if fmt.bits == 4 else data
    return admit(np.frombuffer(bits, dtype).reshape(shape))


def _gather(n: stablehlo.GatherDimensionNumbers) -> DimensionNumbers:
    own = n.offset_dims, n.collapsed_slice_dims, n.start_index_map
    batch = n.operand_batching_dims, n.start_indices_batching_dims
    return DimensionNumbers(*own, *batch, n.index_vector_dim)


def _scatter(n: stablehlo.ScatterDimensionNumbers) -> DimensionNumbers:
    own = n.update_window_dims, n.inserted_window_dims, n.scattered_dims_to_operand_dims
    batch = n.input_batching_dims, n.scatter_indices_batching_dims
    return DimensionNumbers(*own, *batch, n.index_vector_dim)


def _convolution(n: stablehlo.ConvDimensionNumbers) -> list[list[int]]:
    kernel = n.kernel_output_feature_dimension, n.kernel_input_feature_dimension
    return [
        [n.input_batch_dimension, n.input_feature_dimension, *n.input_spatial_dimensions],
        [*kernel, *n.kernel_spatial_dimensions],
        [n.output_batch_dimension, n.output_feature_dimension, *n.output_spatial_dimensions],
    ]


def _dot(n: stablehlo.DotDimensionNumbers) -> dict[str, tuple[list[int], list[int]]]:
    return {
        "contracting": (n.lhs_contracting_dimensions, n.rhs_contracting_dimensions),
        "batch": (n.lhs_batching_dimensions, n.rhs_batching_dimensions),
    }


def _ragged_dot(n: chlo.RaggedDotDimensionNumbers) -> list[list[int]]:
    """In the order in which a composite lists them."""
    batch = n.lhs_batching_dimensions, n.rhs_batching_dimensions
    contracting = n.lhs_contracting_dimensions, n.rhs_contracting_dimensions
    return [*batch, *contracting, n.lhs_ragged_dimensions, n.rhs_group_dimensions]


def _algorithm(a: stablehlo.DotAlgorithm) -> Algorithm:
    types = a.lhs_precision_type, a.rhs_precision_type, a.accumulation_type
    return Algorithm(str(types[0]), str(types[1]), str(types[2]), a.num_primitive_operations)


_STRUCTURES: dict[str, Callable[[Any], object]] = {
    "GatherDimensionNumbers": _gather,
    "ScatterDimensionNumbers": _scatter,
    "ConvDimensionNumbers": _convolution,
    "DotDimensionNumbers": _dot,
    "ChannelHandle": lambda a: a.handle,
    "DotAlgorithm": _algorithm,
    **dict.fromkeys(
        ("ComparisonDirectionAttr", "ComparisonTypeAttr", "PrecisionAttr", "TransposeAttr"),
        lambda a: a.value,
    ),
}
