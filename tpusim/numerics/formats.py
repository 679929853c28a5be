"""The element formats of the machine.

In memory an element has its format's own bits. While it is computed on, it is a 32-bit *word*:
the float32 or int32 of the same value. A uint32's word has its bits.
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
F16_CODE, E4M3B11_CODE, E2M1_CODE = range(7, 10)
UINT32_CODE, INT16_CODE, UINT16_CODE, UINT8_CODE, INT4_CODE, UINT4_CODE = range(10, 16)

NAN_WORD = 0x7FC00000  # the only NaN that the machine makes


@dataclass(frozen=True, eq=False)
class Format:
    name: str
    code: int
    dtype: np.dtype[Any]
    is_float: bool
    bits: int  # that an element takes in the machine
    is_signed: bool = True

    @property
    def itemsize(self) -> int:
        """The bytes of an element in a host array, where one of 4 bits takes a whole byte."""
        return self.dtype.itemsize

    def nbytes(self, count: int) -> int:
        """The bytes that `count` elements take in the machine."""
        return -(-count * self.bits // 8)

    @property
    def packing(self) -> int:
        """Elements in 32 bits."""
        return 32 // self.bits

    @property
    def wide(self) -> "Format":
        """The format of its words."""
        return self if self.bits == 32 else F32 if self.is_float else INT32

    @property
    def minimum(self) -> int:
        """Of an integer format."""
        return -(1 << self.bits - 1) if self.is_signed else 0

    @property
    def maximum(self) -> int:
        """Of an integer format."""
        return 1 if self is BOOL else self.minimum + (1 << self.bits) - 1

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return format_of, (self.name,)  # formats compare by identity, in a copy too


F32 = Format("f32", F32_CODE, np.dtype(np.float32), True, 32)
BF16 = Format("bf16", BF16_CODE, np.dtype(ml_dtypes.bfloat16), True, 16)
F16 = Format("f16", F16_CODE, np.dtype(np.float16), True, 16)
E4M3 = Format("e4m3", E4M3_CODE, np.dtype(ml_dtypes.float8_e4m3fn), True, 8)
E5M2 = Format("e5m2", E5M2_CODE, np.dtype(ml_dtypes.float8_e5m2), True, 8)
E4M3B11 = Format("e4m3b11", E4M3B11_CODE, np.dtype(ml_dtypes.float8_e4m3b11fnuz), True, 8)
E2M1 = Format("e2m1", E2M1_CODE, np.dtype(ml_dtypes.float4_e2m1fn), True, 4)
INT32 = Format("int32", INT32_CODE, np.dtype(np.int32), False, 32)
INT16 = Format("int16", INT16_CODE, np.dtype(np.int16), False, 16)
INT8 = Format("int8", INT8_CODE, np.dtype(np.int8), False, 8)
INT4 = Format("int4", INT4_CODE, np.dtype(ml_dtypes.int4), False, 4)
UINT32 = Format("uint32", UINT32_CODE, np.dtype(np.uint32), False, 32, is_signed=False)
UINT16 = Format("uint16", UINT16_CODE, np.dtype(np.uint16), False, 16, is_signed=False)
UINT8 = Format("uint8", UINT8_CODE, np.dtype(np.uint8), False, 8, is_signed=False)
UINT4 = Format("uint4", UINT4_CODE, np.dtype(ml_dtypes.uint4), False, 4, is_signed=False)
BOOL = Format("bool", BOOL_CODE, np.dtype(np.bool_), False, 8, is_signed=False)

FORMATS = (  # indexed by code
    *(F32, BF16, E4M3, E5M2, INT32, INT8, BOOL, F16, E4M3B11, E2M1),
    *(UINT32, INT16, UINT16, UINT8, INT4, UINT4),
)
SIGNED = {fmt.bits: fmt for fmt in (INT4, INT8, INT16, INT32)}  # by bits
UNSIGNED = {fmt.bits: fmt for fmt in (UINT4, UINT8, UINT16, UINT32)}

_WITHIN_16_BIT_FLOATS = (E4M3, E5M2, E4M3B11, E2M1, INT8, UINT8, INT4, UINT4, BOOL)

# For each format, the others whose every value it can represent.
HOLDS_EXACTLY: dict[Format, tuple[Format, ...]] = {
    F32: (BF16, F16, INT16, UINT16, *_WITHIN_16_BIT_FLOATS),
    BF16: _WITHIN_16_BIT_FLOATS,
    F16: _WITHIN_16_BIT_FLOATS,
    E4M3: (E2M1, INT4, UINT4, BOOL),
    E5M2: (E2M1, INT4, BOOL),
    E4M3B11: (INT4, UINT4, BOOL),  # it has no negative zero
    INT32: (INT16, UINT16, INT8, UINT8, INT4, UINT4, BOOL),
    INT16: (INT8, UINT8, INT4, UINT4, BOOL),
    INT8: (INT4, UINT4, BOOL),
    UINT32: (UINT16, UINT8, UINT4, BOOL),
    UINT16: (UINT8, UINT4, BOOL),
    UINT8: (UINT4, BOOL),
    **dict.fromkeys((E2M1, INT4, UINT4), (BOOL,)),
}

_BY_DTYPE = {fmt.dtype: fmt for fmt in FORMATS}
_BY_NAME = {
    **{fmt.name: fmt for fmt in FORMATS},
    **{fmt.dtype.name: fmt for fmt in FORMATS},
    **{f"fp{fmt.bits}": fmt for fmt in (F32, F16)},
    **{f"i{bits}": fmt for bits, fmt in SIGNED.items() if fmt is not INT4},  # NumPy's i4 is int32
    **{f"u{bits}": fmt for bits, fmt in UNSIGNED.items() if bits > 8},  # and its u8 is uint64
    "e4m3fn": E4M3,
    "e4m3b11fnuz": E4M3B11,
    "e2m1fn": E2M1,
    "fp4": E2M1,
    **{f"{f}{x.bits}_{x.name}": x for f in ("fp", "f") for x in (E4M3, E5M2, E4M3B11, E2M1)},
}


def keeps_words(source: Format, target: Format) -> bool:
    """Whether a cast leaves each word as it is, so that it takes no instruction."""
    if source.is_float != target.is_float:
        return False
    return target in (source, source.wide, INT32, UINT32) or source in HOLDS_EXACTLY.get(target, ())


def format_of(dtype: Any) -> Format:
    """The format for a dtype or a name. Other floats become f32 and other integers int32."""
    if isinstance(dtype, Format):
        return dtype
    if isinstance(dtype, np.dtype) and dtype in _BY_DTYPE:
        return _BY_DTYPE[dtype]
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
