"""A mesh's history as an animated GIF: a panel for each register, a square for each PE."""

import io
from collections.abc import Iterator

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from tpusim.mxu.history import History
from tpusim.numerics.formats import HostArray

MAX_FRAMES = 128

_PANEL_PIXELS, _MARGIN_PIXELS, _TOP_PIXELS = 256, 14, 62
_LEAST_LABELLED_PIXELS = 32  # a square this wide has room for its number
_SHADES = 24
_PAPER, _INK, _EMPTY, _NOT_FINITE, _FIRST_SHADE = range(5)  # places in the palette
_FIXED_COLOURS = [(255, 255, 255), (25, 25, 25), (236, 236, 236), (225, 30, 45)]
_PANELS = {
    "Shadow registers": (150, 115, 205),
    "Weights": (60, 130, 220),
    "Activations": (240, 135, 20),
    "Partial sums": (35, 160, 85),
}


def animation(history: History) -> bytes:
    """A longer history than `MAX_FRAMES` shows every n-th cycle."""
    indices = range(0, len(history.cycles), -(-len(history.cycles) // MAX_FRAMES))
    frames, stream = _frames(history, indices), io.BytesIO()
    milliseconds = min(max(8000 // len(indices), 60), 500)
    next(frames).save(
        stream, "GIF", save_all=True, append_images=frames, duration=milliseconds, loop=0
    )
    return stream.getvalue()


def _frames(history: History, indices: range) -> Iterator[Image.Image]:
    rows, cols = len(history.rows), len(history.cols)
    side = min(max(_PANEL_PIXELS // max(rows, cols), 1), 64)
    pitch = max(cols * side, _PANEL_PIXELS // 2) + _MARGIN_PIXELS
    size = _MARGIN_PIXELS + len(_PANELS) * pitch, _TOP_PIXELS + rows * side + 3 * _MARGIN_PIXELS
    planes = history.shadow, history.weights, history.activations[:, 0], history.partial_sums[:, 0]
    peaks = [_peak(plane[:: indices.step]) for plane in planes]
    large, small = ImageFont.load_default(16), ImageFont.load_default(11)
    footer = (
        f"Rows {_span(history.rows)}, columns {_span(history.cols)}. "
        "Darker is larger; grey is empty; red is inf or NaN."
    )

    blank = Image.new("P", size, _PAPER)
    blank.putpalette(_palette())
    ImageDraw.Draw(blank).text((_MARGIN_PIXELS, size[1] - 26), footer, _INK, small)
    for index in indices:
        frame = blank.copy()
        draw = ImageDraw.Draw(frame)
        title = f"{history.title}: cycle {history.cycles[index]}"
        draw.text((_MARGIN_PIXELS, 10), title, _INK, large)
        for panel, (name, plane, peak) in enumerate(zip(_PANELS, planes, peaks, strict=True)):
            values, left = plane[index], _MARGIN_PIXELS + panel * pitch
            shown = (values != 0) | (history.valid[index, 0] & (panel > 0))
            colours = np.where(shown, _shades(values, peak, panel), _EMPTY)
            frame.paste(_squares(colours, side), (left, _TOP_PIXELS))
            draw.text((left, _TOP_PIXELS - 22), name, _INK, large)
            for k, c in np.argwhere(shown).tolist() if side >= _LEAST_LABELLED_PIXELS else ():
                centre = left + c * side + side // 2, _TOP_PIXELS + k * side + side // 2
                draw.text(centre, _label(values[k, c], side // 8), _INK, small, anchor="mm")
        yield frame


def _peak(plane: HostArray) -> float:
    magnitudes = np.abs(plane, dtype=np.float64)
    return float(magnitudes.max(where=np.isfinite(magnitudes), initial=0)) or 1.0


def _shades(values: HostArray, peak: float, panel: int) -> HostArray:
    levels = np.sqrt(np.abs(values, dtype=np.float64) / peak) * (_SHADES - 1)
    return np.where(np.isfinite(levels), _FIRST_SHADE + panel * _SHADES + levels, _NOT_FINITE)


def _squares(colours: HostArray, side: int) -> Image.Image:
    pixels = colours.astype(np.uint8).repeat(side, axis=0).repeat(side, axis=1)
    if side >= 4:
        pixels[side - 1 :: side] = pixels[:, side - 1 :: side] = _PAPER
    return Image.frombytes("P", pixels.shape[::-1], pixels.tobytes())


def _palette() -> bytes:
    strengths = np.linspace(0.3, 1, _SHADES)[:, np.newaxis]
    ramps = [255 - strengths * (255 - np.array(colour)) for colour in _PANELS.values()]
    return np.concatenate([_FIXED_COLOURS, *ramps]).astype(np.uint8).tobytes()


def _label(value: float, room: int) -> str:
    """As many digits as fit in about `room` characters."""
    written = (f"{value:.{digits}g}" for digits in (5, 4, 3, 2, 1))
    texts = [text.replace("e+0", "e").replace("e-0", "e-") for text in written]
    return next((text for text in texts if len(text.lstrip("-")) <= room), texts[-1])


def _span(indices: range) -> str:
    steps = f" in steps of {indices.step}" if indices.step > 1 else ""
    return f"{indices[0]} to {indices[-1]}{steps}"
