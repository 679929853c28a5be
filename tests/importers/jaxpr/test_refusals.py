"""One error lists everything that a program lacks, each with its line and a remedy."""

import pickle
import runpy

import pytest

import tpusim
from tests.graphs import graph_of, normal
from tpusim import from_jax

jax = pytest.importorskip("jax")
jnp, lax = jax.numpy, jax.lax

from jax.experimental import pallas as pl  # noqa: E402

X = normal(8, 128)


def unknown(name, x, **parameters):
    primitive = jax.extend.core.Primitive(name)
    primitive.def_abstract_eval(lambda x, **_: getattr(x, "inner_aval", x))
    return primitive.bind(x, **parameters)


def refusal(function, *args):
    with pytest.raises(tpusim.Error) as caught:
        graph_of(from_jax(function), *args)
    return caught.value


def problems(function, *args):
    heading, *lines = str(refusal(function, *args)).splitlines()
    assert heading.startswith(f"{len(lines)} things")
    assert all("test_refusals.py:" in line and "; " in line for line in lines)
    return [line.split(": ", 1)[1].partition(" is not supported")[0] for line in lines]


def test_primitives_parameters_and_dtypes_are_each_listed_once():
    def function(x):
        x = unknown("first", unknown("first", x))
        x = unknown("neg", x, twice=True, thrice=True)
        return jnp.tanh(x.astype(jnp.float8_e3m4)).astype(x.dtype), unknown("second", x)

    *found, dtype, last = problems(function, X)
    assert found == [
        "the JAX primitive first",
        "the parameter thrice of the JAX primitive neg",
        "the parameter twice of the JAX primitive neg",
    ]
    assert dtype.startswith("the machine has no dtype float8_e3m4; use one of float32")
    assert last == "the JAX primitive second"


def test_every_branch_loop_and_kernel_is_searched():
    def body(x_ref, out_ref):
        flag = unknown("flag", pl.program_id(0)) > 0
        x = lax.cond(flag, lambda x: unknown("yes", x), lambda x: unknown("no", x), x_ref[...])
        out_ref[...] = lax.fori_loop(0, 3, lambda _, x: jnp.sort(x), x)

    def function(x):
        return unknown("after", pl.pallas_call(body, X, grid=2)(unknown("before", x)))

    names = [problem.removeprefix("the JAX primitive ") for problem in problems(function, X)]
    assert names == ["before", "flag", "yes", "no", "sort", "after"]


def test_a_kernel_that_cannot_be_launched_is_searched_too():
    def body(x_ref, out_ref):
        rows = x_ref[jnp.arange(8)] + pl.program_id(0)
        out_ref[...] = unknown("inner", rows).astype(out_ref.dtype)

    out = jax.ShapeDtypeStruct(X.shape, jnp.float8_e3m4)
    dtype, *others = problems(lambda x: pl.pallas_call(body, out, grid=2)(x), X)
    assert "no dtype float8_e3m4" in dtype
    assert others == ["indexing a ref with an array", "the JAX primitive inner"]


def test_each_remedy_applies():
    def body(x_ref, out_ref):
        out_ref[...] = jnp.sort(unknown("on_a_ref", x_ref)) + unknown("on_a_value", x_ref[...])

    def function(x):
        return jnp.linalg.cholesky(jax.pure_callback(abs, X, pl.pallas_call(body, X)(x))[:, :8])

    lines = str(refusal(function, X)).splitlines()[1:]
    remedies = ["copies", "outside the kernel", "other primitives", "the host", "before the run"]
    assert [remedy in line for remedy, line in zip(remedies, lines, strict=True)] == [True] * 5
    assert sum("before the run" in line for line in lines) == 1


def test_two_files_with_one_name_are_told_apart(tmp_path):
    functions = []
    for folder in ("attention", "matmul"):
        path = tmp_path / folder / "v1" / "kernel.py"
        path.parent.mkdir(parents=True)
        path.write_text(f"def f(x):\n    return {folder}.bind(x)\n")
        primitive = jax.extend.core.Primitive(folder)
        primitive.def_abstract_eval(lambda x: x)
        functions.append(runpy.run_path(str(path), {folder: primitive})["f"])
    error = refusal(lambda x: [f(x) for f in functions], X)
    assert "attention/v1/kernel.py:2: the JAX primitive attention" in str(error)
    assert "matmul/v1/kernel.py:2: the JAX primitive matmul" in str(error)
    assert str(pickle.loads(pickle.dumps(error))) == str(error)
