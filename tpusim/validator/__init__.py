"""Checks a run's values against a reference. It starts at `validate` or `dtype_comparison`.

`verdict` checks outputs in two stages:

1. A worst-case bound. `references` calls the reference on a `tracked_array`, which carries an error
   bound through each op by the rules in `numpy_bounds`, `error_bounds` and `dot_bounds`.
2. Where that is too loose, a `differential` test. `float64_interpreter` runs the program under the
   `arithmetic_models`, and `tolerances` makes tolerances from the noise that those runs show.

A graph that has no reference goes to `graph_checks`, which checks it op by op, and then against the
function that it was traced from (`user_functions`). The checks share `accumulation`, a static
analysis of a program's sums, `floats` and `error_metrics`.
"""
