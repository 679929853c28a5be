"""The element formats of the machine.

In memory an element has its format's own bits. While it is computed on, it is a 32-bit *word*:
the float32 or int32 of the same value.
"""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from tpusim.errors import Error, suggest

HostArray = NDArray[Any]  # a NumPy array, not a traced one, of any dtype

# What jitted code calls the formats.
F32_CODE, BF16_CODE, E4M3_CODE, E5M2_CODE, INT32_CODE, INT8_CODE, BOOL_CODE = range(7)

NAN_WORD = 0x7FC00000  # the only NaN that the machine makes


@dataclass(frozen=True, eq=False)
class Format:
    name: str
    code: int
    dtype: np.dtype[Any]
    is_float: bool

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def packing(self) -> int:
        """Elements in 32 bits."""
        return 4 // self.itemsize

    @property
    def wide(self) -> "Format":
        """The format of its words."""
        return F32 if self.is_float else INT32

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return format_of, (self.name,)  # formats compare by identity, in a copy too


F32 = Format("f32", F32_CODE, np.dtype(np.float32), True)
BF16 = Format("bf16", BF16_CODE, np.dtype(ml_dtypes.bfloat16), True)
E4M3 = Format("e4m3", E4M3_CODE, np.dtype(ml_dtypes.float8_e4m3fn), True)
E5M2 = Format("e5m2", E5M2_CODE, np.dtype(ml_dtypes.float8_e5m2), True)
INT32 = Format("int32", INT32_CODE, np.dtype(np.int32), False)
INT8 = Format("int8", INT8_CODE, np.dtype(np.int8), False)
BOOL = Format("bool", BOOL_CODE, np.dtype(np.bool_), False)

FORMATS = (F32, BF16, E4M3, E5M2, INT32, INT8, BOOL)  # indexed by code

# For each format, the others whose every value it can represent.
HOLDS_EXACTLY = {
    F32: (BF16, E4M3, E5M2, INT8, BOOL),
    BF16: (E4M3, E5M2, INT8, BOOL),
    INT32: (INT8, BOOL),
    **dict.fromkeys((E4M3, E5M2, INT8), (BOOL,)),
}

_BY_DTYPE = {fmt.dtype: fmt for fmt in FORMATS}
_BY_NAME = {
    **{fmt.name: fmt for fmt in FORMATS},
    **{fmt.dtype.name: fmt for fmt in FORMATS},
    "fp32": F32,
    "i32": INT32,
    "i8": INT8,
    "e4m3fn": E4M3,
    **{f"{prefix}_{fmt.name}": fmt for prefix in ("fp8", "f8") for fmt in (E4M3, E5M2)},
}


def format_of(dtype: Any) -> Format:
    """The format for a dtype or a name. Other floats become f32 and other integers int32."""
    if isinstance(dtype, Format):
        return dtype
    if isinstance(dtype, str) and dtype.lower() in _BY_NAME:
        return _BY_NAME[dtype.lower()]
    try:
        if dtype is None:
            raise TypeError
        native = np.dtype(dtype).newbyteorder("=")
    except (TypeError, ValueError, SyntaxError):
        raise Error(f"unknown dtype {dtype!r}; {_choices(str(dtype))}") from None
    if native in _BY_DTYPE:
        return _BY_DTYPE[native]
    if np.issubdtype(native, np.floating):
        return F32
    if native.kind in "iu":
        return INT32
    raise Error(f"the machine has no dtype {native}; {_choices(str(native))}")


def _choices(name: str) -> str:
    return suggest(name, [fmt.name for fmt in FORMATS])
