"""Joins the results of a slice's chips into one."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import fsum

from tpusim.ici.topology import Ints
from tpusim.runtime.options import Options
from tpusim.runtime.result import Result
from tpusim.runtime.result_builder import summarize
from tpusim.runtime.slices.slice_execution import SliceExecution
from tpusim.runtime.slices.slice_record import IDLE, Round, SliceRecord


def summarize_slice(finished: SliceExecution) -> Result:
    results = {chip: summarize(execution) for chip, execution in finished.executions.items()}
    mesh, stand_ins, *_ = finished.inputs
    sent = finished.collectives.rounds, finished.links.kernel_bytes
    return join(results, finished.options, mesh.sizes, stand_ins, *sent)


def join(
    results: Mapping[int, Result],
    options: Options,
    mesh: Mapping[str, int],
    stand_ins: Ints,
    rounds: Sequence[Round] = (),
    kernel_bytes: Ints | int = 0,
) -> Result:
    """The last chip's result, with the whole slice's totals. It has no output."""
    assert options.slice
    record = SliceRecord(
        options.slice,
        dict(mesh),
        stand_ins,
        results,
        tuple(rounds),
        kernel_bytes,
        options.chip.clock_hz,
    )
    counted, traffic = list(record.counted()), Counter[str]()
    for own, count in counted:
        traffic.update({name: count * moved for name, moved in own.traffic.items()})
    working = [results[chip] for chip in stand_ins.tolist() if chip != IDLE]
    chip_cycles = record.cycles * len(stand_ins)
    return replace(
        results[record.last_chip],
        flops=sum(count * own.flops for own, count in counted),
        traffic=dict(traffic),
        utilization=fsum(own.utilization * own.cycles for own in working) / chip_cycles,
        hbm_utilization=fsum(own.hbm_utilization * own.cycles for own in working) / chip_cycles,
        _slice=record,
    )
