"""What the stepped machine shows of itself."""

import json

import numpy as np

import tpusim
from tests.sparsecore.jobs import random_lookup
from tests.sparsecore.test_timing import CHIP, READ, SPMEM
from tpusim import sparsecore
from tpusim.sparsecore import Job, Lookup

TABLE = np.arange(96, dtype=np.float32).reshape(3, 32)


def test_a_row_passes_through_each_stage_at_its_cycle():
    job = Job([Lookup(TABLE, [2], [0, 1])])
    start = sparsecore.run(job, CHIP).record.phase_cycles["sort"]
    machine = sparsecore.debug(job, CHIP)

    def after(cycles):
        machine.seek(start + cycles)
        return machine.tile(0, 0)

    (fetch,) = after(READ).fetches
    assert machine.phase == "gather"
    assert (fetch.array, fetch.row, fetch.state, fetch.values) == ("table", 2, "travelling", None)
    assert after(READ + 1).fetches[0].state == "queued"
    assert machine.queue_lengths.tolist() == [[1]]
    np.testing.assert_array_equal(after(READ + 2).fetches[0].values, TABLE[2])
    assert after(READ + 5).simd_cycles_left == 1
    tile = after(READ + 6)
    assert (tile.tasks_done, tile.tasks, tile.fetches) == (1, 1, ())
    assert (tile.flushes[0].array, tile.flushes[0].channel) == ("spmem", None)
    assert after(READ + 6 + SPMEM).flushes
    assert not after(READ + 7 + SPMEM).flushes
    assert after(READ).fetches[0].cycles_left == 1  # and back again

    machine.step(10**9)
    assert (machine.done, machine.phase, machine.tile(0, 0).tasks) == (True, None, 0)


def test_the_running_sum_grows_a_row_at_a_time():
    machine, seen = sparsecore.debug(Job([Lookup(TABLE, [1, 2, 1], [0, 3])]), CHIP), []
    while not machine.done:
        machine.step()
        seen.append(machine.tile(0, 0).sum[0])
    assert list(dict.fromkeys(seen)) == [0, 32, 96]
    assert machine.finish().outputs[0][0, 0] == 128


def test_a_tile_fills_its_requests_and_never_has_more():
    machine, most = sparsecore.debug(Job([random_lookup()]), CHIP), np.zeros(2)
    while not machine.done:
        machine.step(5)
        tile = machine.tile(0, 0)
        most = np.maximum(most, [len(tile.fetches), len(tile.flushes)])
    assert most.tolist() == [CHIP.sparse_requests] * 2


def test_the_record_is_plain_and_its_intervals_cover_the_work():
    chip = tpusim.chip("v6e", sparse_tiles=2, spmem_bytes=1024)
    record = sparsecore.run(Job([random_lookup(500, 64, 100)]), chip).record
    assert json.loads(json.dumps(record.to_dict()))["format"] == 1
    lengths = np.zeros((2, 2), int)
    for each in record.intervals():
        lengths[each.core, each.tile] += each.end - each.start
        assert 0 <= each.start < each.end < record.cycles
    np.testing.assert_array_equal(lengths, record.cycles_per_tile)
    assert len(record.intervals(8)) <= 8 < len(record.intervals())
