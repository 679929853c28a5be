"""Places a kernel's buffers in VMEM, or says why they do not fit."""

from dataclasses import dataclass, field

from tpusim.errors import Error, format_bytes
from tpusim.memory.layout import TILE_BYTES, vmem_tiles
from tpusim.numerics.formats import Format


@dataclass
class VmemPlan:
    tiles: int = 0
    buffers: list[tuple[str, str, int]] = field(default_factory=list)  # name, contents, tiles

    @property
    def used_bytes(self) -> int:
        return self.tiles * TILE_BYTES

    def place(self, name: str, contents: str, shape: tuple[int, ...], fmt: Format) -> int:
        """Set room aside for an array, and give its first tile."""
        return self.reserve(name, contents, vmem_tiles(shape, fmt))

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
        raise Error("\n".join([headline, *rows]))
