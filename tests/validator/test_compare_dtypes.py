import json

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn, float8_e5m2

import tpusim
from tpusim import Error, Shape, compare_dtypes, kernels

rng = np.random.default_rng(0)
A, B = 200 * rng.standard_normal((24, 200)), rng.standard_normal((200, 40)) / 100


def rounded(x, dtype):
    return x.astype(np.float32).astype(dtype).astype(np.float64)


def scaled(x, largest, dtype):
    scale = abs(x).max() / largest
    return scale * (np.rint(x / scale) if dtype is np.int8 else rounded(x / scale, dtype))


@pytest.fixture(scope="module")
def comparison():
    return compare_dtypes(kernels.matmul, A, B, chip="v6e")


@pytest.mark.parametrize(
    ("name", "narrow"),
    [
        ("bf16", lambda x: rounded(x, bfloat16)),
        ("e5m2", lambda x: rounded(x, float8_e5m2)),
        ("e4m3 scaled", lambda x: scaled(x, 448, float8_e4m3fn)),
        ("e5m2 scaled", lambda x: scaled(x, 57344, float8_e5m2)),
        ("int8 scaled", lambda x: scaled(x, 127, np.int8)),
    ],
)
def test_the_figures_are_those_of_numpy(comparison, name, narrow):
    row, error = comparison.rows[name], narrow(A) @ narrow(B) - A @ B
    power = (error**2).sum() / ((A @ B) ** 2).sum()
    assert row.max_abs_error == pytest.approx(abs(error).max(), rel=1e-3)
    assert row.rms_relative_error == pytest.approx(power**0.5, rel=1e-3)
    assert row.snr_db == pytest.approx(-10 * np.log10(power), abs=0.01)
    vanished = (narrow(A) == 0).sum() + (narrow(B) == 0).sum()
    assert (row.overflows, row.underflows, row.nans) == (0, vanished, 0)
    shapes = [Shape(x.shape, row.dtype) for x in (A, B)]
    assert row.cycles == tpusim.run(kernels.matmul, *shapes, chip="v6e").cycles


def test_plain_e4m3_overflows(comparison):
    row = comparison.rows["e4m3"]
    assert row.overflows == row.nans == (abs(A) > 464).sum() > 0
    assert (row.max_abs_error, row.snr_db) == (np.inf, -np.inf)
    stored = json.loads(json.dumps(comparison.to_dict(), allow_nan=False))
    assert stored["rows"][1]["snr_db"] is None
    assert str(comparison).splitlines()[3].split()[:4] == ["e4m3", "inf", "inf", "-inf"]
    assert comparison._repr_html_().count("<tr>") == 7


def test_only_a_linear_program_is_scaled():
    rows = compare_dtypes(kernels.matmul, A, B, B[0], dtypes=["e5m2"]).rows
    assert rows["e5m2"].snr_db > 15
    assert "not linear" in rows["e5m2 scaled"].problem
    assert rows["e5m2 scaled"].cycles is None


@pytest.mark.parametrize("dtypes", [["bf16"], ["bf16", "int8"]])
def test_a_format_that_the_chip_refuses_is_a_row(dtypes):
    found = compare_dtypes(kernels.matmul, A, B, chip="v1", dtypes=dtypes)
    assert "not compared: the MXU of v1 takes no bf16" in str(found)
    assert all(row.snr_db > 30 for row in found.rows.values() if row.dtype == "int8")


def test_special_inputs():
    rows = compare_dtypes(kernels.matmul, np.where(A > 500, np.nan, A), B).rows
    assert rows["bf16"].snr_db > 45
    assert "inf or NaN" in rows["int8 scaled"].problem
    zeros = compare_dtypes(kernels.matmul, 0 * A, B, dtypes="int8").rows["int8 scaled"]
    assert (zeros.max_abs_error, zeros.snr_db) == (0, np.inf)


@pytest.mark.parametrize(
    ("args", "options", "message"),
    [
        ((A, B), {"dtypes": ["bool"]}, "cannot compare"),
        ((A, B), {"dtypes": []}, "cannot compare"),
        ((A, A), {}, r"\(24, 200\)"),
        ((A, Shape(B.shape, "bf16")), {}, "needs values"),
        ((A.astype(np.int8), B.astype(np.int8)), {}, "no float input"),
        ((A, B), {"reference": lambda a, b: a}, "in the reference"),
    ],
)
def test_bad_input(args, options, message):
    with pytest.raises(Error, match=message):
        compare_dtypes(kernels.matmul, *args, **options)


def test_integers_that_wrap_are_not_a_float_formats_overflows():
    def dropout(x, seeds):
        return np.where(seeds * np.uint32(2654435761) < 2**31, x, 0)

    args = np.ones((8, 128), np.float32), np.arange(128, dtype=np.uint32)
    assert tpusim.validate(dropout, *args).overflows.count > 0
    assert compare_dtypes(dropout, *args, dtypes="bf16").rows["bf16"].overflows == 0
