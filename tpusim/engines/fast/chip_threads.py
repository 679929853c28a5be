"""Lockstep for a kernel that spans chips, with threads that compute several chips at once.

At each pause of the timing pass, a core's values catch up in a job. The job needs only the core's
last one, and those in which other cores sent what it has waited for, which its vector clock names.
The timing pass has found no race by then, so the order of the other jobs changes no bit.
"""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from tpusim import host
from tpusim.engines.fast.timing_pass import Timing
from tpusim.engines.fast.value_pass import Worker
from tpusim.engines.kernel_record import Record
from tpusim.ir import Op, ops

Job = Future[None]


def run_chips(
    timing: Timing, workers: list[Worker], exchange: Callable[[Timing, Worker, Op], None]
) -> list[Record]:
    """`exchange` is for a pause at which the two passes need each other."""
    clocks, pool = timing.control.clocks, ThreadPoolExecutor(host.thread_count())
    sent: list[dict[int, Job]] = [{} for _ in workers]  # by the sender's clock
    last: dict[int, Job] = {}

    def needs(core: int) -> list[Job]:
        heard = (jobs.get(known) for jobs, known in zip(sent, clocks[core].tolist(), strict=True))
        return [job for job in (last.get(core), *heard) if job]

    try:
        while (paused := timing.advance()) is not None:
            core, op = paused
            if op.results or isinstance(op, ops.Print):
                _after(needs(core), workers[core].catch_up)
                exchange(timing, workers[core], op)
            else:
                last[core] = pool.submit(_after, needs(core), workers[core].catch_up)
                sent[core].setdefault(int(clocks[core, core]) - 1, last[core])
        records = timing.finish()
        for job in [pool.submit(_after, needs(x.core), x.run) for x in workers]:
            job.result()
        return records
    finally:
        pool.shutdown(cancel_futures=True)


def _after(jobs: list[Job], work: Callable[[], None]) -> None:
    """Those were submitted earlier, so each has a thread already, or is done."""
    for job in jobs:
        job.result()
    work()
