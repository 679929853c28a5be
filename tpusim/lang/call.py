"""`tl.kernel`: traces a body and its block specs into a kernel op."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol, TypeVar, overload

from tpusim.errors import Error
from tpusim.ir import Buffer, Kernel, Operand, Region, Space, Value, ops
from tpusim.ir.builder import active, literal
from tpusim.ir.memory_effects import spans_chips, written_buffers
from tpusim.ir.source_locations import located_errors, warn_portability
from tpusim.ir.types import Shape, dimensions
from tpusim.ir.verifier import verify
from tpusim.lang.blocks import Argument, blocked, spec_list, unblocked
from tpusim.lang.copies import BARRIER
from tpusim.lang.grids import Grid, GridLike
from tpusim.lang.operands import checked, ref_to, resident, stored
from tpusim.lang.specs import BlockSpec, CostEstimate, Scratch, current_source
from tpusim.numerics.formats import HostArray
from tpusim.trace import captures
from tpusim.trace.context import setting
from tpusim.trace.data_movement import reshape
from tpusim.trace.promotion import CAPTURE, as_value
from tpusim.trace.tracer import Array, ArrayLike, Traced
from tpusim.trace.widening import held_type

Program = TypeVar("Program", bound=Callable[..., object])
ArrayType = Shape | Traced | HostArray  # or anything else with a shape and a dtype
OutShape = TypeVar("OutShape", bound=ArrayType | Sequence[ArrayType])
OutShape_co = TypeVar("OutShape_co", covariant=True)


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
    grid: GridLike = (),
    in_specs: Sequence[BlockSpec | None] | None = None,
    out_specs: BlockSpec | Sequence[BlockSpec | None] | None = None,
    scratch_shapes: Sequence[Scratch] = (),
    dimension_semantics: Sequence[str] | None = None,
    num_scalar_prefetch: int = 0,
    input_output_aliases: Mapping[int, int] | None = None,
    vmem_limit_bytes: int | None = None,
    cost_estimate: CostEstimate | None = None,
    name: str | None = None,
    skip_device_barrier: bool = False,
) -> KernelFunction[OutShape]:
    """A function of arrays that runs `body` on their blocks, once for each point of `grid`.

    `body` gets a ref for each input, then each output, then each scratch buffer. `out_shape` is
    anything with a shape and a dtype, or a sequence of those. The first `num_scalar_prefetch`
    inputs have no spec: they are copied to SMEM before the grid starts, for index maps to read.
    A size in `grid` may be a traced integer. The chips start a kernel that spans them together,
    unless it uses the barrier semaphore or has `skip_device_barrier`.
    """
    source = current_source()
    steps = Grid(grid, dimension_semantics, source)
    shapes = out_shape if isinstance(out_shape, tuple | list) else [out_shape]
    out_types = list(map(_type_of, shapes))
    outs = spec_list(out_specs, len(out_types), "output")
    listed = isinstance(scratch_shapes, Sequence)
    if not listed or not all(isinstance(scratch, Scratch) for scratch in scratch_shapes):
        raise Error("scratch_shapes is a list, each made by tl.VMEM(shape, dtype) or the like")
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
        targets = [Buffer(next(names), held_type(x), Space.HBM, "output") for x in out_types]
        scratch = [
            Buffer(next(names), held_type(s.type), s.space, "scratch") for s in scratch_shapes
        ]

        rest = sources[num_scalar_prefetch:]
        first = [unblocked(x, Space.SMEM, steps) for x in sources[:num_scalar_prefetch]]
        pairs = zip(rest, spec_list(in_specs, len(rest), "input"), strict=True)
        inputs = first + [blocked(*pair, steps, first) for pair in pairs]
        outputs = [blocked(*pair, steps, first) for pair in zip(targets, outs, strict=True)]
        region, held, captured = _trace_body(body, inputs + outputs, scratch, steps)
        values += map(literal, captured.values())
        traced = Kernel(
            name or getattr(getattr(body, "func", body), "__name__", "kernel"),
            steps.sizes,
            steps.parallel,
            (*(x.operand for x in inputs), *captured, *steps.inputs.values()),
            tuple(x.operand for x in outputs),
            tuple(buffer for buffer in held if buffer.space is not Space.HBM),
            region,
            vmem_limit_bytes,
            cost_estimate.flops if cost_estimate else None,
            _aliases(input_output_aliases or {}, sources, targets),
            source,
            tuple((axis, number) for number, axis in enumerate(steps.inputs, len(values))),
        )
        if spans_chips(traced) and (skip_device_barrier or _has_own_barrier(region)):
            traced = replace(traced, skips_device_barrier=True)
        _warn_of_stale_indices(traced)
        op = ops.KernelCall((*values, *steps.values), kernel=_with_hbm_scratch(traced))
        found = zip(map(Array, active().add(op)), out_types, strict=False)
        results = tuple(x if kind.ndim else reshape(x, ()) for x, kind in found)
        return results if shapes is out_shape else results[0]

    return call


def _has_own_barrier(body: Region) -> bool:
    return any(window.buffer.name == BARRIER for op in body.walk() for window in op.windows)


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
    body: Callable[..., object], arguments: list[Argument], scratch: list[Buffer], grid: Grid
) -> tuple[Region, list[Buffer], dict[Operand, HostArray]]:
    """The body, its scratch as that is stored, and the inputs that hold the arrays it captured."""
    captured: dict[Operand, HostArray] = {}
    held = [checked(replace(buffer, type=stored(buffer.type))) for buffer in scratch]

    def capture(array: HostArray) -> Value:
        name, kind = f"(constant {len(captured)})", Shape(array.shape, array.dtype)
        argument = unblocked(Buffer(name, kind, Space.HBM, "input"), Space.VMEM, grid)
        captured[argument.operand] = array
        return argument.ref()[...].value

    with grid.recording() as region, setting(CAPTURE, capture), captures.scope():
        refs = [argument.ref() for argument in arguments]
        refs += map(ref_to, held, (buffer.type.ndim for buffer in scratch))
        if body(*refs) is not None:
            raise Error("a kernel's body returns nothing; store its result with out_ref[...] = x")
    verify(region)
    return region, held, captured


def _with_hbm_scratch(traced: Kernel) -> Kernel:
    """Scratch in HBM is an output that nothing reads. So is an input that the body writes there,
    unless it has an alias: the caller's array must not change."""
    used = dict.fromkeys(window.buffer for op in traced.body.walk() for window in op.windows)
    arrays = [buffer for buffer in used if (buffer.space, buffer.role) == (Space.HBM, "scratch")]
    aliases, written = dict(traced.aliases), written_buffers(traced.body)
    for number, operand in enumerate(traced.inputs):
        if operand.array in written and number not in aliases:
            aliases[number] = len(traced.outputs) + len(arrays)
            arrays.append(replace(operand.array, role="scratch"))
    hidden = (resident(x, Space.HBM, len(traced.grid), traced.source) for x in arrays)
    return replace(traced, outputs=(*traced.outputs, *hidden), aliases=tuple(aliases.items()))


def _warn_of_stale_indices(traced: Kernel) -> None:
    written = written_buffers(traced.body)
    for operand in traced.operands:
        read = (window.buffer for op in operand.index_map.walk() for window in op.windows)
        if changed := next((buffer for buffer in read if buffer in written), None):
            warn_portability(
                f"the index map of {operand.array.name} reads {changed.name}, which the body "
                "writes; index maps run ahead of the body, so keep what changes in scratch",
                operand.source,
            )
