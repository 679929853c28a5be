"""Sums up one chip's finished execution as a `Result`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tpusim.compiler.vliw.program import Program
from tpusim.core.units import CAUSES
from tpusim.engines.kernel_record import Record, mxu_passes
from tpusim.ir import Op
from tpusim.profiler.collective_runs import CollectiveRun
from tpusim.profiler.op_rows import OpRow
from tpusim.profiler.titles import title_of
from tpusim.runtime.device import Device
from tpusim.runtime.exchanges import Exchange
from tpusim.runtime.execution import Execution
from tpusim.runtime.result import KernelRun, Result, SparseRun
from tpusim.sparsecore import Record as SparseRecord


def summarize(execution: Execution) -> Result:
    """It has no output yet."""
    compiled, options, device = execution.compiled, execution.options, execution.device
    cycles, kernels, offloads = device.cycle, device.kernels, device.sparsecores.jobs
    chip = options.chip
    programs, records = [x.replay.program for x in kernels], [x.record for x in kernels]
    flops, peak_cycles = zip(*map(_useful_work, programs, records), strict=True)
    breakdown = {cause: sum(r.breakdown[cause] for r in records) for cause in CAUSES}
    breakdown["sync_wait"] += cycles - sum(breakdown.values())  # for lookups and collectives
    traffics = [record.traffic for record in records] + [job.record.traffic for job in offloads]
    moving = sum(job.record.hbm_utilization * job.record.cycles for job in offloads)
    moving += sum(prefetch.pipe_cycles for prefetch in device.prefetcher.done)
    exchanged = [exchange.traffic for exchange in device.exchanges]
    bytes_per_cycle = chip.hbm_bandwidth * chip.hbm_efficiency / chip.clock_hz
    moving += sum(sum(traffic.values()) for traffic in exchanged) / bytes_per_cycle
    moving += sum(record.pipe_cycles for record in records)
    traffics += exchanged
    places = {op: place for place, op in enumerate(compiled._rows)}
    return Result(
        output=None,
        cycles=cycles,
        utilization=sum(peak_cycles) / (cycles * options.cores),
        flops=sum(flops),
        breakdown=breakdown,
        traffic={name: sum(x.get(name, 0) for x in traffics) for name in traffics[0]},
        hbm_utilization=min(moving / cycles, 1.0) if exchanged else moving / cycles,
        chip=chip,
        cores=options.cores,
        engine=options.engine,
        precision=options.precision,
        kernels=tuple(map(_kernel_run, programs, records, (places[x.op] for x in kernels))),
        ops=_op_rows(compiled._rows, device, flops),
        sparsecore=tuple(SparseRun(job.start, job.record) for job in offloads),
        collectives=tuple(_collective_run(x, places[x.op]) for x in device.exchanges),
        _collective_sources=tuple(exchange.op.source for exchange in device.exchanges),
        _resident_bytes={name.lower(): compiled.memory[name] for name in ("VMEM", "CMEM")},
        _starts=tuple(kernel.start for kernel in kernels),
        _output_types=tuple(value.type for value in compiled._lowered.region.results),
        _shared_runs=tuple((kernel.replay, kernel.record) for kernel in kernels),
        _scopes=tuple(compiled._scopes[kernel.op] for kernel in kernels),
        _name=title_of(compiled._fn) or programs[0].kernel.name,
        _prefetches=tuple(device.prefetcher.done),
        _rerun=None,
    )


def _op_rows(rows: Mapping[Op, OpRow], device: Device, flops: Sequence[int]) -> tuple[OpRow, ...]:
    """A job's cost is shared among its lookups by their numbers of ids. A collective costs the
    cycles for which the chip waited for it."""
    totals: dict[Op, Counter[str]] = {op: Counter() for op in rows}

    def add(op: Op, record: Record | SparseRecord, useful: int, share: float = 1) -> None:
        moved = record.traffic["hbm_read"] + record.traffic["hbm_write"]
        cycles, moved = round(record.cycles * share), round(moved * share)
        totals[op].update(calls=1, cycles=cycles, flops=useful, hbm_bytes=moved)

    for kernel, useful in zip(device.kernels, flops, strict=True):
        add(kernel.op, kernel.record, useful)
    for job in device.sparsecores.jobs:
        for op, lookup in zip(job.ops, job.lookups, strict=True):
            add(op, job.record, 0, len(lookup.ids) / job.record.ids)
    for exchange in device.exchanges:
        moved = sum(exchange.traffic.values())
        totals[exchange.op].update(calls=1, cycles=exchange.stall_cycles, hbm_bytes=moved)
    figures = ("calls", "cycles", "flops", "hbm_bytes")
    return tuple(
        replace(row, **dict[str, Any]((x, totals[op][x]) for x in figures))
        for op, row in rows.items()
    )


def _useful_work(program: Program, record: Record) -> tuple[int, float]:
    """Useful FLOPs, and the cycles that one core would need for them at its peak."""
    flops, cycles, pes = 0, 0.0, program.chip.mxus * program.chip.mxu_size**2
    for op, macs in mxu_passes(program, record):
        if op.useful and not op.is_low_pass:
            flops += 2 * macs
            cycles += macs / (pes * op.rows_per_cycle)
    stated = program.kernel.useful_flops
    if stated is not None and stated < flops:
        return stated, cycles * stated / flops
    return flops, cycles


def _collective_run(exchange: Exchange, row: int) -> CollectiveRun:
    op = exchange.op
    assert exchange.end is not None
    times = exchange.issued, exchange.start, exchange.end, exchange.stall_cycles
    source, moved = str(op.source or ""), sum(exchange.traffic.values())
    return CollectiveRun(op.opcode, op.axes, op.array_bytes, source, *times, moved, row)


def _kernel_run(program: Program, record: Record, op: int) -> KernelRun:
    kernel = program.kernel
    blocks = {operand.block.name: operand.block.type.shape for operand in kernel.operands}
    vmem = program.symbols.vmem.used_bytes, program.vmem_limit_bytes
    return KernelRun(kernel.name, kernel.grid, blocks, record.cycles, *vmem, op)
