"""No parameter of a primitive is silently ignored."""

from dataclasses import dataclass

import pytest

import tpusim
from tests.graphs import graph_of, normal
from tpusim import from_jax

jax = pytest.importorskip("jax")
jnp = jax.numpy

from jax.experimental import pallas as pl  # noqa: E402
from jax.experimental.pallas import tpu as pltpu  # noqa: E402

from tpusim.importers.jaxpr import parameters, rule_table  # noqa: E402

X = normal(128, 128)


def squaring(**options):
    def body(x_ref, out_ref):
        out_ref[...] = x_ref[...] @ x_ref[...]

    return from_jax(pl.pallas_call(body, X, **options))


def test_every_rule_refuses_a_parameter_that_it_does_not_know():
    for name, rule in rule_table.RULES.items():
        with pytest.raises(tpusim.Error, match=f"parameter saturate of the JAX primitive {name} "):
            parameters.require_known(name, rule.function, {"saturate": True})


def test_the_refusal_has_the_line():
    primitive = jax.extend.core.Primitive("neg")
    primitive.def_abstract_eval(lambda x, **_: x)
    with pytest.raises(tpusim.Error, match=r"test_parameters.py:\d+: the parameter twice of"):
        graph_of(from_jax(lambda x: primitive.bind(x, twice=True)), X)


def test_an_unknown_field_of_a_kernels_parameters_must_keep_its_default():
    @dataclass(frozen=True)
    class CompilerParams(pltpu.CompilerParams):
        __init__ = pltpu.CompilerParams.__init__
        round_down: bool = False

    known, unknown = CompilerParams(disable_bounds_checks=True), CompilerParams()
    object.__setattr__(unknown, "round_down", True)
    graph_of(squaring(compiler_params=known), X)
    with pytest.raises(tpusim.Error, match="parameter round_down of Pallas' CompilerParams"):
        graph_of(squaring(compiler_params=unknown), X)


def test_a_gpus_hints_are_let_through():
    triton = pytest.importorskip("jax._src.pallas.triton.core", reason="JAX has dropped Triton")
    hinted = squaring(compiler_params=triton.CompilerParams(num_warps=4, num_stages=2))
    assert tpusim.compile(hinted, X).graph == tpusim.compile(squaring(), X).graph


def test_a_cost_estimate_gives_the_useful_flops():
    def flops(stated):
        estimate = pl.CostEstimate(flops=stated, transcendentals=0, bytes_accessed=1)
        return tpusim.run(squaring(cost_estimate=estimate), X).flops

    assert (flops(1000), flops(0)) == (1000, 2 * 128**3)


def test_a_setting_that_holds_only_within_the_function_counts():
    def draw(seed):
        with jax.threefry_partitionable(False):
            return jax.random.uniform(jax.random.key(seed), (4,))

    with pytest.raises(tpusim.Error, match="jax_threefry_partitionable"):
        graph_of(from_jax(draw), tpusim.Shape((), "int32"))
