"""Judges a run's values against a reference: `validate` and `compare_dtypes`."""
