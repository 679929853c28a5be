"""A struct's annotations give the dtype that one would write by hand."""

from typing import Annotated

import numpy as np
from numpy.typing import NDArray

from tpusim.structs import Int32, Struct


def test_fields_are_packed_in_order():
    class Mixed(Struct):
        narrow: Int32
        wide: int
        cost: float
        gain: np.float32
        origins: Annotated[NDArray[np.int16], (2, 3)]

    fields = [("narrow", "i4"), ("wide", "i8"), ("cost", "f8"), ("gain", "f4")]
    assert Mixed.dtype == np.dtype([*fields, ("origins", "i2", (2, 3))])
    assert Mixed.dtype.itemsize == 36


def test_an_aligned_struct_is_padded():
    class Padded(Struct, align=True):
        narrow: Int32
        wide: int

    assert Padded.dtype.isalignedstruct and Padded.dtype.itemsize == 16


def test_arrays_of_structs_are_plain_arrays():
    class Pair(Struct):
        first: Int32
        second: Int32

    table = np.arange(4, dtype=np.int32)
    pairs = Pair.view(table)
    assert pairs.tolist() == Pair.from_rows([(0, 1), (2, 3)]).tolist() == [(0, 1), (2, 3)]
    assert np.shares_memory(pairs, table)
    assert Pair.zeros((1, 1)).tolist() == [[(0, 0)]]
    assert type(Pair.empty(2)) is np.ndarray
