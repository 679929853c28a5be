"""The roll-up by module, on rows that are written here and on real runs."""

from functools import partial, wraps

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tpusim
from tpusim import Shape, kernels
from tpusim import lang as tl
from tpusim.profiler.modules import FIGURES, costliest_layers, folded_ops, module_tree, parts_of
from tpusim.profiler.op_rows import op_label
from tpusim.profiler.titles import title_of

X, W = Shape((16, 128), "bf16"), Shape((128, 128), "bf16")


def row(scope, flops=0, cycles=10, result="f32[8,8]", source="m.py:1"):
    name = "dot_general" if flops else "add"
    figures = {"calls": 1, "cycles": cycles, "flops": flops, "hbm_bytes": 2}
    return dict(name=name, members=[name], scope=scope, source=source, results=[result], **figures)


def layers(rows):
    return {layer["name"]: layer["count"] for layer in costliest_layers(rows)}


@pytest.mark.parametrize(
    ("pattern", "folded"),
    [
        ("encoder.layer.{}.attention", "encoder.layer.*.attention"),
        ("Model/Block_{}/Dense_0", "Model/Block_*/Dense_0"),
        ("h.{}", "h.*"),
        ("{}.fc1", "*.fc1"),
        ("layers[{}]/mlp", "layers[*]/mlp"),
        ("block_{0}/attn_{0}", "block_*/attn_*"),
    ],
)
def test_repeated_layers_fold(pattern, folded):
    assert layers([row(pattern.format(n), 64) for n in range(12)]) == {folded: 12}


def test_layers_that_do_other_work_stay_apart():
    stage = [row("layer3.0.down", 8), *(row(f"layer3.{n}.conv", 64) for n in range(6))]
    assert layers(stage) == {"layer3.0.down": 1, "layer3.0.conv": 1, "layer3.[1-5].conv": 5}
    mlp = [row("fc1", 64, result="f32[8,32]"), row("fc2", 64)]
    assert layers(mlp) == {"fc1": 1, "fc2": 1}
    mixed = [row(f"h.{n}", 64 << n % 2) for n in range(12)]
    assert layers(mixed) == {"h.[0,2,~,10]": 6, "h.[1,3,~,11]": 6}


def test_a_layer_folds_though_its_small_ops_fused_otherwise():
    rows = [row("h.0.norm"), *(row(f"h.{n}.{part}", 64) for n in range(3) for part in "qk")]
    assert layers(rows) == {"h.*.norm": 1, "h.*.q": 3, "h.*.k": 3}


def test_the_tree_includes_inner_modules_and_ends_with_lines():
    rows = [
        row("", source="m.py:9"),
        *(row(f"enc.h.{n}{x}", 4) for n in (0, 1) for x in ("", ".q")),
    ]
    encoder, line = module_tree(rows)
    (layer,) = encoder["children"]
    (query,) = layer["children"]
    assert [
        (x["name"], x["scope"], x["count"], x["cycles"]) for x in (encoder, layer, query, line)
    ] == [
        ("enc", "enc", 1, 40),
        ("h.*", "enc.h.*", 2, 40),
        ("q", "enc.h.*.q", 2, 20),
        ("m.py:9", "", 1, 10),
    ]


@given(st.lists(st.tuples(st.text("ab01./[", max_size=8), st.integers(0, 2), st.integers(0, 99))))
def test_every_view_sums_to_the_run(drawn):
    rows = [row(*each) for each in drawn]
    assert all("".join(parts_of(x["scope"])) == x["scope"] for x in rows)
    for view in (module_tree, costliest_layers, folded_ops):
        for figure in FIGURES:
            assert sum(x[figure] for x in view(rows)) == sum(x[figure] for x in rows)


def stack(x, *weights):
    for number, w in enumerate(weights):
        with tl.named_scope(f"layer_{number}"):
            x = np.tanh(x @ w).astype(w.dtype)
    return x


def test_a_run_has_its_name_its_scopes_and_its_modules():
    result = tpusim.run(stack, X, W, W, W)
    run = result.to_dict()
    assert [op.scope for op in result.ops] == ["layer_0", "layer_1", "layer_2"]
    assert (run["name"], run["ops"][1]["label"]) == ("stack", "layer_1: dot_general+tanh")
    assert [kernel["op"] for kernel in run["kernels"]] == [0, 1, 2]
    (module,) = run["modules"]
    assert (module["name"], module["count"], module["cycles"]) == ("layer_*", 3, result.cycles)
    (op,) = folded_ops(run["ops"])
    assert (op["label"], op["count"], op["ops"]) == ("layer_*: dot_general+tanh", 3, [0, 1, 2])


def test_an_op_in_no_scope_is_named_by_its_line():
    assert op_label(row("")) == "add (m.py:1)"


class Net:
    def __call__(self, x): ...
    def apply(self, x): ...
    def encode(self, x): ...


def wrapper(fn, name=None):
    wrapped = wraps(fn, updated=())(lambda *args: fn(*args))
    if name:
        wrapped.__name__ = name
    return wrapped


@pytest.mark.parametrize(
    ("program", "title"),
    [
        (partial(kernels.matmul, bm=128), "matmul"),
        (wrapper(partial(wrapper(stack))), "stack"),
        (wrapper(Net()), "Net"),
        (wrapper(Net().apply), "Net"),
        (Net().encode, "Net.encode"),
        (partial(wrapper(Net(), "org/model")), "org/model"),
        (np.tanh, "tanh"),
    ],
)
def test_titles(program, title):
    assert title_of(program) == title


def test_the_title_survives_trees_of_arguments():
    def pair(both):
        return both["x"] @ both["w"]

    assert tpusim.run(pair, {"x": X, "w": W}).to_dict()["name"] == "pair"
    assert title_of(lambda: 0).startswith("lambda (test_modules.py:")
