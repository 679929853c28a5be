"""Prints graphs, regions and kernels as text. Kernels that print alike behave alike."""

import base64
import json
from collections.abc import Iterable

import numpy as np

from tpusim.ir import ops
from tpusim.ir.graph import IN_THE_RESULT_TYPE, Buffer, Kernel, Op, Region, Value, Window
from tpusim.numerics import alu
from tpusim.numerics.formats import HostArray, format_of

HEADER, VERSION = "tpusim graph", 1

_LISTED_ELEMENTS = 16
_BRIEF_BYTES = 256

# A user's print options could drop digits, and the text keys the cache of compiled kernels.
_with_plain_numbers = np.printoptions(legacy=False)


@_with_plain_numbers
def graph_text(region: Region, *, brief: bool = False) -> str:
    """What `parse_graph` reads. With `brief`, for a person, large literals leave out their data."""
    printer = _GraphPrinter(brief)
    printer.line(0, f"{HEADER} {VERSION}")
    printer.region("main", region, 0)
    return "\n".join(printer.lines) + "\n"


@_with_plain_numbers
def region_text(region: Region) -> str:
    printer = _Printer()
    printer.region("program", region, 0)
    return "\n".join(printer.lines)


@_with_plain_numbers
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
        lengths = {axis: self.name(length) for axis, length in window.lengths}
        axes = (
            f"{self.name(start)}+:{lengths.get(axis, size)}"
            if axis in window.kept
            else self.name(start)
            for axis, (start, size) in enumerate(zip(window.starts, window.sizes, strict=True))
        )
        view = f"<{window.view.type} by {list(window.view.strides)}>" if window.view else ""
        return f"{window.buffer.name}{view}[{', '.join(axes)}]"

    def region(self, title: str, region: Region, depth: int) -> None:
        self.line(depth, f"{title}({self.declared(region.parameters)}) {{")
        for op in region.ops:
            self.op(op, depth + 1)
        if region.results:
            self.line(depth + 1, f"return {self.listed(region.results)}")
        self.line(depth, "}")

    def op(self, op: Op, depth: int) -> None:
        if isinstance(op, ops.Constant):
            return
        attributes = {key: x for key, x in op.attributes.items() if key not in ("kernel", "array")}
        arguments = [*map(self.window, op.windows), *map(self.name, op.operands)]
        arguments += [f"{key}={value}" for key, value in attributes.items()]
        results = f"{self.declared(op.results)} = " if op.results else ""
        self.line(depth, f"{results}{op.opcode} {', '.join(arguments)}")
        for region in op.regions:
            self.region("", region, depth + 1)
        if isinstance(op, ops.KernelCall):
            self.kernel(op.kernel, depth + 1)

    def kernel(self, kernel: Kernel, depth: int) -> None:
        self.line(
            depth,
            f"{kernel.name} grid={kernel.grid} parallel={kernel.parallel} "
            f"vmem_limit_bytes={kernel.vmem_limit_bytes} useful_flops={kernel.useful_flops} "
            f"aliases={kernel.aliases}"
            + (f" grid_inputs={kernel.grid_inputs}" if kernel.grid_inputs else "")
            + " skips_device_barrier" * kernel.skips_device_barrier,
        )
        for operand in kernel.operands:
            title = f"{_buffer(operand.block)} of {operand.array.type} by {operand.block_sizes}"
            at = "from element" if operand.by_element else "at"
            title += ", overlapping" * operand.overlaps + ", reloaded" * operand.reloads
            self.region(f"{title}, {operand.depth} deep, {at} ", operand.index_map, depth + 1)
        for buffer in kernel.scratch:
            self.line(depth + 1, _buffer(buffer))
        self.region("body", kernel.body, depth + 1)


class _GraphPrinter(_Printer):
    def __init__(self, brief: bool) -> None:
        super().__init__()
        self.brief = brief

    def op(self, op: Op, depth: int) -> None:
        if isinstance(op, ops.Constant):
            return
        arguments = [*map(self.name, op.operands)] + [
            f"{key}={self.attribute(key, value)}"
            for key, value in sorted(op.attributes.items())
            if key not in (*IN_THE_RESULT_TYPE, "kernel")
        ]
        if isinstance(op, ops.Contraction) and op.is_low_pass:
            arguments.append("low_pass=1")
        results = f"{self.declared(op.results)} = " if op.results else ""
        self.line(depth, f"{results}{op.opcode} {', '.join(arguments)}".rstrip())
        for title, region in zip(op.region_titles, op.regions, strict=True):
            self.region(title, region, depth + 1)
        if isinstance(op, ops.KernelCall):
            for line in kernel_text(op.kernel).split("\n"):
                self.line(depth + 1, line)

    def attribute(self, key: str, value: object) -> str:
        if isinstance(value, np.ndarray):
            return self.elements(value)
        if isinstance(value, alu.Function):
            return value.name
        if isinstance(value, str) and key != "function":
            return json.dumps(value)
        if isinstance(value, tuple) and value and isinstance(value[0], str):
            return json.dumps(value)
        return _nested(value)

    def elements(self, array: HostArray) -> str:
        if self.brief and array.nbytes > _BRIEF_BYTES:
            return "..."
        is_float = format_of(array.dtype).is_float
        if array.size <= _LISTED_ELEMENTS and not _has_unusual_nan(array):
            return _nested(list(array.astype(np.float32 if is_float else array.dtype).flat))
        bits = array.view(f"u{array.itemsize}").astype(f"<u{array.itemsize}", copy=False)
        bits = bits & 0xF if format_of(array.dtype).bits == 4 else bits
        return f'"{base64.b64encode(bits.tobytes()).decode()}"'


def _has_unusual_nan(array: HostArray) -> bool:
    with np.errstate(invalid="ignore"):
        nans = array[array != array]
    usual = np.full(nans.size, np.nan, np.float32).astype(array.dtype)
    return bool(nans.tobytes() != usual.tobytes())


def _nested(value: object) -> str:
    return f"[{', '.join(map(_nested, value))}]" if isinstance(value, tuple | list) else str(value)


def _buffer(buffer: Buffer) -> str:
    return f"{buffer.role} {buffer.name}: {buffer.space.name} {buffer.type}"
