"""Words for the faults in the order of copies, cores and chips, which name both sides."""

from tpusim.engines import faults
from tpusim.engines.faults import Fault
from tpusim.engines.kernel_launch import AnyLaunch, on_its_chip
from tpusim.ir import Op, Window, ops

_VERBS = {ops.Load: "read", ops.Store: "written", ops.DmaStart: "copied"}


def ordering_problem(
    launch: AnyLaunch, op: Op, window: Window, place: str, fault: Fault
) -> str | None:
    """None for a fault of another kind. `place` is the window, as an index."""
    program, kind, name = launch.program, int(fault["kind"]), window.buffer.name
    if kind in (faults.IN_FLIGHT, faults.UNSURE, faults.RACE):
        return _clash(launch, op, window, place, fault)
    if kind == faults.NOT_ENTERED:
        chip = f"chip {on_its_chip(launch, int(fault['home']))[0].chip_index}"
        return (
            f"{place} of {chip} is not ready for this copy: {chip} may not have started the kernel "
            f"at {program.kernel.source}; first wait on the barrier semaphore for a signal from it"
        )
    if kind == faults.DEADLOCK and len(launch.chips) > 1:
        return f"the wait on {name} can never end: there is a deadlock.{_waits(launch, fault)}"
    if kind == faults.NEVER_AWAITED:
        return _never_awaited(launch, op, name, fault)
    return None


def core_name(launch: AnyLaunch, core: int) -> str:
    """Empty for the only core of a lone chip."""
    chip, number = on_its_chip(launch, core)
    parts = [f"core {number}"] * (len(chip.spans) > 1)
    return " of ".join(parts + [f"chip {chip.chip_index}"] * (chip.chip_index is not None))


def _clash(launch: AnyLaunch, op: Op, window: Window, place: str, fault: Fault) -> str:
    number, other_core = divmod(int(fault["detail"]), faults.MAX_CORES)
    other, is_slice = launch.program.symbols.ops[number], len(launch.chips) > 1
    who, is_target = core_name(launch, other_core), op.windows[1:2] == (window,)
    if fault["kind"] == faults.IN_FLIGHT:
        verb = "overwritten" if is_target else _VERBS[type(op)]
        by = f" by {who}" if is_slice and other_core != fault["core"] else ""
        return f"{place} is {verb} before the wait for the DMA started{by} at {other.source}"
    if fault["kind"] == faults.UNSURE:
        return (
            f"there is a race on {place} with the DMA started by {who} at {other.source}: the wait "
            f"on {other.windows[2].buffer.name} may have ended on another sender's bytes; give "
            "each sender a semaphore, or wait for them all"
        )
    if not is_slice:
        return (
            f"there is a race on {place} with another core's access at {other.source}; order the "
            "two with tl.semaphore_signal and tl.semaphore_wait"
        )
    home = core_name(launch, int(fault["home"]))
    race = f"there is a race on {place} of {home} with the access by {who} at {other.source}"
    if fault["home"] == fault["core"]:
        return f"{race}; order the two with a semaphore"
    return f"{race}, so it is not ready for this copy; first wait for {home} to signal that it is"


def _waits(launch: AnyLaunch, fault: Fault) -> str:
    """What every core is doing, with those at one line together."""
    states: dict[str, list[str]] = {}
    for core in range(len(launch.chips) * len(launch.chips[0].spans)):
        state = "has finished"
        if number := int(fault["waits"][core]):
            op = launch.program.symbols.ops[number - 1]
            state = f"waits on {op.windows[0].buffer.name} at {op.source}"
        states.setdefault(state, []).append(core_name(launch, core))
    lines = "".join(f"\n  {', '.join(cores)}: {state}" for state, cores in states.items())
    return f"{lines}\nMake every wait match a copy or a signal that some chip sends before it waits"


def _never_awaited(launch: AnyLaunch, op: Op, name: str, fault: Fault) -> str:
    if not (isinstance(op, ops.DmaStart) and op.across):
        return f"the DMA to {name} is never waited for; call its .wait()"
    if op.fence:
        return f"the DMA from {name} is never waited for by its sender; call its .wait_send()"
    home = core_name(launch, int(fault["home"]))
    return f"the DMA to {name} of {home} is never waited for there; call its .wait_recv()"
