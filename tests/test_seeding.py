"""A property test draws the same examples, whichever tests its process ran before it."""

import sys
from types import ModuleType

from hypothesis import given, settings
from hypothesis import strategies as st


def examples():
    drawn = []

    @settings(settings.get_profile("seeded"), max_examples=300)
    @given(st.integers(7_000_000, 8_000_000))
    def collect(number):
        drawn.append(number)

    collect()
    return drawn


def test_importing_a_module_changes_no_example(tmp_path, monkeypatch):
    before = examples()
    path = tmp_path / "figures.py"
    path.write_text("FIGURES = 7_123_456, 7_654_321\n")
    module = ModuleType("figures")
    module.__file__ = str(path)
    monkeypatch.setitem(sys.modules, "figures", module)
    assert examples() == before
