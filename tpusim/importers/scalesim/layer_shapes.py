"""A layer of a topology, and the matmuls that SCALE-Sim makes of it."""

from dataclasses import dataclass
from typing import NamedTuple


class ConvAxis(NamedTuple):
    """How a filter moves along one axis of an image that has no padding."""

    size: int
    taps: int
    stride: int = 1

    @property
    def outputs(self) -> int:
        """Rounded up, as SCALE-Sim has it: the last window may hang over the edge."""
        return -(-(self.size - self.taps) // self.stride) + 1

    @property
    def span(self) -> int:
        """The inputs under all the windows, with those past the edge."""
        return (self.outputs - 1) * self.stride + self.taps


@dataclass(frozen=True)
class Layer:
    """A convolution. A GEMM is a 1 × 1 filter over M pixels, with K channels and N filters."""

    name: str
    line: int
    kind: str  # "conv", "depthwise" or "gemm"
    down: ConvAxis
    across: ConvAxis
    channels: int
    filters: int  # in a depthwise layer, for each channel

    @property
    def matmuls(self) -> int:
        """A depthwise layer is one matmul for each channel."""
        return self.channels if self.kind == "depthwise" else 1

    @property
    def shape(self) -> tuple[int, int, int]:
        """M, N and K of each matmul: the output pixels, the filters, and the size of a window."""
        window = self.down.taps * self.across.taps * self.channels // self.matmuls
        return self.down.outputs * self.across.outputs, self.filters, window
