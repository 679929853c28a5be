"""The rules of JAX's calls, branches and loops, in a graph or in a kernel."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr

from tpusim.importers.jaxpr.refusals import unsupported
from tpusim.importers.jaxpr.translator import Traits, Translator, rules
from tpusim.importers.jaxpr.values import JaxValue, Key, is_empty, zeros
from tpusim.ir import ops
from tpusim.ir.builder import active, emit
from tpusim.trace import control_flow, hlo
from tpusim.trace.data_movement import expand_dims, getitem, reshape
from tpusim.trace.numpy.arithmetic import where
from tpusim.trace.promotion import as_array
from tpusim.trace.tracer import Array, ArrayLike, DuckArray

# What a branch returns or a loop carries. The IR has no empty arrays, so each of those is `None`.
Carry = list[JaxValue | None]


def _to_carry(values: Sequence[JaxValue]) -> Carry:
    return [None if is_empty(x) else x for x in values]


def _from_carry(carry: Carry, avals: Sequence[ShapedArray]) -> list[JaxValue]:
    return [zeros(aval) if x is None else x for x, aval in zip(carry, avals, strict=True)]


def _map_arrays(function: Callable[..., DuckArray], *values: Any) -> Any:
    """Apply a function of arrays to carried values: to each word of keys, and not to `None`."""
    if values[0] is None:
        return None
    return Key(*map(function, *values)) if isinstance(values[0], Key) else function(*values)


def cond(
    index: Array,
    *operands: JaxValue,
    branches: Sequence[ClosedJaxpr],
    translator: Translator,
    **_: object,
) -> object:
    def up_to(number: int) -> object:
        def taken() -> Carry:
            return _to_carry(translator.run(branches[number], operands))

        if not number:
            return taken()
        return control_flow.cond(index >= number, taken, partial(up_to, number - 1))

    return up_to(len(branches) - 1)


def while_loop(
    *operands: JaxValue,
    cond_jaxpr: ClosedJaxpr,
    cond_nconsts: int,
    body_jaxpr: ClosedJaxpr,
    body_nconsts: int,
    translator: Translator,
    **_: object,
) -> object:
    nconsts, avals = cond_nconsts + body_nconsts, body_jaxpr.out_avals

    def predicate(carry: Carry) -> Array:
        arguments = [*operands[:cond_nconsts], *_from_carry(carry, avals)]
        return as_array(translator.run(cond_jaxpr, arguments)[0])

    def step(carry: Carry) -> Carry:
        arguments = [*operands[cond_nconsts:nconsts], *_from_carry(carry, avals)]
        new = _to_carry(translator.run(body_jaxpr, arguments))
        if not cond_jaxpr.out_avals[0].ndim:
            return new
        # Under `vmap` the loop runs until all are done, and those that are done keep their state.
        choose = partial(_where_leading, predicate(carry))
        return [_map_arrays(choose, *pair) for pair in zip(new, carry, strict=True)]

    return control_flow.while_loop(
        lambda c: predicate(c).any(), step, _to_carry(operands[nconsts:])
    )


def _where_leading(chosen: Array, x: Array, y: Array) -> Array:
    return where(reshape(chosen, chosen.shape + (1,) * (x.ndim - chosen.ndim)), x, y)


def scan(
    *operands: JaxValue,
    jaxpr: ClosedJaxpr,
    num_consts: int,
    num_carry: int,
    length: int,
    reverse: bool,
    unroll: int,
    translator: Translator,
    **_: object,
) -> Carry:
    carried, stacked = jaxpr.out_avals[:num_carry], jaxpr.out_avals[num_carry:]
    sliced = jaxpr.in_avals[num_consts + num_carry :]
    initial = _to_carry(operands[num_consts : num_consts + num_carry])
    inputs = _to_carry(operands[num_consts + num_carry :])

    def step(index: Array | int, carry: Carry) -> tuple[Carry, Carry]:
        rows = _from_carry([_map_arrays(partial(_row, index), x) for x in inputs], sliced)
        arguments = [*operands[:num_consts], *_from_carry(carry, carried), *rows]
        results = _to_carry(translator.run(jaxpr, arguments))
        return results[:num_carry], results[num_carry:]

    def iteration(count: Array | int, state: tuple[Carry, Carry]) -> tuple[Carry, Carry]:
        index = length - 1 - count if reverse else count
        carry, rows = step(index, state[0])
        put = partial(_with_row, index)
        return carry, [_map_arrays(put, *pair) for pair in zip(state[1], rows, strict=True)]

    if not length:
        return [*initial, *[None] * len(stacked)]
    if not unroll or unroll >= length:
        steps: list[Carry] = [[]] * length
        for index in range(length)[:: -1 if reverse else 1]:
            initial, steps[index] = step(index, initial)
        columns = zip(*steps, strict=True)
        return [*initial, *(_map_arrays(lambda *rows: np.stack(rows), *rows) for rows in columns)]
    if active().in_kernel and (inputs or stacked):
        raise unsupported("a scan over arrays in a Pallas kernel", "index refs, or unroll it fully")
    outputs = _to_carry([zeros(aval.update(shape=(length, *aval.shape))) for aval in stacked])
    outputs = [_map_arrays(_uninitialised, x) for x in outputs]
    carry, outputs = control_flow.fori_loop(0, length, iteration, (initial, outputs), unroll=unroll)
    return [*carry, *outputs]


def _uninitialised(like: Array) -> Array:
    return Array(emit(ops.Empty(type=like.type, filled=1)))


def _row(index: Array | int, x: Array) -> Array:
    if isinstance(index, int):
        return getitem(x, index)
    starts: list[ArrayLike] = [index, *[0] * (x.ndim - 1)]
    return reshape(hlo.dynamic_slice(x, starts, (1, *x.shape[1:])), x.shape[1:])


def _with_row(index: Array | int, x: Array, row: Array) -> Array:
    return hlo.dynamic_update_slice(x, expand_dims(row, 0), [index, *[0] * row.ndim])


def platform_index(platforms: Sequence[Sequence[str] | None], **_: object) -> int:
    """The branch of `lax.platform_dependent` that a TPU takes. In a kernel, its name is mosaic."""
    for platform in ("mosaic", "tpu") if active().in_kernel else ("tpu",):
        for number, names in enumerate(platforms):
            if names is None or platform in names:
                return number
    raise unsupported(f"code for the platforms {platforms} alone", "give it a branch for tpu")


def custom_linear_solve(
    *operands: JaxValue, const_lengths: Any, jaxprs: Any, translator: Translator, **_: object
) -> list[JaxValue]:
    """Its constants are those of matvec, vecmat, solve and transpose_solve, in that order."""
    first = const_lengths.matvec + const_lengths.vecmat
    constants = operands[first : first + const_lengths.solve]
    return translator.run(jaxprs.solve, [*constants, *operands[sum(const_lengths) :]])


RULES = rules(
    Traits.NONE,
    cond,
    scan,
    platform_index,
    custom_linear_solve,
    **{"while": while_loop},
    **dict.fromkeys(
        ("remat2", "composite", "xla_metadata_call"),
        lambda *operands, jaxpr, translator, **_: translator.run(jaxpr, operands),
    ),
    **dict.fromkeys(
        (
            "call",
            "closed_call",
            "eval_jaxpr",
            "program_order",
            "custom_jvp_call",
            "custom_vjp_call",
        ),
        lambda *operands, call_jaxpr, translator, **_: translator.run(call_jaxpr, operands),
    ),
    custom_vmap_call=lambda *operands, call, translator, **_: translator.run(call, operands),
)
