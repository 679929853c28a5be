import time

import pytest

from tpusim import Error
from tpusim.io.dates import date_seconds, is_day_first

FEBRUARY_9 = 1_739_059_200  # of 2025, at midnight in UTC


@pytest.mark.parametrize(
    ("text", "hours"),
    [
        ("9/2/2025 UTC", 0),
        ("2025-02-09_14:30:00", 14.5),
        ("2025/02/09:14:30:00 +0100", 13.5),
        ("2025-02-09T1430-05:30", 20),
        ("2025-02-09, 2:30 PM", 14.5),
        ("2025-02-09,1430", 14.5),
        ("2025-02-09 14:30:00,5", 14.5 + 0.5 / 3600),
        ("2025-02-09T14:30:00:500", 14.5 + 0.5 / 3600),
        ("Sun Feb 9 14:30:00 2025", 14.5),
        ("February 9, 2025 14:30 UTC", 14.5),
    ],
)
def test_dates_as_logs_write_them(text, hours):
    assert date_seconds(text, day_first=True) == FEBRUARY_9 + 3600 * hours


@pytest.mark.parametrize(
    "text",
    [
        *("Feb 2025", "9 Feb", "Sunday", "14:30", "9/2/25"),
        *("2/13/2025", "2025-13-02", "Sun 09/02/2025", "09 02 2025"),
        *("2025-02-09 14:30 EST", "2025-02-09 14:30 UTC+1", "2025-02-09 -05:30"),
        pytest.param("1." * 1_000_000, id="long"),
    ],
)
def test_nothing_is_filled_in_or_guessed(text):
    with pytest.raises(Error, match="no clear date"):
        date_seconds(text, day_first=True)


def test_other_dates_of_the_file_tell_day_from_month():
    assert is_day_first(["01/02/2025", "13-2-2025", "2025-01-20", "20 Jan 2025", ""]) is True
    assert is_day_first(["01/02/2025", "1/13/2025 9:00"]) is False
    assert is_day_first(["01/02/2025", "2025-01-20", "13.5"]) is None


@pytest.mark.skipif(not hasattr(time, "tzset"), reason="the zone cannot be set")
def test_the_computers_own_zone_plays_no_part(monkeypatch):
    try:
        with monkeypatch.context() as patch:
            patch.setenv("TZ", "EST5")
            time.tzset()
            assert date_seconds("2025-02-09", day_first=None) == FEBRUARY_9
    finally:
        time.tzset()
