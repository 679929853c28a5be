import gc

import pytest

from tpusim.pod.task_timeline import Task, play, starts_and_ends


def times(*tasks):
    return [pytest.approx((span.start, span.end)) for span in play(tasks)]


def test_a_track_runs_in_order_and_tracks_overlap():
    tasks = Task("a", "one", 2), Task("b", "two", 1), Task("c", "one", 1), Task("d", "two", 0, (2,))
    assert times(*tasks) == [(0, 2), (0, 1), (2, 3), (3, 3)]


@pytest.mark.parametrize(
    ("first", "second", "ends"),
    [((1, 0), (0, 1), (1, 3)), ((1, 0), (1, 1), (2, 4)), ((0.5, 0), (0.5, 0), (1, 3))],
)
def test_only_an_overloaded_axis_slows_its_users(first, second, ends):
    tasks = Task("a", "one", 1, loads=first), Task("b", "two", 3, loads=second)
    assert times(*tasks, Task("c", "compute", 5)) == [(0, ends[0]), (0, ends[1]), (0, 5)]


def test_a_long_timeline_leaves_the_garbage_collector_little_to_scan():
    tracked = []

    def tasks():
        for _ in range(2):
            gc.collect()
            tracked.append(len(gc.get_objects()))
            yield from (Task("a", "one", 1) for _ in range(5000))

    assert starts_and_ends(tasks())[1][-1] == 10_000
    assert tracked[1] - tracked[0] < 1000
