"""The table of every NumPy function that can be traced, each with its one rule.

A key is the function's name within NumPy: "sum", "linalg.norm", "add.reduce" or "ndarray.copy".
"""

from functools import partial
from typing import NoReturn

from tpusim.errors import Error
from tpusim.trace.dispatch import Rule
from tpusim.trace.numpy import (
    arithmetic,
    creation,
    dots,
    formulas,
    indexing,
    linalg,
    manipulation,
    mutation,
    reductions,
    scans,
    signals,
    statistics,
)
from tpusim.trace.rule_application import apply_rule

_DATA_DEPENDENT_SHAPE = """
    nonzero flatnonzero argwhere unique unique_all unique_counts unique_inverse unique_values
    compress extract bincount trim_zeros union1d intersect1d setdiff1d setxor1d
"""


def _refuse(name: str, *args: object, **options: object) -> NoReturn:
    raise Error(
        f"the shape of np.{name} depends on the data, and a program's shapes are fixed; "
        "keep every element, and mask with np.where"
    )


# `dict` raises a TypeError if two modules have a rule for one function.
_GRAPH_ONLY_RULES: dict[str, Rule] = dict(
    **creation.GRAPH_ONLY_RULES,
    **dots.GRAPH_ONLY_RULES,
    **formulas.GRAPH_ONLY_RULES,
    **indexing.GRAPH_ONLY_RULES,
    **linalg.GRAPH_ONLY_RULES,
    **manipulation.GRAPH_ONLY_RULES,
    **mutation.GRAPH_ONLY_RULES,
    **scans.GRAPH_ONLY_RULES,
    **signals.GRAPH_ONLY_RULES,
    **statistics.GRAPH_ONLY_RULES,
    **{name: partial(_refuse, name) for name in _DATA_DEPENDENT_SHAPE.split()},
)
_ALL_RULES: dict[str, Rule] = dict(
    **arithmetic.RULES,
    **creation.RULES,
    **dots.RULES,
    **formulas.RULES,
    **indexing.RULES,
    **manipulation.RULES,
    **mutation.RULES,
    **reductions.RULES,
    **statistics.RULES,
    **_GRAPH_ONLY_RULES,
)

RULES = {name: partial(apply_rule, name, rule) for name, rule in _ALL_RULES.items()}
GRAPH_ONLY = frozenset(_GRAPH_ONLY_RULES)  # a kernel refuses these
