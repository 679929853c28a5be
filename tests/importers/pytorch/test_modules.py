"""A module runs as its user passes it, and what cannot run is named."""

import dataclasses
import gc
import pickle
import weakref
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import tpusim
from tpusim import Shape
from tpusim.compiler import driver

X = np.linspace(-1, 1, 4 * 16, dtype=np.float32).reshape(4, 16)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down, self.gain = nn.Linear(width, 32), nn.Linear(32, width), 1.0

    def forward(self, x):
        hidden = self.up(x).relu()
        return x + self.down(hidden) * self.gain


class Net(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.layers = nn.ModuleList([Block(width), Block(width)])

    def forward(self, x, mask=None, scale=1):
        for layer in self.layers:
            x = layer(x)
        return {"y": x * scale if mask is None else x * mask, "n": 2}


@pytest.fixture
def net():
    torch.manual_seed(0)
    return Net().eval()


def exact(program, *args):
    return tpusim.run(program, *args, precision="highest").output


def assert_matches(program, net):
    wanted = net(torch.tensor(X))["y"].detach()
    np.testing.assert_allclose(exact(program, X)["y"], wanted, atol=1e-5)


def test_arrays_tensors_and_shapes_are_arguments(net):
    program = tpusim.from_torch(net)
    assert_matches(program, net)
    results = [tpusim.run(program, x) for x in (X, torch.tensor(X, requires_grad=True), X.tolist())]
    assert all(np.array_equal(x.output["y"], results[0].output["y"]) for x in results)
    assert results[0].output["n"] == 2
    for shape in (Shape(X.shape, "f32"), torch.empty(X.shape, device="meta")):
        timed = tpusim.run(program, shape)
        assert (timed.output, timed.cycles) == (None, results[0].cycles)


def test_keywords_numbers_and_a_tokenizers_dict(net):
    program, mask = tpusim.from_torch(net), (X > 0).astype(np.float32)
    plain = exact(program, X)["y"]
    np.testing.assert_array_equal(exact(program, X, None, 2)["y"], 2 * plain)
    np.testing.assert_array_equal(exact(partial(program, scale=4), X)["y"], 4 * plain)
    np.testing.assert_array_equal(exact(program, {"mask": mask, "x": X})["y"], plain * mask)
    captured = partial(program, mask=torch.tensor(mask))
    np.testing.assert_array_equal(exact(captured, X)["y"], plain * mask)


@dataclasses.dataclass(slots=True)
class State:
    total: torch.Tensor
    steps: int


def test_objects_that_hold_tensors_go_in_and_come_out():
    def step(state, x):
        state.total += x
        state.steps += 1
        return state

    program, start = tpusim.from_torch(step), State(torch.ones(4, 16), 0)
    state = exact(program, exact(program, start, X), X)
    assert (type(state), state.steps, start.steps) == (State, 2, 0)
    np.testing.assert_allclose(state.total, 1 + X + X, rtol=1e-6)
    assert (start.total == 1).all()


def test_ops_have_their_modules_paths_and_the_users_lines(net):
    first = Block.forward.__code__.co_firstlineno
    for fn in (net, lambda x: net(x)["y"], net.forward):
        ops = [op for op in tpusim.run(tpusim.from_torch(fn), X).ops if op.flops]
        assert [(op.scope, op.source) for op in ops] == [
            (f"layers.{layer}.{name}", f"test_modules.py:{first + line}")
            for layer in (0, 1)
            for line, name in ((1, "up"), (2, "down"))
        ]


def test_a_later_run_sees_changes_and_compiles_only_for_new_code(net, monkeypatch):
    program, lowerings, lower = tpusim.from_torch(net), [], driver.lower_graph
    monkeypatch.setattr(driver, "lower_graph", lambda *x: lowerings.append(x) or lower(*x))
    assert_matches(program, net)
    net.layers[0].up.weight.data.mul_(2)
    assert_matches(program, net)
    assert len(lowerings) == 1
    net.layers[0].up.weight.data = torch.ones(32, 16)
    assert_matches(program, net)
    net.layers[1].gain = 3.0
    assert_matches(program, net)
    net.layers[1].down = nn.Linear(32, 16)
    assert_matches(program, net)
    net.layers[0].register_forward_hook(lambda module, args, output: -output)
    assert_matches(program, net)


class Settings(nn.Module):
    def __init__(self):
        super().__init__()
        self.cfg, self.flags = SimpleNamespace(text=SimpleNamespace(scale=1.0)), {"negate"}
        self.steps, self.gain = [nn.LeakyReLU(0.1)], torch.tensor(1.0)

    def forward(self, x):
        y = self.steps[0](x) * self.cfg.text.scale * self.gain.item()
        return -y if "negate" in self.flags else y


def test_a_later_run_sees_changes_to_what_a_module_holds():
    program = tpusim.from_torch(model := Settings())
    for change in (
        lambda: None,
        lambda: setattr(model.cfg.text, "scale", 3.0),
        model.flags.clear,
        lambda: setattr(model.steps[0], "negative_slope", 0.5),
        lambda: model.gain.mul_(2),
    ):
        change()
        np.testing.assert_allclose(exact(program, X), model(torch.tensor(X)), rtol=1e-6)


def test_a_later_run_sees_a_functions_variables():
    scale, bias = 2.0, torch.zeros(16)
    program = tpusim.from_torch(lambda x: x * scale + bias)
    np.testing.assert_array_equal(exact(program, X), 2 * X)
    scale, bias = 4.0, torch.ones(16)
    np.testing.assert_array_equal(exact(program, X), 4 * X + 1)


def test_weights_stay_in_hbm_after_their_last_use():
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(1024, n, False) for n in (1024, 1024, 1024, 8192)))
    compiled = tpusim.compile(tpusim.from_torch(model), Shape((1024, 1024), "f32"))
    assert compiled.memory["HBM"] >= 4 * 1024 * (3 * 1024 + 8192 + 1024 + 8192)


def test_pytorchs_transformer_takes_a_causal_mask_and_padding():
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    program = tpusim.from_torch(nn.TransformerEncoder(layer, 1).eval())
    causal, padding = torch.ones(4, 4, dtype=bool).triu(1), torch.tensor([[0, 0, 0, 1]]).bool()
    for masks in ((causal,), (None, padding)):
        wanted = program(X[None], *masks)
        np.testing.assert_allclose(exact(program, X[None], *masks), wanted, atol=1e-5)


def test_a_dict_that_is_no_set_of_keywords_is_an_argument():
    found = exact(tpusim.from_torch(lambda x: x["x"] * x["mask"]), {"x": X, "mask": X})
    np.testing.assert_array_equal(found, X * X)


def test_nothing_keeps_a_model_alive():
    net = Net()
    tpusim.run(tpusim.from_torch(net), X)
    alive = weakref.ref(net.layers[0].up.weight)
    del net
    gc.collect()
    assert alive() is None


def test_a_model_on_the_meta_device_is_timed(net):
    with torch.device("meta"):
        empty = tpusim.from_torch(Net().eval())
    result = tpusim.run(empty, X)
    assert (result.output, result.cycles) == (None, tpusim.run(tpusim.from_torch(net), X).cycles)
    for call in (partial(empty, X), partial(tpusim.validate, empty, X)):
        with pytest.raises(tpusim.Error, match="no values"):
            call()


def test_tied_weights_are_stored_once():
    def hbm_bytes(is_tied):
        model = nn.Sequential(nn.Linear(256, 256, False), nn.Linear(256, 256, False))
        model[1].weight = model[0 if is_tied else 1].weight
        return tpusim.compile(tpusim.from_torch(model), Shape((8, 256), "f32")).memory["HBM"]

    assert hbm_bytes(True) < 2 * 4 * 256 * 256 <= hbm_bytes(False)


def test_it_takes_the_same_road_as_any_program(net, tmp_path):
    program = tpusim.from_torch(net)
    fast, stepped = (tpusim.run(program, X, engine=x) for x in ("fast", "stepped"))
    assert fast.cycles == stepped.cycles
    np.testing.assert_array_equal(fast.output["y"], stepped.output["y"])
    assert fast.to_dict()["name"] == "Net"
    assert tpusim.validate(program, X).ok
    (tmp_path / "net.graph").write_text(tpusim.compile(program, X).graph)
    loaded = tpusim.run(tpusim.load(tmp_path / "net.graph"), X, fuse="xla")
    np.testing.assert_array_equal(loaded.output, fast.output["y"])
    inside = tpusim.run(lambda x: program(x)["y"].argmax(-1), X)
    np.testing.assert_array_equal(inside.output, fast.output["y"].argmax(-1))
    assert_matches(pickle.loads(pickle.dumps(program)), net)


def test_every_unsupported_operator_is_named_with_its_modules():
    class Spectrum(nn.Module):
        def forward(self, x):
            return torch.fft.rfft2(x, (4, 30)).real

    class Inverse(nn.Module):
        def forward(self, x):
            return torch.linalg.pinv(x).T + x[x > 0].sum()

    model = nn.Sequential(Spectrum(), nn.Sequential(nn.ReLU(), Inverse()), Spectrum())
    with pytest.raises(tpusim.Error) as caught:
        tpusim.run(tpusim.from_torch(model), X)
    lines = str(caught.value).splitlines()
    (fourier,), (inverse,) = ([x for x in lines if name in x] for name in ("fft", "pinv"))
    assert " in 0 (test_modules.py:" in fourier
    assert ", 2 (test_modules.py:" in fourier
    assert " in 1.1 (" in inverse
    assert any("size depends on values" in line for line in lines)


def branching(x):
    return x if x.sum() > 0 else -x


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: branching, r"test_modules.py:\d+: .* use torch.where or torch.cond"),
        (lambda: nn.Linear(3, 3), "torch.export cannot trace"),
        (lambda: nn.LazyLinear(4), "call it once"),
        (lambda: Net, "is a class"),
        (lambda: Net().state_dict(), "state_dict"),
        (lambda: "model.pt", "pickles"),
        (lambda: 3, "takes a module or a function"),
    ],
)
def test_what_cannot_run_says_why(make, cause, capfd):
    with pytest.raises(tpusim.Error, match=cause):
        tpusim.run(tpusim.from_torch(make()), X)
    assert not capfd.readouterr().err


@pytest.mark.parametrize(
    ("make", "given", "words"),
    [
        (lambda: nn.Embedding(10, 8), [[1, 10]], "out of bounds"),
        (lambda: nn.EmbeddingBag(10, 8), [[1, 10]], "out of bounds"),
        (lambda: lambda ids: ids * 1000003 % 100, [[70000]], "may wrap"),
        (lambda: nn.BatchNorm1d(16), X, "writes to running_mean"),
    ],
)
def test_what_may_differ_from_pytorch_draws_a_warning(make, given, words):
    with pytest.warns(UserWarning, match=words):
        tpusim.run(tpusim.from_torch(make()), np.array(given))
