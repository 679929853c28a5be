"""StableHLO's collectives and shardings: as JAX exports them, and as they are written by hand."""

from functools import partial

import numpy as np
import pytest

import tpusim
from tests.graphs import evaluated
from tests.spmd import lockstep, transformer
from tests.spmd.jax_programs import MATMUL, PROGRAMS, W, X, assert_same, jax, names, numbers, on
from tpusim.spmd.partition_specs import spec_text

# Random keys need ui64.
EXPORTABLE = names("psum in groups", "axis_index", "partly manual", without=("keys", "placed keys"))


@pytest.fixture
def loaded(tmp_path):
    def load(content):
        path = tmp_path / "model.mlir"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return tpusim.load(path)

    return load


@pytest.fixture(params=["Shardy", "HLO"])
def form(request):
    jax.config.update("jax_use_shardy_partitioner", request.param == "Shardy")
    yield request.param
    jax.config.update("jax_use_shardy_partitioner", True)


@pytest.mark.parametrize("name", EXPORTABLE)
def test_what_jax_exports(name, form, loaded):
    fn, *args = PROGRAMS[name]
    if (name, form) == ("unreduced", "HLO"):
        pytest.skip("only Shardy can state an unreduced array")
    text = jax.jit(fn, keep_unused=True).lower(*args).as_text()
    jax.config.update("jax_use_shardy_partitioner", True)
    assert_same(lockstep.run(loaded(text), *map(np.asarray, args)), jax.jit(fn)(*args))


@pytest.mark.parametrize("part", ["serialize", "bytecode"])
@pytest.mark.slow
def test_an_artefact_of_jax_export(part, loaded):
    function = jax.jit(MATMUL, in_shardings=(on("x"), None), out_shardings=on("y"))
    exported = jax.export.export(function)(X, W)
    program = loaded(
        exported.serialize() if part == "serialize" else exported.mlir_module_serialized
    )
    assert_same(lockstep.run(program, X, W), X @ W)


@pytest.mark.slow
def test_a_module_gets_the_collectives_that_its_function_does(form, loaded):
    args = transformer.weights("data", "model"), transformer.tokens()
    program = loaded(jax.jit(transformer.loss).lower(*args).as_text())
    found = (
        lockstep.collectives(program, *map(np.asarray, jax.tree.leaves(args))),
        lockstep.collectives(tpusim.from_jax(transformer.loss), *args),
    )
    kinds = [sorted(name.split()[0] for name in each.elements()) for each in found]
    assert kinds[0] == kinds[1]


T, STACK = "tensor<4x2xf32>", numbers(4, 4, 2)
CHANNEL = "channel_handle = #stablehlo.channel_handle<handle = 1, type = 0>"
GRID = "mhlo.num_replicas = 2 : i32, mhlo.num_partitions = 2 : i32"


def groups(*rows, name="replica_groups"):
    shape = f"{len(rows)}x{len(rows[0])}" if rows else "0x0"
    return f"{name} = dense<{[*map(list, rows)] if rows else ''}> : tensor<{shape}xi64>"


def module(op, *attributes, gives=T, reducer=None, devices="mhlo.num_replicas = 4 : i32"):
    region = f"""({{ ^bb0(%a: tensor<f32>, %b: tensor<f32>):
        %c = stablehlo.{reducer} %a, %b : tensor<f32>
        stablehlo.return %c : tensor<f32> }})"""
    return f"""module attributes {{{devices}}} {{ func.func @main(%x: {T}) -> {gives} {{
        %y = "stablehlo.{op}"(%x) {region if reducer else ""} {{{", ".join(attributes)}}}
            : ({T}) -> {gives}
        return %y : {gives} }} }}"""


def summed(*rows):
    return np.stack([STACK[row].sum(0) for device in range(4) for row in rows if device in row])


def moved(*sources):
    return np.stack([0 * STACK[0] if source is None else STACK[source] for source in sources])


PAIRS = partial(groups, name="source_target_pairs")
ALL, ADD = groups(range(4)), {"reducer": "add"}
BY_HAND = {
    "replicas": (module("all_reduce", groups([0, 3], [2, 1]), **ADD), summed([0, 3], [1, 2])),
    "no groups": (module("all_reduce", groups(), **ADD), summed([0, 1, 2, 3])),
    "no count": (module("all_reduce", groups(), devices="", **ADD), summed([0, 1, 2, 3])),
    "replicas of each partition": (
        module("all_reduce", groups([0, 1]), devices=GRID, **ADD),
        summed([0, 2], [1, 3]),
    ),
    "a channel joins the partitions": (
        module("all_reduce", groups([0], [1]), CHANNEL, devices=GRID, **ADD),
        summed([0, 1], [2, 3]),
    ),
    "global ids": (
        module(
            "all_reduce",
            groups([0, 3], [1, 2]),
            CHANNEL,
            "use_global_device_ids",
            devices=GRID,
            **ADD,
        ),
        summed([0, 3], [1, 2]),
    ),
    "any reducer": (
        module("all_reduce", ALL, reducer="subtract"),
        np.stack([STACK[0] - STACK[1:].sum(0)] * 4),
    ),
    "reduce_scatter": (
        module(
            "reduce_scatter",
            ALL,
            "scatter_dimension = 0",
            gives="tensor<1x2xf32>",
            reducer="subtract",
        ),
        (STACK[0] - STACK[1:].sum(0))[:, None],
    ),
    "all_gather by partition, then replica": (
        module(
            "all_gather",
            groups([1, 0]),
            CHANNEL,
            "all_gather_dim = 1",
            gives="tensor<4x8xf32>",
            devices=GRID,
        ),
        np.stack([np.hstack(STACK[[2, 0, 3, 1]])] * 4),
    ),
    "all_to_all": (
        module("all_to_all", ALL, "split_dimension = 0, concat_dimension = 0, split_count = 4"),
        STACK.transpose(1, 0, 2),
    ),
    "permute": (module("collective_permute", PAIRS([0, 1], [1, 3])), moved(None, 0, None, 1)),
    "permute on a channel": (
        module("collective_permute", PAIRS([0, 1]), CHANNEL, devices=GRID),
        moved(None, 0, None, 2),
    ),
    "permute of no pairs": (
        module("collective_permute", "source_target_pairs = dense<> : tensor<0x2xi64>"),
        0 * STACK,
    ),
    "broadcast": (module("collective_broadcast", groups([2, 1])), moved(None, 2, 2, None)),
}


@pytest.mark.parametrize("name", BY_HAND)
def test_a_module_for_one_device_runs_on_each(name, loaded):
    text, expected = BY_HAND[name]
    assert_same(lockstep.run(loaded(text), STACK, chips=4), expected)


def test_ids_and_several_operands(loaded):
    ids = "tensor<ui32>"
    text = f"""module attributes {{{GRID}}} {{
        func.func @main(%x: {T}) -> (tensor<8x2xf32>, tensor<2xui32>, {ids}) {{
        %r = stablehlo.replica_id : {ids}
        %p = stablehlo.partition_id : {ids}
        %v = stablehlo.reshape %r : ({ids}) -> tensor<1xui32>
        %y:2 = "stablehlo.all_gather"(%x, %v) {{{groups([1, 0])}, all_gather_dim = 0}}
            : ({T}, tensor<1xui32>) -> (tensor<8x2xf32>, tensor<2xui32>)
        return %y#0, %y#1, %p : tensor<8x2xf32>, tensor<2xui32>, {ids} }} }}"""
    rows, replicas, partitions = lockstep.run(loaded(text), STACK[0], chips=4)
    assert_same(rows, np.tile(STACK[0], (4, 2, 1)))
    assert (replicas.tolist(), partitions.tolist()) == ([[1, 0]] * 4, [0, 1, 0, 1])


def test_one_replica_needs_no_slice(loaded):
    program = loaded(module("all_reduce", groups([0]), devices="", **ADD))
    assert_same(evaluated(program, STACK[0]), STACK[0])


@pytest.mark.parametrize(
    ("text", "x", "chips", "cause"),
    [
        (BY_HAND["replicas"][0], STACK, 8, "is for 4 devices, and the run has 8"),
        (BY_HAND["replicas"][0], STACK[0], 8, "has 4 devices.*pass topology=4"),
        (module("all_reduce", ALL, devices="", **ADD), STACK[0], 8, "hold 4 devices"),
        (module("collective_permute", PAIRS([0, 9])), STACK, 4, "names device 9"),
        (module("all_reduce", ALL, devices=GRID, **ADD), STACK, 4, "2 replicas.*global_device_ids"),
        (module("all_reduce", groups([0, 1, 2], [3, -1, -1]), **ADD), STACK, 4, "differ in size"),
        (BY_HAND["replicas"][0], STACK, None, 'mlir:2: this all_reduce .* topology="2x2"'),
    ],
    ids=range(7),
)
def test_what_does_not_fit_the_slice_is_named(text, x, chips, cause, loaded):
    with pytest.raises(tpusim.Error, match=cause):
        (partial(lockstep.run, chips=chips) if chips else evaluated)(loaded(text), x)


def test_without_a_slice_shardings_only_place_data(form, loaded):
    function, *args = PROGRAMS["jit"]
    assert_same(evaluated(loaded(function.lower(*args).as_text()), *args), X @ W)
    with pytest.raises(tpusim.Error, match=r'over 8 devices.*topology="2x4"'):
        evaluated(loaded(jax.jit(MATMUL).lower(X, W).as_text()), X, W)


@pytest.mark.parametrize(
    ("sharding", "spec"),
    [
        ("{devices=[2,4]0,1,2,3,4,5,6,7}", "axis0,axis1"),
        ("{devices=[2,4]0,2,4,6,1,3,5,7}", "axis1,axis0"),
        ("{devices=[2,4]0,1,2,3,7,6,5,4}", "axis0,axis1"),
        ("{devices=[1,8]<=[2,4]T(1,0)}", "_,axis1+axis0"),
        ("{maximal device=0}", "_,_"),
    ],
)
def test_a_list_of_devices_implies_a_mesh(sharding, spec, loaded):
    kind = "tensor<32x16xf32>"
    text = f"""func.func @main(%x: {kind} {{mhlo.sharding = "{sharding}"}}) -> {kind} {{
        return %x : {kind} }}"""
    assert spec_text(lockstep.partitioned(loaded(text), X)[0].in_specs[0]) == spec
