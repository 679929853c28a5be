"""Turns a fault into an error that names the line, the buffer, the grid step and the fix."""

from tpusim.compiler.vliw.program import Program
from tpusim.engines import faults
from tpusim.engines.faults import Fault
from tpusim.engines.kernel_launch import AnyLaunch, KernelLaunch, on_its_chip
from tpusim.engines.ordering_faults import core_name, ordering_problem
from tpusim.engines.shared_state import MAX_PENDING
from tpusim.errors import Error
from tpusim.ir import Buffer, Op, Shape, Source, Space, Window, ops
from tpusim.memory.layout import LANES
from tpusim.memory.poison import UNKNOWN, is_inherited, untagged
from tpusim.mxu.unit import REFUSALS

_SCHEDULE_FAULTS = {
    faults.NOT_READY: "an operand or a target was not ready",
    faults.NO_SLOT: "the bundle had no slot left",
    faults.NOT_DRAINED: "a basic block ended with work in flight",
    faults.QUEUE_FULL: "more transfers are queued on one pipe than the stepped engine can hold",
}
_PLAIN_FAULTS = {
    faults.MISALIGNED: (
        f"{{place}} is refused by the hardware: along the last dimension, a DMA or a traced slice "
        f"must start at a multiple of {LANES}, and a DMA to shared memory must end at one too"
    ),
    faults.TOO_MANY_PENDING: f"more than {MAX_PENDING} DMAs or signals are pending on {{name}}",
    faults.NOTHING_TO_AWAIT: "the wait on {name} can never end: no DMA is pending on it",
    faults.DEADLOCK: "the wait on {name} can never end: no core is left to signal it",
    faults.OVERLAPS_ITSELF: "the DMA to {place} overlaps its own source; go through scratch",
    faults.BAD_SIGNAL: "the amount for {name} is negative",
}


class ScheduleFault(RuntimeError):
    """The machine refused an instruction. That is a bug in the compiler, never in the kernel."""


class NeedsValues(Error):
    """The kernel's control flow depends on data that a run for timing alone does not have."""


class InheritedGarbage(Error):
    """An address or a branch depends on garbage that was in HBM when the kernel started."""


def raise_fault(launch: AnyLaunch, fault: Fault) -> None:
    program = launch.program
    kind, detail, core = (int(fault[name]) for name in ("kind", "detail", "core"))
    op = program.symbols.ops[fault["source"]]
    if kind >= faults.NOT_READY:
        reason = REFUSALS[detail] if kind == faults.MXU_REFUSED else _SCHEDULE_FAULTS[kind]
        raise ScheduleFault(f"{op.source}: {op.opcode} on core {core}: {reason}")

    ahead = op.steps_ahead if isinstance(op, ops.Load | ops.DmaStart) else None
    where = describe_step(*on_its_chip(launch, core), int(fault["remaining"]) - (ahead or 0))
    error = Error
    if kind == faults.POISONED_CONTROL:
        source, problem = _poisoned_control(program, op, detail)
        if detail == UNKNOWN or is_inherited(detail):
            error = NeedsValues if detail == UNKNOWN else InheritedGarbage
    else:
        window = op.windows[fault["window"] - program.symbols.first_window[op]]
        source, problem = op.source, _problem(launch, op, window, fault)
    raise error(f"{source}: {where}, {problem}")


def describe_step(launch: KernelLaunch, core: int, remaining: int) -> str:
    span, kernel = launch.spans[core], launch.program.kernel
    where = f"in {kernel.name} at grid step {span.indices(kernel, span.steps - remaining) or 0}"
    return f"{where} on {name}" if (name := core_name(launch, core)) else where


def _problem(launch: AnyLaunch, op: Op, window: Window, fault: Fault) -> str:
    program, kind, name = launch.program, int(fault["kind"]), window.buffer.name
    if isinstance(op, ops.Check) and op.problem:
        return op.problem
    origin, sizes = fault["origin"].reshape(2, -1)[:, -len(window.sizes) :].tolist()
    block = tuple(start // size for start, size in zip(origin, window.sizes, strict=True))
    place, shape = _place(program, window, origin, sizes)
    if kind == faults.OUT_OF_BOUNDS:
        if isinstance(op, ops.DmaStart) and not op.manual:
            place = f"the index map of {name} gives block {block}, which"
        return f"{place} is out of bounds for {shape}"
    if problem := ordering_problem(launch, op, window, place, fault):
        return problem
    if kind == faults.NOTHING_TO_AWAIT and fault["detail"]:
        return (
            f"the wait on {name} can never end: it is for more than the {fault['detail']:,} bytes "
            "that are pending on it; wait for the size that was copied"
        )
    if kind == faults.BAD_SIGNAL and isinstance(op, ops.DmaStart):
        return f"the copy to {op.windows[1].buffer.name} names a core that is not running"
    if kind == faults.BAD_SIGNAL and len(op.operands) > 1 and (op.operands[0].constant or 0) >= 0:
        return (
            f"the signal to {name} names a core that is not running"
            + (", or has a negative amount" if op.operands[0].constant is None else "")
            + "; cores run only if the chip has them and a parallel axis gives them steps"
        )
    return _PLAIN_FAULTS[kind].format(name=name, place=place)


def _place(
    program: Program, window: Window, origin: list[int], sizes: list[int]
) -> tuple[str, Shape]:
    """A window as an index, and its ref's type. The pipeline's own dimensions are left out."""
    kind, name = window.buffer.type, window.buffer.name
    for operand, (buffer, _) in program.staged.items():
        kind = operand.block.type if buffer is window.buffer else kind
    if window.view:
        kind, name = window.view.type, f"{name}<{window.view.type}>"
    axes = [
        f"{start}:{start + size}" if axis in window.kept else str(start)
        for axis, (start, size) in enumerate(zip(origin, sizes, strict=True))
    ]
    return f"{name}[{', '.join(axes[-kind.ndim :])}]", kind


def _poisoned_control(program: Program, op: Op, code: int) -> tuple[Source | None, str]:
    """The line that read the poison, and what became of it."""
    use = "a branch" if isinstance(op, ops.Branch) else "an address"
    if code == UNKNOWN:
        return op.source, (
            f"{use} depends on values, which a run for timing alone does not have; pass real "
            "arrays for the inputs that control it"
        )
    if site := poison_site(program, code):
        return site[1], describe_poison(site[0], code, f"{use} at {op.source}")
    return op.source, f"uninitialised memory in HBM reaches {use}; write it first, or mask it"


def poison_site(program: Program, code: int) -> tuple[Buffer, Source | None] | None:
    """The buffer and the line of the load that tagged a code, if one did."""
    site, sites = untagged(code)[0], list(program.symbols.sites)
    return None if site is None else sites[min(site, len(sites) - 1)]


def describe_poison(buffer: Buffer, code: int, reached: str) -> str:
    name = buffer.name.strip("()")  # CMEM is read through a temporary named after it
    if untagged(code)[1] and buffer.space is Space.SMEM:
        return f"a read of {name} is out of bounds, and reaches {reached}; keep its index inside"
    if untagged(code)[1]:
        return (
            f"the padding of {name}, past the edge of its array, reaches {reached}; "
            "mask it with np.where"
        )
    problem = f"uninitialised memory read from {name} reaches {reached}; write {name} first"
    if buffer.role == "output":
        problem += " (an output's block starts uninitialised, and so does one that is revisited)"
    return problem
