"""Places a kernel's buffers in VMEM, or says why they do not fit."""

from dataclasses import dataclass, field

from tpusim.errors import Error, format_bytes
from tpusim.memory.layout import TILE_BYTES, ceil_div, vmem_tiles
from tpusim.numerics.formats import Format


class OutOfVmem(Error):
    """A kernel needs more VMEM than it may use."""


@dataclass
class VmemPlan:
    tiles: int = 0  # of addresses, which may be more than the buffers fill
    buffers: list[tuple[str, str, int]] = field(default_factory=list)  # name, contents, tiles

    @property
    def used_bytes(self) -> int:
        return sum(tiles for _, _, tiles in self.buffers) * TILE_BYTES

    def place(
        self, name: str, contents: str, shape: tuple[int, ...], fmt: Format, copies: int = 1
    ) -> int:
        """Set room aside for an array, and give its first tile.

        A vector is addressed as one row. It takes only the room of its elements, as on a TPU.
        """
        first, spanned = self.tiles, vmem_tiles(shape, fmt)
        filled = ceil_div(fmt.nbytes(shape[0]), TILE_BYTES) if len(shape) == 1 else spanned
        self.reserve(name, contents, copies * filled)
        self.tiles = first + copies * spanned
        return first

    def reserve(self, name: str, contents: str, tiles: int) -> int:
        if tiles:
            self.buffers.append((name, contents, tiles))
        self.tiles += tiles
        return self.tiles - tiles

    def require_fit(self, kernel: str, limit_bytes: int, vmem_bytes: int) -> None:
        if self.used_bytes <= limit_bytes:
            return
        advice = "use smaller blocks"
        if self.used_bytes <= vmem_bytes:
            advice += f", or raise vmem_limit_bytes (a core has {format_bytes(vmem_bytes)})"
        labels = [f"{name}: {contents}" for name, contents, _ in self.buffers]
        rows = [
            f"  {label:{max(map(len, labels))}}  {format_bytes(tiles * TILE_BYTES):>10}"
            for label, (_, _, tiles) in zip(labels, self.buffers, strict=True)
        ]
        headline = (
            f"{kernel} needs {format_bytes(self.used_bytes)} of VMEM and the limit is "
            f"{format_bytes(limit_bytes)}; {advice}"
        )
        raise OutOfVmem("\n".join([headline, *rows]))
