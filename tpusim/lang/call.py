"""`tl.kernel`: traces a body and its block specs into a kernel op."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, TypeVar, overload

from tpusim.errors import Error, suggest
from tpusim.ir import Buffer, Kernel, Operand, Region, Source, Space, Value, ops
from tpusim.ir.builder import active, literal, recording
from tpusim.ir.source_locations import located_errors
from tpusim.ir.types import Shape, dimensions
from tpusim.ir.verifier import verify
from tpusim.lang.operands import INDEX, blocked, checked, resident, spec_list
from tpusim.lang.primitives import GRID
from tpusim.lang.refs import Ref
from tpusim.lang.specs import BlockSpec, CostEstimate, Scratch, current_source
from tpusim.numerics.formats import HostArray
from tpusim.trace import captures
from tpusim.trace.context import setting
from tpusim.trace.promotion import CAPTURE, as_value
from tpusim.trace.tracer import Array, ArrayLike, Traced

Program = TypeVar("Program", bound=Callable[..., object])
ArrayType = Shape | Traced | HostArray  # or anything else with a shape and a dtype
OutShape = TypeVar("OutShape", bound=ArrayType | Sequence[ArrayType])
OutShape_co = TypeVar("OutShape_co", covariant=True)

MAX_GRID_STEPS = 1 << 28

_SEMANTICS = ("parallel", "arbitrary")


class KernelFunction(Protocol[OutShape_co]):
    """It gives one array or, if its `out_shape` is a sequence, a tuple of them."""

    @overload
    def __call__(self: "KernelFunction[ArrayType]", *arrays: ArrayLike) -> Array: ...
    @overload
    def __call__(
        self: "KernelFunction[Sequence[ArrayType]]", *arrays: ArrayLike
    ) -> tuple[Array, ...]: ...


@located_errors()
def kernel(
    body: Callable[..., None],
    out_shape: OutShape,
    *,
    grid: int | Sequence[int] = (),
    in_specs: Sequence[BlockSpec | None] | None = None,
    out_specs: BlockSpec | Sequence[BlockSpec | None] | None = None,
    scratch_shapes: Sequence[Scratch] = (),
    dimension_semantics: Sequence[str] | None = None,
    num_scalar_prefetch: int = 0,
    input_output_aliases: Mapping[int, int] | None = None,
    vmem_limit_bytes: int | None = None,
    cost_estimate: CostEstimate | None = None,
    name: str | None = None,
) -> KernelFunction[OutShape]:
    """A function of arrays that runs `body` on their blocks, once for each point of `grid`.

    `body` gets a ref for each input, then each output, then each scratch buffer. `out_shape` is
    anything with a shape and a dtype, or a sequence of those. The first `num_scalar_prefetch`
    inputs have no spec: they are copied to SMEM before the grid starts, for index maps to read.
    """
    source = current_source()
    sizes = dimensions(grid, "a grid")
    if math.prod(sizes) > MAX_GRID_STEPS:
        raise Error(f"the grid {sizes} has more than {MAX_GRID_STEPS:,} steps; use larger blocks")
    parallel = _parallel_axes(dimension_semantics, len(sizes))
    shapes = out_shape if isinstance(out_shape, tuple | list) else [out_shape]
    out_types = list(map(_type_of, shapes))
    outs = spec_list(out_specs, len(out_types), "output")
    listed = isinstance(scratch_shapes, Sequence)
    if not listed or not all(isinstance(scratch, Scratch) for scratch in scratch_shapes):
        raise Error("scratch_shapes is a list, each made by tl.VMEM(shape, dtype) or the like")
    if not out_types:
        raise Error("out_shape is empty, and a kernel needs an output")
    if not isinstance(input_output_aliases, Mapping | None):
        raise Error("input_output_aliases maps an input's number to an output's, as in {0: 0}")
    if not isinstance(cost_estimate, CostEstimate | None):
        raise Error("make cost_estimate with tl.CostEstimate(flops)")
    if vmem_limit_bytes is not None:
        dimensions(vmem_limit_bytes, "vmem_limit_bytes")

    @located_errors(source)
    def call(*arrays: ArrayLike) -> Any:
        if active().in_kernel:
            raise Error("a kernel cannot be called from inside a kernel")
        values = list(map(_operand, arrays))
        if num_scalar_prefetch not in range(len(values) + 1):
            raise Error(f"num_scalar_prefetch is {num_scalar_prefetch}, of {len(values)} inputs")
        names = iter(_ref_names(body, len(values) + len(out_types) + len(scratch_shapes)))
        sources = [Buffer(next(names), value.type, Space.HBM, "input") for value in values]
        targets = [Buffer(next(names), kind, Space.HBM, "output") for kind in out_types]
        scratch = [checked(Buffer(next(names), s.type, s.space, "scratch")) for s in scratch_shapes]

        axes, rest = len(sizes), sources[num_scalar_prefetch:]
        first = [resident(x, Space.SMEM, axes, source) for x in sources[:num_scalar_prefetch]]
        pairs = zip(rest, spec_list(in_specs, len(rest), "input"), strict=True)
        inputs = first + [blocked(*pair, axes, first) for pair in pairs]
        outputs = [blocked(*pair, axes, first) for pair in zip(targets, outs, strict=True)]
        buffers = [*(operand.block for operand in inputs + outputs), *scratch]
        region, captured = _trace_body(body, buffers, sizes, source)
        traced = Kernel(
            name or getattr(getattr(body, "func", body), "__name__", "kernel"),
            sizes,
            parallel,
            (*inputs, *captured),
            tuple(outputs),
            tuple(scratch),
            region,
            vmem_limit_bytes,
            cost_estimate.flops if cost_estimate else None,
            _aliases(input_output_aliases or {}, sources, targets),
            source,
        )
        values += map(literal, captured.values())
        op = ops.KernelCall(tuple(values), kernel=traced)
        results = tuple(map(Array, active().add(op)))
        return results if shapes is out_shape else results[0]

    return call


def _operand(x: ArrayLike) -> Value:
    """An array in HBM, even if all its elements are the same."""
    if isinstance(x, Array) or captures.replacement(x):
        return as_value(x)
    return literal(captures.snapshot(captures.checked_array(x)))


def with_reference(reference: Callable[..., object]) -> Callable[[Program], Program]:
    """A decorator that gives a program the NumPy function that `validate` checks it against."""

    def attach(program: Program) -> Program:
        vars(program)["reference"] = reference
        return program

    return attach


def _type_of(out: object) -> Shape:
    if not (hasattr(out, "shape") and hasattr(out, "dtype")):
        raise Error(
            f"out_shape is tpusim.Shape(shape, dtype) or a list of those, not {type(out).__name__}"
        )
    return Shape(out.shape, out.dtype)


def _parallel_axes(semantics: Sequence[str] | None, axes: int) -> tuple[bool, ...]:
    if semantics is None:
        return (False,) * axes
    if isinstance(semantics, str) or len(semantics) != axes:
        raise Error(f"dimension_semantics lists one word for each of the grid's {axes} axes")
    for word in semantics:
        if word not in _SEMANTICS:
            raise Error(f"unknown dimension semantics {word!r}; {suggest(str(word), _SEMANTICS)}")
    return tuple(word == "parallel" for word in semantics)


def _ref_names(body: Callable[..., None], count: int) -> list[str]:
    """The body's own names for its refs."""
    signature = inspect.signature(body)
    try:
        bound = signature.bind(*range(count)).arguments
    except TypeError as problem:
        raise Error(
            f"the body {signature} must take {count} refs: inputs, outputs, scratch ({problem})"
        ) from None
    names = []
    for name, taken in bound.items():
        names += [f"{name}[{i}]" for i in range(len(taken))] if type(taken) is tuple else [name]
    return names


def _aliases(
    aliases: Mapping[int, int], inputs: list[Buffer], outputs: list[Buffer]
) -> tuple[tuple[int, int], ...]:
    for source, target in aliases.items():
        if source not in range(len(inputs)) or target not in range(len(outputs)):
            raise Error(
                f"input_output_aliases has {source}: {target}, and one of them is not there"
            )
        if inputs[source].type != outputs[target].type or [*aliases.values()].count(target) > 1:
            raise Error(f"{outputs[target].name} can alias one input, of the same shape and dtype")
    return tuple(aliases.items())


def _trace_body(
    body: Callable[..., object], buffers: list[Buffer], grid: tuple[int, ...], source: Source | None
) -> tuple[Region, dict[Operand, HostArray]]:
    """The body, and the extra inputs that hold the arrays that it captured."""
    captured: dict[Operand, HostArray] = {}

    def capture(array: HostArray) -> Value:
        name, kind = f"(constant {len(captured)})", Shape(array.shape, array.dtype)
        operand = resident(Buffer(name, kind, Space.HBM, "input"), Space.VMEM, len(grid), source)
        captured[operand] = array
        return Ref(operand.block)[...].value

    with recording([INDEX] * len(grid)) as region, setting(CAPTURE, capture), captures.scope():
        with setting(GRID, list(zip(region.parameters, grid, strict=True))):
            returned = body(*map(Ref, buffers))
        if returned is not None:
            raise Error("a kernel's body returns nothing; store its result with out_ref[...] = x")
    verify(region)
    return region, captured
