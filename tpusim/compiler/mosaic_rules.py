"""The rules by which Mosaic, the TPU's kernel compiler, refuses kernels that this machine can run.

They are checked on a kernel as it was traced, from Pallas or from `lang`. Each rule cites its
source. A `.cc` file is Mosaic's, from JAX's repository.
"""

from collections.abc import Iterator

from tpusim.chips import Chip
from tpusim.compiler.mosaic_alignment import alignment_problems
from tpusim.ir import Kernel, Op, Operand, Region, Space, Value, ops
from tpusim.ir.divisibility import Divisibility
from tpusim.ir.source_locations import Finding
from tpusim.ir.traits import Trait
from tpusim.memory.layout import LANES, SUBLANES
from tpusim.numerics.formats import BOOL, E4M3, F16

_SCALAR_ARITHMETIC = (
    *(ops.Add, ops.Subtract, ops.Multiply, ops.FloorDivide, ops.Remainder),
    *(ops.Maximum, ops.Minimum, ops.LeftShift, ops.RightShift),
    *(ops.BitwiseAnd, ops.BitwiseOr, ops.BitwiseXor),
)


def findings_of(program: Region, chip: Chip) -> Iterator[Finding]:
    """For the kernels that a traced program calls. The compiler's own are exempt."""
    for call in program.walk():
        if isinstance(call, ops.KernelCall):
            for part, problem in _problems(call.kernel, chip):
                if source := part.source or call.source:
                    yield Finding(problem, source)


def _problems(kernel: Kernel, chip: Chip) -> Iterator[tuple[Op | Operand, str]]:
    for operand in kernel.operands:
        yield from ((operand, problem) for problem in _block_problems(operand))
    known = Divisibility(kernel.body)
    columns: set[Value] = set()
    for op in kernel.body.walk():
        if _gives_a_column(op, columns):
            columns.update(op.results)
        is_fence = isinstance(op, ops.DmaStart) and op.fence
        if is_fence or any(window.buffer.role == "temporary" for window in op.windows[:2]):
            continue  # the language's own access
        problems = [*_memory_problems(op), *_stride_problems(op), *alignment_problems(op, known)]
        problems += [*_arithmetic_problems(op, chip), *_mask_problems(op, columns)]
        yield from ((op, problem) for problem in problems)


def _block_problems(operand: Operand) -> Iterator[str]:
    name, array, sizes = operand.array.name, operand.array.type, operand.block_sizes
    # Pallas' lowering, and its `emit_pipeline`, which takes more buffers for inputs alone.
    if operand.array.role == "output" and operand.depth > 2:
        yield f"a TPU gives an output at most 2 buffers, and {name} has {operand.depth}; ask for 2"
    if sizes == array.shape or operand.block.space not in (Space.VMEM, Space.SMEM):
        return
    # Pallas' lowering, in `_check_block_mappings`; XLA's error E2002.
    if array.ndim == 1:
        least = LANES * (1 if array.format is BOOL else array.format.packing)
        is_legal = sizes[0] % (SUBLANES * LANES) == 0
        is_legal |= sizes[0].bit_count() == 1 and sizes[0] >= least
        fix = f"use a multiple of {SUBLANES * LANES}, or a power of two from {least} up"
    elif operand.block.space is Space.VMEM:
        return  # the language has checked it
    else:
        tiled = zip(sizes[-2:], array.shape[-2:], (SUBLANES, LANES), strict=True)
        is_legal = all(size == whole or size % tile == 0 for size, whole, tile in tiled)
        fix = f"end it in multiples of {SUBLANES} and {LANES}, or in the array's own sizes"
    if not is_legal:
        yield f"a TPU refuses the block shape {sizes} for {name}, which is {array}; {fix}"


def _memory_problems(op: Op) -> Iterator[str]:
    if not isinstance(op, ops.Access | ops.DmaStart):
        return
    name, kind = op.windows[0].buffer.name, op.windows[0].type
    if isinstance(op, ops.DmaStart):
        if kind.format is BOOL:  # Pallas' lowering
            yield f"a TPU cannot copy the bools of {name} with a DMA; hold them as int32"
    elif op.windows[0].buffer.space is not Space.VMEM:
        return
    elif isinstance(op, ops.Store) and not kind.shape:  # jax-ml/jax#23884
        yield (
            f"a TPU cannot store a scalar to {name}, which is in VMEM; put it in SMEM, or store a "
            "block such as ref[0:1, 0:1]"
        )
    elif not kind.shape and kind.format.packing > 1:  # infer_vector_layout.cc
        yield (
            f"a TPU loads only 32-bit scalars from VMEM, and {name} holds {kind.format}; load a "
            "block, cast it to 32 bits, and index that"
        )
    elif isinstance(op, ops.Load) and kind.format is F16:  # JAX's ops_test.py; pytorch/helion#3204
        yield f"a TPU cannot load the f16 of {name}; use bf16 or f32"


def _stride_problems(op: Op) -> Iterator[str]:
    """Pallas' lowering, for a copy; infer_vector_layout.cc, for a load or a store."""
    for window in op.windows[:2]:
        name, (kind, strides) = window.buffer.name, window.seen
        width = max(kind.shape[-1], window.buffer.type.shape[-1])
        if kind.ndim < 2 or window.sizes[-2] == 1 or strides[-2] <= width:
            continue
        if isinstance(op, ops.DmaStart):
            yield f"a TPU cannot copy rows of {name} with a stride; reshape it, and slice an axis"
        elif isinstance(op, ops.Access) and kind.format.packing > 1:
            yield (
                f"a TPU takes strided rows only of 32 bits, and {name} holds {kind.format}; "
                "bitcast the ref to uint32, and unpack what it gives"
            )


def _arithmetic_problems(op: Op, chip: Chip) -> Iterator[str]:
    formats = [x.type.format for x in op.operands]
    if not formats or any(fmt.is_float or fmt is BOOL for fmt in formats):
        return
    # XLA's error E2001; jax-ml/jax#37367. Mosaic casts a float, or an integer that meets one. On
    # the chips that multiply E4M3 it casts two integers too (canonicalize_mosaic.cc).
    if isinstance(op, ops.Dot):
        if not chip.multiplies(*formats) and not chip.multiplies(E4M3, E4M3):
            yield (
                f"a kernel on a real {chip.name} cannot multiply {formats[0]} by {formats[1]} "
                "(Mosaic's error E2001); cast the operands to bf16 or f32"
            )
    elif type(op) in _SCALAR_ARITHMETIC and formats[0].bits < 32 and not op.result.type.shape:
        yield (  # JAX's tpu_pallas_test.py
            f"a TPU computes on integer scalars only in 32 bits, and these are {formats[0]}; cast "
            "them to int32, and cast the result back"
        )
    elif isinstance(op, ops.Add) and formats[0].bits < 16:  # canonicalize_mosaic.cc
        yield f"a TPU cannot add values of {formats[0]}; cast them to int32, and cast the sum back"


def _gives_a_column(op: Op, columns: set[Value]) -> bool:
    """Whether its result lies along sublanes in Mosaic's layout, whatever its shape says."""
    if isinstance(op, ops.Reduce):
        return op.axis == op.operands[0].type.ndim - 1
    if isinstance(op, ops.Reshape) and op.operands[0].type.shape[-1:] == (1,):
        return True
    keeps_layout = op.has(Trait.ELEMENTWISE) or isinstance(op, ops.Reshape)
    return keeps_layout and not columns.isdisjoint(op.operands)


def _mask_problems(op: Op, columns: set[Value]) -> Iterator[str]:
    """jax-ml/jax#37370, and JAX's ops_test.py."""
    if isinstance(op, ops.Reshape) and op.result.type.format is BOOL and op.result not in columns:
        before, after = op.operands[0].type.shape, op.result.type.shape
        if len(before) == 1 and after[-1] == 1:
            yield (
                f"a TPU cannot reshape a mask from {before} to {after}; reshape the numbers "
                "before comparing them, or cast the mask to int32 first"
            )
