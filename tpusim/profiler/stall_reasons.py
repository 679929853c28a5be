"""Says what a stalled core waits for, and why that is not there yet."""

from tpusim.compiler.vliw.program import Program
from tpusim.errors import format_bytes
from tpusim.ir import Op, ops
from tpusim.profiler.collective_runs import CollectiveRun
from tpusim.profiler.cycle_window import Copy

LOOKUP = (
    "a lookup or an update on the SparseCores",
    "The next kernel, or the program's result, needs rows that they are still working on.",
)


def collective_reason(collective: CollectiveRun) -> tuple[str, str]:
    held = collective.start - collective.issued
    first = f", after {held:,} for the other chips and the links" * bool(held)
    where = f" at {collective.source}" * bool(collective.source)
    return (
        f"the {collective.label} ({format_bytes(collective.bytes)}){where}",
        "The next kernel, or the program's result, needs what it gives. It takes "
        f"{collective.end - collective.start:,} cycles{first}.",
    )


def copy_reason(copy: Copy, stalled: int, is_first: bool, is_last: bool) -> tuple[str, str]:
    """`is_first` and `is_last` say that the wait is for the grid's first blocks, or after it."""
    total = copy.done - copy.started
    parts = {
        "of latency": copy.latency_cycles,
        f"behind earlier copies in the {copy.queue} queue": copy.queued_cycles,
        "for its own bytes": total - copy.latency_cycles - copy.queued_cycles,
    }
    if copy.started >= stalled:
        cause = f"Core {copy.core} starts the copy only during this wait."
    elif is_last:
        cause = "The kernel cannot end until its last copies are done."
    elif is_first:
        cause = "This is the core's first grid step, so no earlier step hides the copy."
    elif 2 * copy.latency_cycles > total:
        cause = "Too little work lies between the copy's start and its use to hide the latency."
    else:
        cause = "The core reaches the copy's use sooner than the queue can move its bytes."
    lead = f", and began {stalled - copy.started:,} before the wait" * (copy.started < stalled)
    shares = ", ".join(f"{cycles:,} {name}" for name, cycles in parts.items() if cycles)
    what = f"the DMA {copy.name} ({format_bytes(copy.size_bytes)})"
    return what, f"{cause} It takes {total:,} cycles ({shares}){lead}."


def remote_copy_reason(copy: Copy, op: ops.DmaStart, stalled: int) -> tuple[str, str]:
    """For a copy between chips. Its fence is what the sender waits for."""
    takes = (
        f"It takes {copy.done - copy.started:,} cycles, with any wait for the links to open after "
        "the kernel's launch, or to carry earlier copies."
    )
    if op.fence:
        what = f"the DMA from {op.windows[0].buffer.name} to leave the chip"
        return what, f"The links have not taken all of its bytes yet. {takes}"
    cause = "The copy is on its way."
    if copy.started >= stalled:
        cause = f"Its sender starts the copy only {copy.started - stalled:,} cycles into this wait."
    return f"the DMA {copy.name} ({format_bytes(copy.size_bytes)})", f"{cause} {takes}"


def semaphore_reason(program: Program, wait: Op) -> tuple[str, str]:
    semaphore = wait.windows[0].buffer
    adders = [
        op
        for op in program.symbols.ops
        if isinstance(op, ops.Signal | ops.DmaStart) and op.windows[-1].buffer is semaphore
    ]
    if any(isinstance(op, ops.Signal) and op.timer for op in adders):
        return "the end of a delay", "The kernel asked to sleep."
    lines = " or ".join(dict.fromkeys(str(op.source) for op in adders if op.source))
    return f"the semaphore {semaphore.name}", f"What {lines or 'a core'} sends has not arrived yet."
