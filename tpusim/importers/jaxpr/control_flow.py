"""Calls, branches and loops, in a graph or in a kernel."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from tpusim.importers.jaxpr.interpreter import RULES, SIGN_BLIND, unsupported, walk
from tpusim.importers.jaxpr.values import Key, is_empty, zeros
from tpusim.ir.builder import active
from tpusim.trace import control_flow, hlo
from tpusim.trace.data_movement import concatenate, expand_dims, getitem, reshape
from tpusim.trace.tracer import Array


def _held(values: Sequence[Any]) -> list[Any]:
    """What a branch gives or a loop carries. An empty array is nothing to hold."""
    return [None if is_empty(x) else x for x in values]


def _released(values: Sequence[Any], avals: Sequence[Any]) -> list[Any]:
    return [zeros(aval) if x is None else x for x, aval in zip(values, avals, strict=True)]


def _wordwise(function: Any, *values: Any) -> Any:
    if values[0] is None:
        return None
    return Key(*map(function, *values)) if isinstance(values[0], Key) else function(*values)


def cond(index: Array, *operands: Any, branches: Sequence[Any], **_: Any) -> Any:
    def from_branch(number: int) -> Any:
        def taken() -> list[Any]:
            return _held(walk(branches[number], operands))

        if not number:
            return taken()
        return control_flow.cond(index >= number, taken, partial(from_branch, number - 1))

    return from_branch(len(branches) - 1)


def while_loop(
    *operands: Any, cond_jaxpr: Any, cond_nconsts: int, body_jaxpr: Any, body_nconsts: int, **_: Any
) -> Any:
    fixed, avals = cond_nconsts + body_nconsts, body_jaxpr.out_avals

    def going(carry: list[Any]) -> Any:
        return walk(cond_jaxpr, [*operands[:cond_nconsts], *_released(carry, avals)])[0]

    def step(carry: list[Any]) -> list[Any]:
        new = _held(walk(body_jaxpr, [*operands[cond_nconsts:fixed], *_released(carry, avals)]))
        if not cond_jaxpr.out_avals[0].ndim:
            return new
        # Under `vmap` the loop runs until all are done, and those that are done stand still.
        choose = partial(_where_leading, going(carry))
        return [_wordwise(choose, *pair) for pair in zip(new, carry, strict=True)]

    return control_flow.while_loop(lambda carry: going(carry).any(), step, _held(operands[fixed:]))


def _where_leading(chosen: Array, x: Array, y: Array) -> Any:
    return np.where(reshape(chosen, chosen.shape + (1,) * (x.ndim - chosen.ndim)), x, y)


def scan(
    *operands: Any,
    jaxpr: Any,
    num_consts: int,
    num_carry: int,
    length: int,
    reverse: bool,
    unroll: int,
    **_: Any,
) -> list[Any]:
    carried, stacked = jaxpr.out_avals[:num_carry], jaxpr.out_avals[num_carry:]
    sliced = jaxpr.in_avals[num_consts + num_carry :]
    initial = _held(operands[num_consts : num_consts + num_carry])
    inputs = _held(operands[num_consts + num_carry :])

    def step(index: Any, carry: list[Any]) -> tuple[list[Any], list[Any]]:
        rows = _released([_wordwise(partial(_row, index), x) for x in inputs], sliced)
        made = _held(walk(jaxpr, [*operands[:num_consts], *_released(carry, carried), *rows]))
        return made[:num_carry], made[num_carry:]

    def iteration(count: Any, state: Any) -> Any:
        index = length - 1 - count if reverse else count
        carry, rows = step(index, state[0])
        put = partial(_with_row, index)
        return carry, [_wordwise(put, *pair) for pair in zip(state[1], rows, strict=True)]

    if not length:
        return [*initial, *[None] * len(stacked)]
    if not unroll or unroll >= length:
        steps: list[Any] = [None] * length
        for index in range(length)[:: -1 if reverse else 1]:
            initial, steps[index] = step(index, initial)
        return [*initial, *(_wordwise(_stack, *rows) for rows in zip(*steps, strict=True))]
    if active().in_kernel and (inputs or stacked):
        raise unsupported("a scan over arrays in a Pallas kernel", "index refs, or unroll it fully")
    outputs = _held([zeros(aval.update(shape=(length, *aval.shape))) for aval in stacked])
    carry, outputs = control_flow.fori_loop(0, length, iteration, (initial, outputs), unroll=unroll)
    return [*carry, *outputs]


def _row(index: Any, x: Array) -> Array:
    if isinstance(index, int):
        return getitem(x, index)
    starts = [index, *[0] * (x.ndim - 1)]
    return reshape(hlo.dynamic_slice(x, starts, (1, *x.shape[1:])), x.shape[1:])


def _with_row(index: Any, x: Array, row: Array) -> Array:
    return hlo.dynamic_update_slice(x, expand_dims(row, 0), [index, *[0] * row.ndim])


def _stack(*rows: Array) -> Array:
    return concatenate([expand_dims(row, 0) for row in rows])


def platform_index(platforms: Sequence[Sequence[str] | None], **_: Any) -> int:
    """The branch of `lax.platform_dependent` that a TPU takes."""
    for number, names in enumerate(platforms):
        if names is None or "tpu" in names:
            return number
    raise unsupported(f"code for the platforms {platforms} alone", "give it a branch for tpu")


def linear_solve(*operands: Any, const_lengths: Any, jaxprs: Any, **_: Any) -> list[Any]:
    """Its constants are those of matvec, vecmat, solve and transpose_solve, in that order."""
    first = const_lengths.matvec + const_lengths.vecmat
    constants = operands[first : first + const_lengths.solve]
    return walk(jaxprs.solve, [*constants, *operands[sum(const_lengths) :]])


_RULES: dict[str, Any] = dict(
    dict.fromkeys(("jit", "remat2"), lambda *operands, jaxpr, **_: walk(jaxpr, operands)),
    **dict.fromkeys(
        ("call", "closed_call", "custom_jvp_call", "custom_vjp_call"),
        lambda *operands, call_jaxpr, **_: walk(call_jaxpr, operands),
    ),
    custom_vmap_call=lambda *operands, call, **_: walk(call, operands),
    custom_linear_solve=linear_solve,
    composite=lambda *operands, jaxpr, **_: walk(jaxpr, operands),
    cond=cond,
    scan=scan,
    platform_index=platform_index,
    **{"while": while_loop},
)
RULES.update(_RULES)
SIGN_BLIND.update(_RULES)
