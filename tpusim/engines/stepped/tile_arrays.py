"""Between tiles and NumPy arrays of their rows, for prints, the debugger and fast-forwarding."""

import numpy as np

from tpusim.engines.stepped.state import BITS, HIGH_CODES, LOW_CODES, Tiles
from tpusim.memory.layout import LANES, SUBLANES
from tpusim.mxu.unit import Poison
from tpusim.numerics.formats import BOOL, Format, HostArray


def unpack_tiles(tiles: Tiles, fmt: Format) -> tuple[HostArray, Poison]:
    """The values and the poison codes of some tiles, each as [..., row, lane]."""
    shifts = np.arange(0, 32, fmt.bits, dtype=np.uint32)[:, None]
    fields = tiles.view(np.uint32)[..., BITS, :, None, :] >> shifts & (1 << fmt.bits) - 1
    halves = tiles[..., LOW_CODES:, :, :].view(np.uint8).reshape(-1, 2, SUBLANES, LANES, 4)
    nibbles = halves.transpose(0, 2, 4, 1, 3).reshape(-1, fmt.bits // 4, LANES)
    shape = *tiles.shape[:-3], SUBLANES * fmt.packing, LANES
    values = fields.astype(f"u{fmt.itemsize}").view(fmt.dtype)
    return values.reshape(shape), nibbles.max(axis=1).reshape(shape)


def pack_tiles(tiles: Tiles, fmt: Format, values: HostArray, codes: Poison) -> None:
    """The inverse of `unpack_tiles`, into `tiles`."""
    leading = tiles.shape[:-3]
    fields = values.view(f"u{fmt.itemsize}").reshape(*leading, SUBLANES, fmt.packing, LANES)
    shifts = np.arange(0, 32, fmt.bits, dtype=np.uint32)[:, None]
    tiles[..., BITS, :, :] = ((fields & (1 << fmt.bits) - 1) << shifts).sum(-2, np.uint32)
    nibbles = codes.repeat(fmt.bits // 4, axis=-2).reshape(*leading, SUBLANES, 4, 2, LANES)
    for half, plane in enumerate((LOW_CODES, HIGH_CODES)):
        in_bytes = np.ascontiguousarray(nibbles[..., half, :].swapaxes(-1, -2))
        tiles[..., plane, :, :] = in_bytes.view(np.int32)[..., 0]


def show_poison(values: HostArray, fmt: Format, poisoned: HostArray) -> None:
    """Give the poisoned elements poison's bits, which are all ones."""
    values.view(f"u{fmt.itemsize}")[poisoned] = 1 if fmt is BOOL else (1 << fmt.bits) - 1
