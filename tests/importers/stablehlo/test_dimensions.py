"""Operations with dimension numbers, on random ones, against the reference interpreter.

The values are small whole numbers, so the order of a sum cannot matter.
"""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from jax import lax

from tests.importers.jax_reference import run_by_jax

randomly = settings(max_examples=15)
generators = st.integers(0, 2**32).map(np.random.default_rng)

ELEMENTS = {"f32": np.float32, "i32": np.int32, "i8": np.int8}
elements = st.sampled_from(list(ELEMENTS))


def numbers(rng, shape, element="f32", low=-4, high=5):
    return rng.integers(low, high, shape).astype(ELEMENTS[element])


def tensor(shape, element="f32"):
    return f"tensor<{''.join(f'{n}x' for n in shape)}{element}>"


def type_of(x):
    return tensor(x.shape, next(name for name, dtype in ELEMENTS.items() if x.dtype == dtype))


def listed(items):
    return str([int(item) for item in items])


def array(items):
    return f"array<i64{': ' * (len(items) > 0)}{listed(items)[1:-1]}>"


def pairs(padding):
    return f"dense<{padding.tolist() or ''}> : tensor<{len(padding)}x2xi64>"


def region(element, *lines, result=None):
    """Of the scalars %a and %b. The last line gives %r."""
    body = "\n".join(line.replace("$", f"tensor<{element}>") for line in lines)
    a, r = f"tensor<{element}>", f"tensor<{result or element}>"
    return f"{{^bb0(%a: {a}, %b: {a}):\n{body}\nstablehlo.return %r : {r}}}"


def program(op, arrays, attributes, result, *regions, constant=None):
    """`constant` is the text of a last operand."""
    types = list(map(type_of, arrays))
    names = [f"%x{i}" for i in range(len(arrays))]
    parameters = ", ".join(map("{}: {}".format, names, types))
    first = f"%c = stablehlo.constant {constant}" if constant else ""
    if constant:
        names, types = [*names, "%c"], [*types, constant.split(" : ")[1]]
    bodies = f"({', '.join(regions)})" if regions else ""
    return f"""func.func @main({parameters}) -> {result} {{
        {first}
        %y = "stablehlo.{op}"({", ".join(names)}) {bodies} {{{attributes}}}
            : ({", ".join(types)}) -> {result}
        return %y : {result}
    }}"""


def reducer(rng, element):
    """One that the machine has, with its identity or not, or one that it lacks."""
    choices = [("add", 0), ("add", 2), ("maximum", -128), ("minimum", 1), ("other", 1)]
    name, initial = choices[rng.integers(len(choices))]
    lines = [f"%r = stablehlo.{name} %a, %b : $"]
    if name == "other":
        lines = ["%m = stablehlo.abs %a : $", "%n = stablehlo.abs %b : $"]
        lines.append("%r = stablehlo.maximum %m, %n : $")
    return region(element, *lines), f"dense<{ELEMENTS[element](initial)}> : tensor<{element}>"


def random_window(rng, shape):
    """A window, its strides, padding and two dilations, and the shape that they leave."""
    window, strides, holes, gaps = rng.choice([1, 1, 2, 3], (4, len(shape)))
    padding = rng.choice([-1, 0, 0, 1, 3], (len(shape), 2))
    room = (np.array(shape, int) - 1) * holes + padding.sum(1) - (window - 1) * gaps
    assume((room >= 0).all())
    return window, strides, padding, holes, gaps, room // strides + 1


def random_indexing(rng):
    """An operand, indices, dimension numbers, the sizes of a slice, and the shape of the slices."""
    shape = rng.integers(1, 5, rng.integers(1, 4))
    roles = rng.choice(["window", "collapsed", "batch"], len(shape), p=[0.5, 0.3, 0.2])
    window, collapsed, batching = (
        np.flatnonzero(roles == r) for r in ("window", "collapsed", "batch")
    )
    sizes = np.where(roles == "window", rng.integers(1, shape + 1), 1)
    free = rng.permutation(np.flatnonzero(roles != "batch"))
    mapped = free[: rng.integers(min(1, len(free)), len(free) + 1)]
    assume(len(mapped))
    batch = [*shape[batching], *rng.integers(1, 4, rng.integers(3))]
    order = rng.permutation(len(batch))
    batch, places = [batch[i] for i in order], np.argsort(order)[: len(batching)]
    vector = int(rng.integers(len(batch) + 1))
    implicit = len(mapped) == 1 and vector == len(batch) and rng.random() < 0.7
    full = batch if implicit else [*batch[:vector], len(mapped), *batch[vector:]]
    offsets = np.sort(rng.permutation(len(batch) + len(window))[: len(window)])
    parts = iter(sizes[window]), iter(batch)
    slices = [next(parts[i not in offsets]) for i in range(len(batch) + len(window))]
    axes = offsets, collapsed, batching, places + (places >= vector), mapped
    indices = numbers(rng, full, "i32", -1, 4)
    return shape, indices, [*map(listed, axes), vector], sizes, slices


@randomly
@given(generators)
def test_gather(meets_the_specification, rng):
    shape, indices, axes, sizes, slices = random_indexing(rng)
    fields = (
        "offset_dims = {}, collapsed_slice_dims = {}, operand_batching_dims = {}, "
        "start_indices_batching_dims = {}, start_index_map = {}, index_vector_dim = {}"
    ).format(*axes)
    attributes = f"dimension_numbers = #stablehlo.gather<{fields}>, slice_sizes = {array(sizes)}"
    arrays = numbers(rng, shape, high=100), indices
    meets_the_specification(program("gather", arrays, attributes, tensor(slices)), *arrays)


@randomly
@given(generators, elements)
def test_scatter(meets_the_specification, rng, element):
    shape, indices, axes, _, slices = random_indexing(rng)
    fields = (
        "update_window_dims = {}, inserted_window_dims = {}, input_batching_dims = {}, "
        "scatter_indices_batching_dims = {}, scatter_dims_to_operand_dims = {}, "
        "index_vector_dim = {}"
    ).format(*axes)
    attributes = f"scatter_dimension_numbers = #stablehlo.scatter<{fields}>"
    arrays = numbers(rng, shape, element), indices, numbers(rng, slices, element)
    text = program("scatter", arrays, attributes, type_of(arrays[0]), reducer(rng, element)[0])
    meets_the_specification(text, *arrays)


@randomly
@given(generators, elements)
def test_convolution(runner, loaded, rng, element):
    """Against JAX, since the interpreter aborts on some of these."""
    space = rng.integers(2, 7, rng.integers(4))
    window, strides, padding, holes, gaps, places = random_window(rng, space)
    features, batches = rng.permutation([1, rng.integers(1, 4)])
    batch, inner, out = rng.integers(1, 3, 3) * [1, 1, features * batches]
    shapes, layouts = [], []
    for names, sizes in (
        ("bf", [batch * batches, inner * features, *space]),
        ("io", [inner, out, *window]),
        ("bf", [batch, out, *places]),
    ):
        order, labels = rng.permutation(len(sizes)), [*names, *map(str, range(len(space)))]
        shapes.append([sizes[i] for i in order])
        layouts.append(", ".join(labels[i] for i in order))
    flipped = rng.random(len(space)) < 0.3
    reversal = ", ".join(map(str, flipped)).lower()
    attributes = (
        "dimension_numbers = #stablehlo.conv<[{}]x[{}]->[{}]>, ".format(*layouts)
        + f"feature_group_count = {features}, batch_group_count = {batches}"
    )
    if len(space):
        attributes += (
            f", window_strides = {array(strides)}, padding = {pairs(padding)}, lhs_dilation = "
            f"{array(holes)}, rhs_dilation = {array(gaps)}, window_reversal = array<i1: {reversal}>"
        )
    arrays = [numbers(rng, shape, element) for shape in shapes[:2]]
    text = program("convolution", arrays, attributes, tensor(shapes[2], element))
    axes = [
        tuple(map(layout.split(", ").index, names + "012"[: len(space)]))
        for layout, names in zip(layouts, ("bf", "oi", "bf"), strict=True)
    ]
    numbered = lax.ConvDimensionNumbers(*axes)
    x, w = arrays[0], np.flip(arrays[1], np.array(numbered.rhs_spec[2:], int)[flipped])
    window = strides.tolist(), padding.tolist(), holes.tolist(), gaps.tolist()
    options = *window, numbered, int(features), int(batches)
    (expected,) = run_by_jax(lambda x, w: lax.conv_general_dilated(x, w, *options), x, w)
    np.testing.assert_array_equal(runner(loaded(text), *arrays)[0], expected, strict=True)


@randomly
@given(generators, elements)
def test_reduce_window(meets_the_specification, rng, element):
    x = numbers(rng, rng.integers(1, 7, rng.integers(1, 4)), element)
    window, strides, padding, holes, gaps, places = random_window(rng, x.shape)
    attributes = (
        f"window_dimensions = {array(window)}, window_strides = {array(strides)}, padding = "
        f"{pairs(padding)}, base_dilations = {array(holes)}, window_dilations = {array(gaps)}"
    )
    body, initial = reducer(rng, element)
    result = tensor(places, element)
    text = program("reduce_window", [x], attributes, result, body, constant=initial)
    meets_the_specification(text, x)


@randomly
@given(generators, elements)
def test_reduce(meets_the_specification, rng, element):
    x = numbers(rng, rng.integers(1, 7, rng.integers(4)), element)
    axes = rng.permutation(x.ndim)[: rng.integers(x.ndim + 1)]
    body, initial = reducer(rng, element)
    result = tensor(np.delete(x.shape, axes), element)
    text = program("reduce", [x], f"dimensions = {array(axes)}", result, body, constant=initial)
    meets_the_specification(text, x)


@randomly
@given(generators, st.sampled_from(["GE", "GT", "LE"]))
def test_select_and_scatter(meets_the_specification, rng, direction):
    x = numbers(rng, rng.integers(2, 7, rng.integers(1, 3)))
    window, strides = rng.integers(1, 4, (2, x.ndim))
    padding = rng.integers(0, window[:, None], (x.ndim, 2))
    assume(((room := x.shape + padding.sum(1) - window) >= 0).all())
    arrays = x, numbers(rng, room // strides + 1, low=1)
    attributes = (
        f"window_dimensions = {array(window)}, window_strides = {array(strides)}, "
        f"padding = {pairs(padding)}"
    )
    comparison = f"%r = stablehlo.compare {direction}, %a, %b : ($, $) -> tensor<i1>"
    bodies = (
        region("f32", comparison, result="i1"),
        region("f32", f"%r = stablehlo.{rng.choice(['add', 'maximum'])} %a, %b : $"),
    )
    zero = "dense<0.0> : tensor<f32>"
    text = program("select_and_scatter", arrays, attributes, type_of(x), *bodies, constant=zero)
    meets_the_specification(text, *arrays)


@randomly
@given(generators)
def test_pad(meets_the_specification, rng):
    x = numbers(rng, rng.integers(1, 5, rng.integers(1, 4)), low=1, high=99)
    (low, high), holes = rng.integers(-4, 5, (2, x.ndim)), rng.integers(0, 3, x.ndim)
    assume(((shape := x.shape + low + high + holes * np.subtract(x.shape, 1)) > 0).all())
    attributes = (
        f"edge_padding_low = {array(low)}, edge_padding_high = {array(high)}, "
        f"interior_padding = {array(holes)}"
    )
    fill = "dense<-1.0> : tensor<f32>"
    meets_the_specification(program("pad", [x], attributes, tensor(shape), constant=fill), x)


def test_an_integer_dot_whose_products_have_more_axes_than_an_array_may(meets_the_specification):
    rng = np.random.default_rng(0)
    arrays = [numbers(rng, shape, "i32") for shape in ([4, 2, 3, 3, 2], [4, 3, 2, 1, 1])]
    attributes = (
        "dot_dimension_numbers = #stablehlo.dot<lhs_batching_dimensions = [0], "
        "rhs_batching_dimensions = [0], lhs_contracting_dimensions = [3, 4], "
        "rhs_contracting_dimensions = [1, 2]>"
    )
    result = tensor([4, 2, 3, 1, 1], "i32")
    meets_the_specification(program("dot_general", arrays, attributes, result), *arrays)


@randomly
@given(generators, elements)
def test_dot_general(meets_the_specification, rng, element):
    batch, inner, *free = (list(rng.integers(1, 5, rng.integers(3))) for _ in range(4))
    arrays, fields = [], []
    for side, own in zip(("lhs", "rhs"), free, strict=True):
        sizes = batch + inner + own
        places = rng.permutation(len(sizes))
        places[len(batch + inner) :].sort()
        arrays.append(numbers(rng, [sizes[i] for i in np.argsort(places)], element))
        fields.append(f"{side}_batching_dimensions = {listed(places[: len(batch)])}")
        fields.append(
            f"{side}_contracting_dimensions = {listed(places[len(batch) :][: len(inner)])}"
        )
    attributes = f"dot_dimension_numbers = #stablehlo.dot<{', '.join(fields)}>"
    result = tensor(batch + free[0] + free[1], element)
    meets_the_specification(program("dot_general", arrays, attributes, result), *arrays)


@pytest.mark.parametrize("size", [1, 2, 7, 20])
def test_a_stable_sort_keeps_the_order_of_equals(meets_the_specification, size):
    rng = np.random.default_rng(size)
    keys, values = numbers(rng, (size, 3), high=0), numbers(rng, (size, 3), "i32", high=99)
    meets_the_specification(lambda *xs: lax.sort(xs, 0), keys, values)
