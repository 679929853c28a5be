"""Which line of a stack an op cites."""

import contextlib

import pytest

import tpusim
from tpusim.ir.source_locations import cited_frame

SITE = "/env/lib/python3.11/site-packages"
FILES = {
    "user": "/home/me/model.py",
    "script": "<stdin>",
    "flax": f"{SITE}/flax/linen/linear.py",
    "transformers": f"{SITE}/transformers/models/bert/modeling_bert.py",
    "jax": f"{SITE}/jax/_src/lax/lax.py",
    "pallas": f"{SITE}/jax/_src/pallas/pallas_call.py",
    "shipped": f"{SITE}/jax/experimental/pallas/ops/tpu/matmul.py",
    "python": contextlib.__file__,
    "tpusim": tpusim.__file__,
}


@pytest.mark.parametrize(
    ("stack", "cited"),
    [
        ("jax flax python user flax script tpusim", "user"),
        ("jax flax transformers tpusim user", "flax"),
        ("tpusim transformers script tpusim user", "script"),
        ("jax pallas shipped pallas user", "shipped"),
        ("pallas shipped user", "user"),
        ("jax python tpusim", None),
    ],
)
def test_the_users_line_comes_before_a_librarys(stack, cited):
    found = cited_frame((FILES[name], name) for name in stack.split())
    assert found == (cited and (FILES[cited], cited))
