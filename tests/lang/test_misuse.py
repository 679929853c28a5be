"""Each misuse is one `Error`, of one line, that cites the user's line once and says what to do."""

import numpy as np
import pytest

import tpusim
from tpusim import lang as tl

X = np.ones((16, 128), np.float32)

IN_A_BODY = {
    "if x[0, 0] > 0: pass": "tl.when",
    "max(i, 1)": "np.maximum",
    "range(i)": "tl.fori_loop",
    "np.float32(i)": ".astype",
    "np.full((8, 128), i, np.int32)": "np.broadcast_to",
    "np.arange(4)[i]": "a ref to look it up in",
    "f'{x[0, 0]:.2f}'": "tl.debug_print",
    "list(i)": "a scalar has no length",
    **dict.fromkeys(
        ("out[...] = ref", "ref + 1", "ref.sum()", "np.flip(ref)", "float(ref)", "if ref: pass"),
        "with ref[...]",
    ),
    "out[...] = x.astype('bf16')": ".astype(out.dtype)",
    "out[...] = x[:8]": "do not broadcast",
    "out[...] = None": "not NoneType",
    "out.at[0] = 1": "ref[index] = x",
    "x[i] = 1": "only a ref takes a traced index",
    "x.at[0].set(1)": "x[index] = value",
    "words[...] = 0": "index every dimension",
    "x[[0, 1]]": "use integers, slices",
    "ref[np.arange(200)]": "cannot index with an array",
    "ref[True]": "cannot index with True",
    "ref[x > 0]": "one integer",
    "ref[i : i + 8]": "tl.ds(start, size)",
    "ref[tl.ds(0, i)]": "must be fixed",
    "ref[16]": "out of bounds",
    "ref[0, 0, 0]": "too many indices",
    "x[i]": "only a ref takes a traced index",
    "np.sort(x)": "np.sort is not available",
    "np.add.reduce(x)": "np.add.reduce is not available",
    "np.add(x, x, out=out)": "store to a ref",
    "np.dot(x, x.T, preferred_element_type='f32')": "preferred_element_type",
    "np.einsum('ii->i', x)": "do not suit",
    "np.roll(x, x[0, 0], 0)": "one integer",
    "np.einsum('ij,jk->ik', x, x)": "do not suit",
    "x.sum(axes=0)": "np.sum in a kernel",
    "x.sum(axis=1.0)": "a whole number",
    "x.item()": "cannot be a Python number",
    "x.astype(np.complex64)": "no dtype complex64",
    "x.astype(complex)": "no dtype complex128",
    "np.pad(x, (1, 2, 3))": "broadcast",
    "np.split(x, 0)": "cannot split",
    "np.squeeze(x, 0)": "its size is not 1",
    "x @ x": "128 columns meet 16 rows",
    "i ** -1": "cast to f32",
    "i + 2**70": "does not fit in 32 bits",
    "tl.when(x > 0)(lambda: None)": "np.where",
    "tl.when(i == 0)(lambda a: None)": "missing 1 required",
    "tl.cond(i == 0, lambda: (x, x), lambda: x)": "as many values",
    "tl.cond(i == 0, lambda: x, lambda: x[0])": "the same types",
    "tl.fori_loop(0, 4, lambda j: None)": "takes 1 positional argument",
    "tl.fori_loop(0, 4, lambda j, c: None, 0)": "as many values as it carries",
    "tl.fori_loop(0, 4, lambda j, c: c[0], x)": "f32[16,128] became f32[128]",
    "tl.fori_loop(0, 4, lambda j, c: 0.5, i)": "int32[] became f32[]",
    "tl.fori_loop(0, i, lambda j, c: c, unroll=True)": "fixed bounds",
    "kept = []; tl.when(i == 0)(lambda: kept.append(x + 1)); out[...] = kept[0]": "outside the",
    "tl.program_id(1)": "no axis 1",
    "tl.debug_print(x)": "a text first",
    "tl.debug_print('{:.2f}', x)": "only if it is a scalar",
    "tl.sync_copy(x, out)": "from a ref to a ref",
    "tl.async_copy(ref, out, words)": "tl.SemaphoreType.DMA",
}
IN_A_CALL = {
    "tl.kernel(copy, X)(x, x)": "must take 3 refs",
    "tl.kernel(copy)(x)": "out_shape",
    "tl.kernel(copy, (16, 128))(x)": "tpusim.Shape(shape, dtype)",
    "tl.kernel(copy, {'a': X})(x)": "not dict",
    "tl.kernel(copy, [])(x)": "must take 1 refs",
    "tl.kernel(copy, X, interpret=True)(x)": "interpret",
    "tl.kernel(copy, X, grid=16 / 8)(x)": "whole numbers",
    "tl.kernel(copy, X, grid=2, dimension_semantics='parallel')(x)": "lists one word",
    "tl.kernel(copy, X, in_specs=3)(x)": "a tl.BlockSpec for each",
    "tl.kernel(copy, X, in_specs=[tl.BlockSpec((8, 128), lambda i: (i, 0))])(x)": "0 grid indices",
    "tl.kernel(copy, X, scratch_shapes=tl.VMEM(8, 'f32'))(x)": "is a list",
    "tl.kernel(copy, X, input_output_aliases=[0])(x)": "{0: 0}",
    "tl.kernel(lambda ref, out: ref[...], X)(x)": "returns nothing",
    "tl.BlockSpec(lambda i: (i, 0), (8, 128))": "a shape, then a function",
    "tl.BlockSpec(memory_space='vmem')": "tl.VMEM",
    "tl.Buffered(0)": "from 1 to",
    "tl.VMEM((8, 128), 'f99')": "unknown dtype",
}


def copy(ref, out):
    out[...] = ref[...]


def defined(header, line):
    names = {"np": np, "tl": tl, "X": X, "copy": copy}
    exec(compile(f"def f{header}\n    {line}", "user.py", "exec"), names)
    return names["f"]


def assert_refused(program, line, advice):
    with pytest.raises(tpusim.Error) as caught:
        tpusim.compile(program, X)
    message = str(caught.value)
    assert message.startswith(f"user.py:{line}: ")
    assert (message.count(".py"), message.count("\n")) == (1, 0)
    assert advice in message


@pytest.mark.parametrize("line", IN_A_BODY)
def test_in_a_body(line):
    body = defined("(ref, out, words):\n    x, i = ref[...], tl.program_id(0)", line)
    kernel = tl.kernel(body, X, grid=2, scratch_shapes=[tl.SMEM(4, "int32")])
    assert_refused(kernel, 3, IN_A_BODY[line])


@pytest.mark.parametrize("line", IN_A_CALL)
def test_in_a_call(line):
    assert_refused(defined("(x):", line), 2, IN_A_CALL[line])


def test_the_users_own_exceptions_pass_through():
    with pytest.raises(ValueError, match="mine"):
        tpusim.compile(tl.kernel(defined("(ref, out):", "raise ValueError('mine')"), X), X)
