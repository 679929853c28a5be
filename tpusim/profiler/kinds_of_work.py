"""Names the kind of work that a run did, in the terms in which accuracy is measured."""

from collections import Counter
from collections.abc import Iterable, Sequence

from tpusim.compiler.vliw.program import Program
from tpusim.engines.kernel_record import Record, mxu_passes
from tpusim.ir import Kernel, Op, Space, Trait, ops
from tpusim.profiler.op_rows import OpRow

ON_SEVERAL_CHIPS = "programs on several chips"

_LAYER_PRODUCTS = 12  # at most, in one decoder layer
_BLOCK_PRODUCTS = 3  # in a feed-forward block
_NORM_KERNELS = 6
_DECODE_INTENSITY = 16  # FLOPs for each byte; a product of one row does one
_STREAMED = {
    op.opcode
    for trait in (Trait.ELEMENTWISE, Trait.CHEAP)
    for op in ops.having(trait)
    if not issubclass(op, ops.Indexed)
} | {ops.Reduce.opcode, ops.FoldedReduce.opcode}


def kind_of_work(runs: Sequence[tuple[Program, Record]], rows: Sequence[OpRow]) -> str:
    """A plural noun, such as "tiled matmuls". `rows` are the ops of the same run."""
    passes = [op for run in runs for op, _ in mxu_passes(*run)]
    if any(fmt.bits < 16 for op in passes for fmt in op.formats):
        return "products in 8 bits or fewer"
    if any(op.is_low_pass for op in passes):
        return "products at high precision"
    members = Counter(name for row in rows for name in row.members * row.calls)
    if members[ops.Sgd.opcode] or members[ops.Adagrad.opcode]:
        return "embedding updates"
    if members[ops.Lookup.opcode]:
        return "embedding lookups"
    own = {row.name for row in rows if not row.members}
    if own and 2 * sum(row.flops for row in rows if row.members) <= sum(x.flops for x in rows):
        written = [run for run in runs if run[0].kernel.name in own]
        program, _ = max(written or runs, key=lambda run: run[1].cycles)
        return _of_kernel(program.kernel)
    return _of_graph([program.kernel for program, _ in runs], rows, members)


def _of_kernel(kernel: Kernel) -> str:
    body = list(kernel.body.walk())
    copies = any(isinstance(op, ops.DmaStart) for op in body)
    is_indirect = any(x.block.space is Space.SMEM for x in kernel.inputs)
    if not any(isinstance(op, ops.Contraction) for op in body):
        if any(isinstance(op, ops.Store) for op in body):
            return "kernels with their own DMAs" if copies else "tiled vector kernels"
        return "copies"
    if _has_softmax(body):
        return "paged attention kernels" if copies and is_indirect else "flash attention kernels"
    return "grouped matmuls" if is_indirect else "tiled matmuls"


def _of_graph(kernels: Sequence[Kernel], rows: Sequence[OpRow], members: Counter[str]) -> str:
    products = members[ops.DotGeneral.opcode]
    if any(issubclass(ops.DEFINITIONS[name], ops.Convolution) for name in +members):
        return "convolutions"
    if not products:
        if members[ops.GatherAlong.opcode] and len(kernels) <= _NORM_KERNELS:
            return "gathers"
        is_streamed = members.keys() <= _STREAMED and len(kernels) <= _NORM_KERNELS
        return "elementwise ops and norms" if is_streamed else "programs without a product"
    if products == 1:
        return "compiled matmuls"
    if not any(_has_softmax(kernel.body.walk()) for kernel in dict.fromkeys(kernels)):
        return "feed-forward blocks" if products <= _BLOCK_PRODUCTS else "chains of products"
    if products <= _BLOCK_PRODUCTS:
        return "plain attention programs"
    if products > _LAYER_PRODUCTS:
        return "whole models"
    flops, moved = sum(row.flops for row in rows), sum(row.hbm_bytes for row in rows)
    return "layers in decode" if flops < _DECODE_INTENSITY * moved else "layers in prefill"


def _has_softmax(body: Iterable[Op]) -> bool:
    """By the maximum that it starts with, which a norm does not take."""
    return any(isinstance(op, ops.Reduce) and op.function.name == "maximum" for op in body)
