"""Draws whole Python programs that alias, view, loop over and change their arrays.

A program is source text. Each statement is tried in NumPy as it is drawn, so that the next can suit
the shapes so far. The numbers are small and whole, so every result is exact.
"""

import textwrap

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

from tpusim import nn

# {a} and {b} are arrays, {i} an index of {a}, {p} an order of its axes, {s} a shape of its size and
# {x} one of its axes.
VIEWS = """
{a} ; {a}[{i}] ; {a}[{i}] ; {a}.T ; {a}.transpose({p}) ; {a}.reshape({s}) ; {a}.reshape(-1)
{a}.ravel() ; np.flip({a}, {x}) ; {a}.swapaxes(0, {x}) ; np.expand_dims({a}, {x}) ; {a}.view()
{a}.reshape({s}, order='F') ; {a}.astype({a}.dtype, copy=False) ; np.moveaxis({a}, {x}, 0)
np.split({a}, {a}.shape[{x}], {x})[-1] ; np.broadcast_to({a}, (2, *{a}.shape))
"""
GRAPH_VIEWS = "{a}[k] ; np.einsum('...i->i...', {a}) ; np.atleast_2d({a}) ; np.diagonal({a})"
COPIES = """
{a}.copy() ; np.copy({a}) ; {a}.flatten() ; {a} + 1 ; -{a} ; {a}.astype({a}.dtype) ; {a} - {b}
np.clip({a}, None, None) ; np.where({a} > 0, {a}, 2) ; {a}.max({x}) ; np.zeros_like({a})
np.concatenate([{a}], {x}) ; np.stack([{a}, {a}], {x}) ; np.roll({a}, 1, {x}) ; {a}.astype('i4')
"""
GRAPH_COPIES = (
    "{a}[[0, -1]] ; {a}[..., [-1, 0]] ; np.sort({a}, {x}) ; np.cumsum({a}, {x}, {a}.dtype)"
)
WRITES = """
{a} += 1 ; {a} *= -1 ; {a} -= {b} ; {a}[{i}] = 7 ; {a}[{i}] += 2 ; {a}[{i}] = {b}.max()
{a}[...] = np.flip({a}) ; {a} += np.flip({a}, {x}) ; {a}[{a} > 2] = -3 ; bump({a}) ; {a}.fill(4)
np.negative({a}, out={a}) ; np.maximum({a}, 1, out={a}) ; np.copyto({a}, {b}.min())
for w in ({a}, {b}): w -= 1 ; for row in {a}: row += 3
"""
GRAPH_WRITES = (
    "{a}[k] = 5 ; {a}[k] -= 1 ; {a}[[0]] += 1 ; np.add.at({a}, [0, 0], 1) ; {a}.sort({x})"
)
BLOCKS = [
    "for _ in range(2):\n{body}",
    "def side():\n{nonlocals}{body}\ncontrol.cond(k > 0, side, lambda: None)",
    "def side():\n{nonlocals}{body}\ncontrol.cond(k > 0, lambda: None, side)",
    "def turn(i, _):\n{nonlocals}{body}\ncontrol.fori_loop(0, k + 1, turn, None)",
]


def bump(h):
    h += 2


def function_of(source, control=nn):
    scope = {"np": np, "control": control, "bump": bump}
    exec(source, scope)
    return scope["program"]


def inputs_of(shapes):
    rng = np.random.default_rng(0)
    return [*(rng.integers(-4, 5, shape).astype(np.float32) for shape in shapes), np.int32(1)]


def _forms(*texts):
    return [form for text in texts for form in text.strip().replace("\n", " ; ").split(" ; ")]


def _source(lines, names):
    body = textwrap.indent("\n".join([*lines, f"return [{', '.join(names)}]"]), "    ")
    return f"def program(v0, v1, k):\n{body}"


@st.composite
def _filled(draw, forms, arrays):
    names = [name for name, x in arrays.items() if np.ndim(x)]
    a, b = (draw(st.sampled_from(names[::-1])) for _ in "ab")
    shape, form = arrays[a].shape, draw(st.sampled_from(forms))
    fields = {"a": a, "b": b}
    if "{i}" in form:
        fields["i"] = draw(npst.basic_indices(shape, allow_newaxis=True))
    if "{p}" in form:
        fields["p"] = draw(st.permutations(range(len(shape))))
    if "{s}" in form:
        size = arrays[a].size
        fields["s"] = draw(st.sampled_from([n for n in range(1, size + 1) if size % n == 0])), -1
    if "{x}" in form:
        fields["x"] = draw(st.integers(0, len(shape) - 1))
    return form.format(**fields), a


@st.composite
def programs(draw, in_kernel=False):
    """The source of `program(v0, v1, k)`, which returns all its arrays, and the shapes of two."""
    shapes = [draw(npst.array_shapes(min_dims=2, max_dims=3, min_side=2, max_side=4)) for _ in "ab"]
    extra = [] if in_kernel else [GRAPH_VIEWS, GRAPH_COPIES]
    makers = _forms(VIEWS, VIEWS, COPIES, *extra)
    writes = _forms(WRITES, *[GRAPH_WRITES] * (not in_kernel))
    lines, arrays = [], dict(zip(("v0", "v1"), inputs_of(shapes), strict=False))
    for _ in range(draw(st.integers(4, 14))):
        names, kind = list(arrays), draw(st.sampled_from("mmmmwwb"))
        line, target = draw(_filled(makers if kind == "m" else writes, arrays))
        if kind == "m":
            names.append(f"v{len(names)}")
            line = f"{names[-1]} = {line}"
        statement = line
        if kind == "b":
            body, nonlocals = textwrap.indent(line, "    "), f"    nonlocal {target}\n"
            line = draw(st.sampled_from(BLOCKS)).format(body=body, nonlocals=nonlocals)
        try:
            function_of(_source([*lines, statement], names))(*inputs_of(shapes))  # in a dead branch
            found = function_of(_source([*lines, line], names))(*inputs_of(shapes))
        except (ValueError, TypeError, IndexError):
            continue
        if all(0 < np.size(x) <= 512 and np.ndim(x) <= 5 and abs(x).max() < 2**20 for x in found):
            lines, arrays = [*lines, line], dict(zip(names, found, strict=True))
    return _source(lines, list(arrays)), shapes
