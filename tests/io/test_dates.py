import pytest

from tpusim import Error
from tpusim.io.dates import date_seconds

FEBRUARY_9 = 1_739_059_200  # of 2025, at midnight in UTC


@pytest.mark.parametrize(
    ("text", "hours"),
    [
        ("9/2/2025 UTC", 0),
        ("2025-02-09_14:30:00", 14.5),
        ("2025/02/09:14:30:00 +0100", 13.5),
        ("2025-02-09T1430-05:30", 20),
        ("2025-02-09, 2:30 PM", 14.5),
        ("February 9, 2025 14:30 UTC", 14.5),
    ],
)
def test_dates_as_logs_write_them(text, hours):
    assert date_seconds(text, day_first=True) == FEBRUARY_9 + 3600 * hours


@pytest.mark.parametrize(
    "text", ["Feb 2025", "9 Feb", "Sunday", "14:30", "9/2/25", "2/13/2025", "2025-02-09 14:30 EST"]
)
def test_nothing_is_filled_in_or_guessed(text):
    with pytest.raises(Error, match="no clear date"):
        date_seconds(text, day_first=True)
