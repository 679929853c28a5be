"""Importing this teaches traced arrays all of NumPy's functions that they support."""

import operator
from collections.abc import Callable
from functools import partial, wraps
from typing import Any, NoReturn

import numpy as np

from tpusim.errors import Error
from tpusim.ir import (  # noqa: F401
    arithmetic,
    arranging,
    assigning,
    contractions,
    formulas,
    indexing,
    products,
    reductions,
    scans,
    shaping,
)
from tpusim.ir.tracer import GRAPH_RULES, NUMPY_RULES
from tpusim.ir.types import EmptyError
from tpusim.numerics.formats import format_of

_VIEWS = """
    reshape ravel transpose swapaxes moveaxis matrix_transpose expand_dims squeeze broadcast_to
    flip fliplr flipud rot90 split array_split hsplit vsplit unstack diagonal
    atleast_1d atleast_2d atleast_3d asarray
"""
_OF_UNKNOWN_SHAPE = "nonzero flatnonzero argwhere unique compress extract bincount trim_zeros"


def _allowing_empty(name: str, rule: Callable[..., Any]) -> Callable[..., Any]:
    """An empty result holds no data, so it is a plain NumPy array and no part of the graph."""
    plain = operator.getitem if name == "getitem" else getattr(np, name, None)

    @wraps(rule)
    def allowing(*args: Any, **options: Any) -> Any:
        try:
            return rule(*args, **options)
        except EmptyError:
            if plain is None or np.size(result := plain(*indexing.with_zeros(args), **options)):
                raise
            return np.empty(result.shape, format_of(result.dtype).dtype)

    return allowing


def _refuse(name: str, *args: Any, **options: Any) -> NoReturn:
    raise Error(
        f"the shape of np.{name} depends on the data, and a program's shapes are fixed; "
        "keep every element, and mask with np.where"
    )


GRAPH_RULES.update({x: _allowing_empty(x, rule) for x, rule in (NUMPY_RULES | GRAPH_RULES).items()})
GRAPH_RULES.update({x: assigning.viewing(GRAPH_RULES[x], lambda *_: True) for x in _VIEWS.split()})
GRAPH_RULES.update({x: partial(_refuse, x) for x in _OF_UNKNOWN_SHAPE.split()})
GRAPH_RULES["getitem"] = assigning.viewing(GRAPH_RULES["getitem"], indexing.is_basic)
