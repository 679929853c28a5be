"""Waveforms are parsed back and held against the skew; animations are decoded."""

import base64
import io
from collections import defaultdict
from itertools import product

import numpy as np
import pytest
from PIL import Image, ImageSequence
from vcd.reader import TokenKind, tokenize

import tpusim
from tpusim import Error, kernels, record_array
from tpusim.mxu import SystolicArray

A, B = np.arange(1, 16).reshape(5, 3), np.arange(21, 33).reshape(3, 4)


def started(rows=3, cols=4, dataflow="ws", a=A, b=B):
    array = SystolicArray(rows, cols, dataflow)
    array.start(a, b)
    return array


def waves(recording, folder):
    """A function from a PE, a signal and a time to the value in the saved file."""
    recording.save_vcd(folder / "w.vcd")
    scope, codes, changes, now = [], {}, defaultdict(dict), None
    for token in tokenize(io.BytesIO((folder / "w.vcd").read_bytes())):
        if token.kind is TokenKind.SCOPE:
            scope.append(token.scope.ident)
        elif token.kind is TokenKind.UPSCOPE:
            scope.pop()
        elif token.kind is TokenKind.VAR:
            codes[*scope, token.var.reference] = token.var.id_code
        elif token.kind is TokenKind.CHANGE_TIME:
            now = token.time_change
        elif token.kind in (TokenKind.CHANGE_REAL, TokenKind.CHANGE_SCALAR):
            changes[token.data.id_code][now] = float(token.data.value)

    def value(k, c, name, time):
        history = changes[codes["mxu", f"row{k}", f"col{c}", name]]
        return history[max(when for when in history if when <= time)]

    return value


@pytest.mark.parametrize("dataflow", ["ws", "is"])
def test_rows_cross_a_loaded_array_on_the_skew(dataflow, tmp_path):
    moving, held = ("activation", "weight") if dataflow == "ws" else ("weight", "activation")
    operands = (A, B) if dataflow == "ws" else (B.T, A.T)
    value = waves(record_array(started(3, 4, dataflow, *operands)), tmp_path)
    for k, c in np.ndindex(3, 4):
        arrives = 3 + k + c + 1  # after three cycles of loading, and seen once its cycle has run
        assert value(k, c, "shadow", k + k + c + 1) == B[k, c]
        assert [value(k, c, held, arrives + t) for t in (-1, 0)] == [0, B[k, c]]
        assert [value(k, c, "valid", arrives + t) for t in (-1, 0, 4)] == [0, 1, 1]
        for m in range(5):
            assert value(k, c, moving, arrives + m) == A[m, k]
            assert value(k, c, "partial_sum", arrives + m) == A[m, : k + 1] @ B[: k + 1, c]


def test_sums_stay_in_an_output_stationary_array(tmp_path):
    value = waves(record_array(started(5, 4, "os")), tmp_path)
    for m, c, k in np.ndindex(5, 4, 3):
        found = [value(m, c, x, m + c + k + 1) for x in ("activation", "weight", "partial_sum")]
        assert found == [A[m, k], B[k, c], A[m, : k + 1] @ B[: k + 1, c]]


def test_a_window_keeps_its_names_and_times(tmp_path):
    array = started()
    recording = record_array(array, range(6, 9), rows=range(1, 3), cols=range(0, 4, 2))
    assert (recording.weights.shape, array.cycle) == ((3, 2, 2), 8)
    assert waves(recording, tmp_path)(1, 2, "activation", 8) == A[1, 1]


@pytest.mark.parametrize(("size", "dtype"), [(8, "bf16"), (8, "int8"), (128, "bf16")])
def test_a_kernels_mxu(size, dtype, tmp_path):
    rng = np.random.default_rng(0)
    a, b = rng.integers(1, 9, (32, size)), rng.integers(1, 9, (size, size))
    chip = tpusim.chip("v5e", mxu_size=size, mxus=1)
    debugger = tpusim.debug(kernels.matmul, tpusim.cast(a, dtype), tpusim.cast(b, dtype), chip=chip)
    sampled = range(0, size, size // 4)
    recording = record_array(debugger, rows=sampled, cols=sampled)
    assert recording.shadow[0].any()
    assert not debugger.seek(recording.cycles[0] - 1).mxu[0].shadow.any()

    value = waves(recording, tmp_path)
    first = next(t for t in recording.cycles if value(0, 0, "valid", t))
    lanes = ["", "_lane1"][: chip.rows_per_cycle(tpusim.Shape((), dtype).format)]
    for k, c in product(recording.rows, recording.cols):
        arrives = first + k + c
        assert value(k, c, "valid", arrives - 1) == 0
        assert value(k, c, "weight", arrives) == b[k, c]
        for row, lane in enumerate(lanes):
            assert value(k, c, f"activation{lane}", arrives) == a[row, k]
            assert value(k, c, f"partial_sum{lane}", arrives) == a[row, : k + 1] @ b[: k + 1, c]


def test_the_animation_shows_the_wavefront(tmp_path):
    recording = record_array(started(a=A[:1]))
    recording.save_animation(tmp_path / "w.GIF")
    data = (tmp_path / "w.GIF").read_bytes()
    assert base64.b64encode(data).decode() in recording._repr_html_()
    areas = []
    for frame in ImageSequence.Iterator(Image.open(io.BytesIO(data))):
        red, green, blue = np.asarray(frame.convert("RGB"), int).transpose(2, 0, 1)
        areas.append(((red > green) & (green > blue)).sum())  # orange, for activations
    assert np.rint(np.array(areas) / areas[4]).tolist() == [0, 0, 0, 0, 1, 2, 3, 3, 2, 1]


def test_a_large_long_run_is_sampled(tmp_path):
    recording = record_array(started(64, 40, a=np.full((8, 64), np.inf), b=np.ones((64, 40))))
    assert (recording.rows, recording.cols) == (range(0, 64, 2), range(0, 40, 2))
    recording.save_animation(tmp_path / "w.gif")
    with Image.open(tmp_path / "w.gif") as image:
        assert image.n_frames == len(recording.cycles[::2]) <= 128 < len(recording.cycles)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: record_array(SystolicArray(2, 2)), "call start"),
        (lambda: record_array(A), "cannot record a ndarray"),
        (lambda: record_array(started(), 0), "count of 1 or more"),
        (lambda: record_array(started(), range(0, 9, 2)), "count of 1 or more"),
        (lambda: record_array(started(), 10**30), "at most 16,384 cycles"),
        (lambda: record_array(started(), range(90, 99)), "ends at cycle 13"),
        (lambda: record_array(started(), rows=range(4)), r"within range\(3\)"),
        (lambda: record_array(started(), mxu=1), "no MXU 1"),
        (lambda: record_array(tpusim.debug(kernels.softmax, A / 2)), "does no work"),
        (lambda: record_array(started()).save_vcd("w.txt"), "end its name with .vcd"),
        (lambda: record_array(started()).save_animation("none/w.gif"), "no folder"),
    ],
)
def test_bad_input(attempt, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(Error, match=message):
        attempt()
    assert not list(tmp_path.iterdir())
