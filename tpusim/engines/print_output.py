"""Shows what `debug_print` asked for."""

from collections.abc import Callable

from tpusim.ir import Buffer, ops
from tpusim.numerics.formats import HostArray


def show(op: ops.Print, read: Callable[[Buffer], HostArray]) -> None:
    arrays = [read(window.buffer).astype(window.type.format.wide.dtype) for window in op.windows]
    values = [x if window.kept else x[0] for x, window in zip(arrays, op.windows, strict=True)]
    print(op.text.format(*values))
