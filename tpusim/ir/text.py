"""Prints regions and kernels as text. Programs that print alike behave alike."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from tpusim.ir.graph import Buffer, Kernel, Op, Region, Value, Window


def region_text(region: Region) -> str:
    printer = _Printer()
    printer.region("program", region, 0)
    return "\n".join(printer.lines)


def kernel_text(kernel: Kernel) -> str:
    printer = _Printer()
    printer.kernel(kernel, 0)
    return "\n".join(printer.lines)


class _Printer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.names: dict[Value, str] = {}

    def line(self, depth: int, text: str) -> None:
        self.lines.append("  " * depth + text)

    def name(self, value: Value) -> str:
        if value.constant is None:
            return self.names.setdefault(value, f"%{len(self.names)}")
        if value.type.format.is_float:
            return str(np.int32(value.constant).view(np.float32))
        return str(value.type.dtype.type(value.constant))

    def listed(self, values: Iterable[Value]) -> str:
        return ", ".join(map(self.name, values))

    def declared(self, values: Iterable[Value]) -> str:
        return ", ".join(f"{self.name(value)}: {value.type}" for value in values)

    def window(self, window: Window) -> str:
        axes = (
            f"{self.name(start)}+:{size}" if axis in window.kept else self.name(start)
            for axis, (start, size) in enumerate(zip(window.starts, window.sizes, strict=True))
        )
        return f"{window.buffer.name}[{', '.join(axes)}]"

    def region(self, title: str, region: Region, depth: int) -> None:
        self.line(depth, f"{title}({self.declared(region.parameters)}) {{")
        for op in region.ops:
            self.op(op, depth + 1)
        if region.results:
            self.line(depth + 1, f"return {self.listed(region.results)}")
        self.line(depth, "}")

    def op(self, op: Op, depth: int) -> None:
        if op.name == "constant":
            return
        attributes: dict[str, Any] = dict(op.attributes)
        kernel = attributes.pop("kernel", None)
        attributes.pop("array", None)
        arguments = [*map(self.window, op.windows), *map(self.name, op.operands)]
        arguments += [f"{key}={value}" for key, value in attributes.items()]
        results = f"{self.declared(op.results)} = " if op.results else ""
        self.line(depth, f"{results}{op.name} {', '.join(arguments)}")
        for region in op.regions:
            self.region("", region, depth + 1)
        if kernel:
            self.kernel(kernel, depth + 1)

    def kernel(self, kernel: Kernel, depth: int) -> None:
        self.line(
            depth,
            f"{kernel.name} grid={kernel.grid} parallel={kernel.parallel} "
            f"vmem_limit_bytes={kernel.vmem_limit_bytes} useful_flops={kernel.useful_flops} "
            f"aliases={kernel.aliases}",
        )
        for operand in kernel.operands:
            title = f"{_buffer(operand.block)} of {operand.array.type} by {operand.block_sizes}"
            at = "from element" if operand.by_element else "at"
            self.region(f"{title}, {operand.depth} deep, {at} ", operand.index_map, depth + 1)
        for buffer in kernel.scratch:
            self.line(depth + 1, _buffer(buffer))
        self.region("body", kernel.body, depth + 1)


def _buffer(buffer: Buffer) -> str:
    return f"{buffer.role} {buffer.name}: {buffer.space.name} {buffer.type}"
