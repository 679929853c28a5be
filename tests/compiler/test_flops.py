"""Useful FLOPs leave out the zeros that gradients and transposed convolutions insert."""

import itertools

import numpy as np
import pytest

import tpusim
from tpusim import Shape, nn
from tpusim.compiler.graph.flops import useful_flops
from tpusim.runtime.options import check_options
from tpusim.trace.arguments import flat_program
from tpusim.trace.graph_tracer import trace

jax = pytest.importorskip("jax")
LAYOUTS = {3: ("NWC", "WIO", "NWC"), 4: ("NHWC", "HWIO", "NHWC")}


def convolution(**options):
    def forward(x, w):
        return jax.lax.conv_general_dilated(x, w, dimension_numbers=LAYOUTS[x.ndim], **options)

    return forward


def with_gradients(forward):
    def both_ways(x, w, dy):
        y, backward = jax.vjp(forward, x, w)
        return y, *backward(dy)

    return both_ways


def operands(forward, *shapes):
    x, w = (jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes)
    return x, w, jax.eval_shape(forward, x, w)


def counted(function, *arguments):
    """Each convolution's count, from the traced graph alone."""
    shapes = tuple(Shape(x.shape, x.dtype) for x in arguments)
    region, _ = trace(*flat_program(tpusim.from_jax(function), shapes), check_options().target)
    return [useful_flops(op) for op in region.walk() if op.opcode == "convolution"]


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
def test_each_gradient_counts_what_the_forward_pass_does(padding):
    for size, taps, stride, gap in itertools.product([12, 13], [1, 3, 4], [1, 2, 3], [1, 2]):
        forward = convolution(window_strides=[stride], padding=padding, rhs_dilation=[gap])
        x, w, dy = operands(forward, (2, size, 3), (taps, 3, 5))
        found = counted(with_gradients(forward), x, w, dy)
        usual = 2 * dy.size * taps * 3
        if padding == "VALID" or size % stride == 0:
            assert found == [usual] * 3, (size, taps, stride, gap)
        else:  # a gradient may leave out taps that the forward pass spends on padding
            real = 2 * forward(np.ones(x.shape, "f"), np.ones(w.shape, "f")).sum()
            assert real <= min(found) <= max(found) == usual, (size, taps, stride, gap)


@pytest.mark.parametrize(
    ("size", "taps", "spread", "gap"),
    [(9, 3, 2, 1), (9, 4, 2, 1), (9, 2, 3, 1), (9, 3, 2, 2)]
    + [(size, taps, 1, 1) for size, taps in [(8, 5), (8, 3), (1, 4), (2, 4)]],
)
def test_a_transposed_convolution_counts_each_tap_at_each_pixel(size, taps, spread, gap):
    full = [((taps - 1) * gap,) * 2]
    forward = convolution(
        window_strides=[1], padding=full, lhs_dilation=[spread], rhs_dilation=[gap]
    )
    x, w, dy = operands(forward, (2, size, 3), (taps, 3, 5))
    found = counted(with_gradients(forward), x, w, dy)
    assert found == [2 * x.size * taps * 5] * 3


def test_a_stride_that_meets_every_other_tap_of_spread_pixels():
    forward = convolution(window_strides=[2], padding=[(3, 3)], lhs_dilation=[2])
    x, w, _ = operands(forward, (1, 9, 1), (4, 1, 1))
    real_products = forward(np.ones(x.shape, "f"), np.ones(w.shape, "f")).sum()
    assert counted(forward, x, w) == [2 * real_products]


@pytest.mark.parametrize("groups", [1, 2])
def test_a_run_reports_them_from_jax_stablehlo_and_graph_text(groups, tmp_path):
    forward = convolution(window_strides=[2, 2], padding="SAME", feature_group_count=groups)
    x, w, dy = arguments = operands(forward, (2, 8, 8, 8), (3, 3, 8 // groups, 8))
    shapes, backward = [Shape(x.shape, x.dtype) for x in arguments], with_gradients(forward)
    (tmp_path / "dx.mlir").write_text(jax.jit(backward).lower(x, w, dy).as_text())
    (tmp_path / "dx.graph").write_text(tpusim.compile(tpusim.from_jax(backward), *shapes).graph)
    expected = 3 * 2 * dy.size * 9 * 8 // groups
    for program in (tpusim.from_jax(backward), *map(tpusim.load, tmp_path.iterdir())):
        result = tpusim.run(program, *shapes)
        assert result.flops == sum(op.flops for op in result.ops) == expected
        peak = result.seconds * result.chip.peak_flops()
        assert result.utilization == pytest.approx(expected / peak)


def test_the_count_changes_no_value():
    forward = convolution(window_strides=[1], padding=[(2, 2)], lhs_dilation=[2])
    x, w = (np.random.default_rng(0).normal(size=s).astype("f") for s in [(1, 9, 4), (3, 4, 4)])
    assert tpusim.validate(tpusim.from_jax(forward), x, w, precision="highest").ok


def test_padding_counts_only_while_it_keeps_the_size():
    x, w = Shape((1, 8, 4), "f32"), Shape((3, 4, 4), "f32")
    same, full = (tpusim.run(lambda x, w, p=p: nn.conv(x, w, padding=p), x, w) for p in (1, 2))
    assert same.flops == full.flops == 2 * 8 * 3 * 4 * 4


def test_graph_text_keeps_the_extra_passes_of_a_dot_out_of_the_count(tmp_path):
    program = tpusim.from_jax(lambda a, b: jax.numpy.dot(a, b, precision="highest"))
    a = Shape((128, 128), "f32")
    (tmp_path / "dot.graph").write_text(text := tpusim.compile(program, a, a).graph)
    loaded = tpusim.load(tmp_path / "dot.graph")
    assert tpusim.run(loaded, a, a).flops == tpusim.run(program, a, a).flops == 2 * 128**3
    assert tpusim.compile(loaded, a, a).graph.count("low_pass=1") == text.count("low_pass=1") == 5
