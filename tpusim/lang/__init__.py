"""The kernel language. It mirrors Pallas: `from tpusim import lang as tl`."""

from tpusim.lang.call import kernel, with_reference
from tpusim.lang.copies import (
    RemoteCopy,
    async_copy,
    delay,
    get_barrier_semaphore,
    make_async_copy,
    make_async_remote_copy,
    semaphore_read,
    semaphore_signal,
    semaphore_wait,
    sync_copy,
)
from tpusim.lang.devices import axis_index, axis_size
from tpusim.lang.packing import bitcast, pack_elementwise, unpack_elementwise
from tpusim.lang.primitives import (
    cdiv,
    debug_check,
    debug_print,
    erf,
    iota,
    multiple_of,
    named_scope,
    num_programs,
    program_id,
    rsqrt,
    target,
)
from tpusim.lang.prng import prng_random_bits, prng_seed
from tpusim.lang.refs import Ref
from tpusim.lang.slices import ds
from tpusim.lang.specs import (
    ANY,
    CMEM,
    HBM,
    SMEM,
    VMEM,
    BlockSpec,
    Buffered,
    CostEstimate,
    Element,
    SemaphoreType,
)
from tpusim.trace.control_flow import cond, fori_loop, when, while_loop
from tpusim.trace.tracer import Array

__all__ = [
    "ANY",
    "CMEM",
    "HBM",
    "SMEM",
    "VMEM",
    "Array",
    "BlockSpec",
    "Buffered",
    "CostEstimate",
    "Element",
    "Ref",
    "RemoteCopy",
    "SemaphoreType",
    "async_copy",
    "axis_index",
    "axis_size",
    "bitcast",
    "cdiv",
    "cond",
    "debug_check",
    "debug_print",
    "delay",
    "ds",
    "erf",
    "fori_loop",
    "get_barrier_semaphore",
    "iota",
    "kernel",
    "make_async_copy",
    "make_async_remote_copy",
    "multiple_of",
    "named_scope",
    "num_programs",
    "pack_elementwise",
    "prng_random_bits",
    "prng_seed",
    "program_id",
    "rsqrt",
    "semaphore_read",
    "semaphore_signal",
    "semaphore_wait",
    "sync_copy",
    "target",
    "unpack_elementwise",
    "when",
    "while_loop",
    "with_reference",
]
