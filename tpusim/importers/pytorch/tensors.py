"""PyTorch's tensors and dtypes as the machine's arrays and formats, and back."""

import numpy as np
import torch

from tpusim.errors import Error
from tpusim.ir.types import Shape
from tpusim.numerics.formats import BF16, E4M3, E5M2, F32, INT32, Format, HostArray, format_of

# NumPy lacks these, so they cross as integers of the same width.
_BY_BITS = {torch.bfloat16: BF16, torch.float8_e4m3fn: E4M3, torch.float8_e5m2: E5M2}
_SHARED = ("float32", "float16", "int32", "int16", "int8", "uint32", "uint16", "uint8", "bool")
_FORMATS = _BY_BITS | {getattr(torch, name): format_of(name) for name in _SHARED}
_DTYPES = {fmt: dtype for dtype, fmt in _FORMATS.items()} | {INT32: torch.int64}
_FORMATS |= {torch.float64: F32, torch.int64: INT32}


def has_format(dtype: torch.dtype) -> bool:
    return dtype in _FORMATS


def format_for(dtype: torch.dtype) -> Format:
    if dtype.is_complex:
        raise Error("an argument is complex; pass torch.view_as_real of it, and undo that inside")
    if dtype not in _FORMATS:
        raise Error(f"the machine has no dtype {dtype}; use float32, bfloat16 or an integer")
    return _FORMATS[dtype]


def dtype_for(fmt: Format) -> torch.dtype:
    """An int32 stands for PyTorch's int64, which its labels and indices must be."""
    if fmt not in _DTYPES:
        raise Error(f"PyTorch has no dtype for {fmt}; pass float32, bfloat16 or an integer")
    return _DTYPES[fmt]


def to_array(tensor: torch.Tensor) -> HostArray | Shape:
    """It shares the tensor's memory. A tensor on the meta device has only a shape."""
    fmt = format_for(tensor.dtype)
    if not tensor.numel():
        return np.empty(tensor.shape, fmt.dtype)
    if tensor.is_meta:
        return Shape(tensor.shape, fmt)
    if tensor.layout is not torch.strided:
        raise Error(f"the machine takes no {tensor.layout} tensors; call .to_dense() first")
    if tensor.dtype in _BY_BITS:
        tensor = tensor.detach().view(torch.int16 if fmt is BF16 else torch.int8)
        return np.asarray(tensor.numpy(force=True)).view(fmt.dtype)
    return np.asarray(tensor.numpy(force=True))


def to_tensor(array: HostArray, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A copy, since a module may write to its arguments."""
    is_foreign = format_of(array.dtype) in _BY_BITS.values()
    return torch.tensor(array.astype(np.float32) if is_foreign else array).to(device, dtype)
