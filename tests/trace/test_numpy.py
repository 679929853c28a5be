"""A program means what it means in NumPy."""

import re
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst
from ml_dtypes import bfloat16

import tpusim
from tests.graphs import assert_same_bits, evaluated, graph_of, listed, normal
from tpusim import nn
from tpusim.errors import Error
from tpusim.numerics.formats import format_of

ARRAYS = {
    "x": normal(3, 4, 5),
    "y": normal(3, 5, 2),
    "m": normal(4, 5),
    "s": normal(4, 4),
    "v": normal(5),
    "i": np.int32([[2, 0, -1], [1, 1, -3]]),
    "k": np.int32(1),
    "n": np.arange(-7, 13, dtype=np.int32).reshape(4, 5) * 7 % 11 - 3,
    "b": normal(4, 5, seed=1) > 0,
    "g": np.where(np.tri(4, 5, -1, bool).T[::-1].T | np.eye(4, 5, -1, bool), normal(4, 5), np.nan),
    "e": np.float32([1, np.nan, -np.inf, 0, -0.0, np.inf, -2, 1, 1e-40]),
}

# One a line, or several with ' ; ' between them.
EXPRESSIONS = """
x @ y ; x @ v ; v @ y ; v @ v ; m @ y ; x[:, None] @ y ; x @ m.T ; n @ n.T ; m @ n.T
np.dot(x, y) ; np.dot(x, 2) ; m.dot(v) ; np.inner(x, m) ; np.inner(v, 2) ; np.vdot(m, m)
np.vecdot(x, m) ; np.outer(v, m) ; np.multiply.outer(v, m) ; np.subtract.outer(v, v)
np.tensordot(x, m) ; np.tensordot(x, y, ([0, 2], [0, 1])) ; np.tensordot(x, v, 1)
np.tensordot(v, m, 0) ; np.tensordot(x, m, (1, 0)) ; np.linalg.matmul(x, y)
np.einsum('bij,bjk->bik', x, y) ; np.einsum('bij,bjk', x, y) ; np.einsum('...j,...jk', x[:, 0], y)
np.einsum('ii', s) ; np.einsum('ii->i', s) ; np.einsum('bij->jb', x) ; np.einsum('i,j->ji', v, v)
np.einsum('bij,ij,bjk,j->kb', x, m, y, v) ; np.einsum('ij,ij->ij', m, m[:1]) ; np.einsum('ba', m)
np.einsum('i...,i...', x, x) ; np.einsum(',ij->ji', v[0], m) ; np.einsum('ij,kj->ik', n, n)
np.einsum('iij,jk', x[:, :3], y[0], optimize=True) ; np.einsum('ij,kl->', m, s)
x.sum() ; x.sum((0, 2)) ; x.sum(-1, keepdims=True) ; x.prod(1) ; b.sum(0) ; n.max(1) ; x.min()
x.mean(1) ; n.mean() ; x.var((0, 1)) ; x.var(-1, ddof=1) ; x.std(0, ddof=1, keepdims=True)
x.argmax() ; x.argmin(1) ; np.argmax(n, -1, keepdims=True) ; e.argmax() ; b.argmax(1) ; b.any(0)
b.all() ; np.count_nonzero(n, 1) ; np.ptp(x, 1) ; np.average(m, 1, v * v) ; np.average(m)
np.add.reduce(x) ; np.maximum.reduce(x, 1) ; np.logical_or.reduce(b, axis=1) ; np.trace(x, 1, 1, 2)
np.linalg.norm(x) ; np.linalg.norm(x, axis=-1, keepdims=True) ; np.linalg.norm(m, 'fro')
np.linalg.norm(v, 1) ; np.linalg.norm(v, np.inf) ; np.linalg.norm(v, 3) ; np.linalg.norm(n[0], 0)
np.linalg.norm(m, 1) ; np.linalg.norm(x, -np.inf, (2, 0)) ; np.linalg.vector_norm(x, axis=(0, 1))
x.cumsum() ; np.cumsum(x, 1) ; b.cumsum(-1) ; np.cumprod(x, -1) ; np.maximum.accumulate(n, 1)
np.add.accumulate(x) ; np.diff(x) ; np.diff(n, 2, 0) ; np.diff(b)
np.sort(x) ; np.sort(n, 0) ; np.sort(x, None) ; np.sort(e) ; np.argsort(e, stable=True)
n.argsort(kind='stable') ; np.argsort(-x, 1)[:, :2] ; np.sort(b) ; np.sort(v[:1])
x[1] ; x[::-1, 1:, ::2] ; x[..., None, -1] ; x[k] ; x[:, -k] ; x[k, :, k + 2] ; x[i] ; x[:, i]
x[i, :, i] ; x[:, i, i] ; x[0, :, i] ; x[i, 1:3, None] ; x[:, i, ..., i] ; x[[0, 2], [1, 3]]
x[np.arange(3)[:, None], i.T] ; x[[k, 0]] ; x[:, np.eye(4, 5, dtype=bool)] ; v[v.argmax()]
m[[True, False, True, True]] ; x[None, i] ; n[n.argmax(0)] ; x[i.astype(np.int8)]
np.take(x, i) ; x.take(i, 2) ; np.take(x, 1, -1) ; np.take_along_axis(m, n % 5, 1)
np.take_along_axis(x, x.argmax(1, keepdims=True), 1) ; np.take_along_axis(m, i[0], None)
np.flip(x) ; np.flip(x, (0, 2)) ; np.fliplr(x) ; np.flipud(m) ; np.rot90(x, 3, (1, 2)) ; np.rot90(m)
np.roll(x, 7) ; np.roll(x, -1, 1) ; np.roll(x, (1, 2), (0, 2)) ; np.roll(x, k + 6, -1)
np.stack([m, n], -1) ; np.stack([k, 2]) ; np.concatenate([m, s], 1) ; np.concatenate([m, v], None)
np.vstack([m, v]) ; np.hstack([m, s]) ; np.hstack([k, v]) ; np.dstack([m, m]) ; np.append(v, 3)
np.column_stack([s[0], m]) ; np.concat([b, b]) ; np.unstack(x, axis=1) ; list(x)
np.split(x, 2, 1) ; np.split(x, [1, 3], -1) ; np.array_split(v, 3) ; np.hsplit(s, 2)
np.vsplit(m, [1]) ; np.tile(m, 2) ; np.tile(v, (2, 1, 3)) ; np.tile(x, (2, 1))
np.repeat(x, 2, 1) ; m.repeat(3) ; np.repeat(m, [1, 0, 2, 3], 0)
np.pad(x, 1) ; np.pad(m, ((1, 0), (2, 3)), constant_values=-1) ; np.pad(m, 0) ; np.pad(b, 1)
np.pad(m, (1, 2), constant_values=((1, 2), (3, 4))) ; np.pad(m, 1, constant_values=v[0])
np.pad(m, (2, 3), 'edge') ; np.pad(m, (2, 9), 'reflect') ; np.pad(m, (6, 1), 'symmetric')
np.pad(x, ((0, 0), (1, 5), (2, 0)), 'wrap')
np.tril(x) ; np.triu(m, 1) ; np.tril(b, -1) ; np.diag(m, 1) ; np.diag(m, -2) ; np.diag(v, -1)
np.diag(v, 2) ; x.diagonal(0, 2, 0) ; np.diagonal(m.T)
x.swapaxes(0, 2) ; np.moveaxis(x, 0, -1) ; np.moveaxis(x, (0, 1), (2, 0)) ; x.mT ; x.T
x.transpose(np.argsort([2, 0, 1])) ; np.matrix_transpose(x) ; np.permute_dims(x, (1, 0, 2))
x.reshape(-1, 6) ; x.reshape(np.array([5, 12])) ; x.ravel() ; x.flatten() ; x[:1].squeeze()
np.expand_dims(m, (0, 2)) ; np.atleast_2d(v) ; np.atleast_3d(v) ; np.atleast_3d(m)
np.broadcast_to(v, (2, 5)) ; np.broadcast_arrays(v, m[:, :1]) ; x.copy()
np.where(b, m, 0) ; np.where(n, v, m) ; np.select([b, m > 0], [m, v], 7) ; np.clip(x, -1, v)
n.clip(max=2) ; np.round(x, 2) ; np.round(n * 7, -1) ; x.round() ; np.sign(x) ; n // 3 ; n % -3
np.nan_to_num(e) ; np.nan_to_num(e, nan=1, posinf=2, neginf=3) ; np.isfinite(e) ; np.signbit(e)
np.fmax(e, e[::-1]) ; np.fmin(e, 0) ; np.copysign(m, v) ; np.fabs(n) ; np.logaddexp(e, e[::-1])
np.logaddexp(e, e) ; np.log10(abs(x)) ; np.sinh(x) ; np.cosh(x) ; np.tan(x) ; np.arctanh(x / 9)
np.isclose(e, e * 1.000001) ; np.allclose(m, m + 1) ; np.array_equal(n, n) ; x**2 ; 2.0**x ; ~b
np.zeros_like(x, shape=2) ; np.full_like(n, k) ; np.zeros((2, 3), like=x) ; np.ones(2, int, like=x)
np.full(3, k, like=x) ; np.arange(2, 11, 3, like=x) ; np.arange(0, 1, 0.25, like=x)
np.asarray([1, 2], like=x) ; m.astype(np.result_type(m, v)) ; m + np.arange(5) ; np.eye(4) @ m
np.concatenate([m[:0], m, m[4:] * 2 + v]) ; np.concatenate([np.zeros((4, 0)), n], 1)
m[:, :0] @ m[:0] + m ; v + m[:0].sum(0) ; np.hstack(np.split(v, [0, 2, 2]))
v[np.zeros(0, int)].size
(m[:0] @ m.T).shape[1] ; np.repeat(v, 0).size + np.tile(v, 0).size + np.where(b[:0], v, 1).size
np.linalg.trace(x) ; np.linalg.trace(x, offset=1) ; np.linalg.diagonal(x) ; np.linalg.outer(v, v)
np.linalg.matrix_norm(x) ; np.linalg.matrix_power(s, 3) ; np.linalg.matrix_power(s, 0)
np.linalg.multi_dot([s, m, v]) ; np.linalg.vecdot(m, m, axis=0) ; np.cross(x, x[::-1], axis=0)
np.kron(m, v) ; np.trace(n, dtype=np.float32) ; np.einsum('iji->ij', x[..., :3])
b + b[::-1] ; b * b[::-1] ; b + True ; b + 1 ; abs(b) ; b @ b.T ; np.dot(b[0], b[1])
np.outer(b, b) ; np.einsum('ij,kj', b, b) ; np.einsum('ij->i', b)
np.tensordot(b, b) ; (b**2).astype(int)
np.reciprocal(n | 1) ; np.round(n * 100_000_001, -1) ; np.round(n * 50, -2) ; np.round(n, -12)
round(v[0]) ; round(v[0], 1) ; np.cosh(v * 0 + 89) ; np.sinh(v * 0 - 89.4)
(n * 17).sum(dtype=np.int8) ; m.sum(0, dtype=np.int32) ; n.sum(1, dtype=bool) ; b.sum(dtype='f4')
n.mean(1, dtype=np.int32) ; (-m * 9).mean(dtype=int) ; n.mean(dtype='f4') ; n.prod(1, dtype=np.int8)
(n * 17).cumsum(dtype=np.int8) ; n.cumsum(0, bool) ; np.add.reduce(n, 1, np.int8)
m.sum(1, where=b) ; m.max(0, where=b, initial=-9) ; m.mean(where=b) ; n.prod(0, initial=2)
np.add(n, n, dtype=np.float32) ; np.multiply(b, b, dtype=int) ; np.less(m, 0, dtype=bool)
m % 0.3 ; m // -0.3 ; 7 % v ; n % 2.5 ; divmod(m * 100, v) ; np.fmod(m, v) ; np.fmod(n, -3)
e[:8, None] % e[:8] ; e[:8, None] // e[:8] ; np.signbit(np.nan_to_num(e[:8, None] % e[:8]))
np.arctan2(m, v) ; np.arctan2(e[:8, None], e[:8]) ; np.hypot(e[:8, None], e[:8] * 1e30)
np.arcsin(x / 4) ; np.arccos(x / 4) ; np.arctan(x) ; np.arcsinh(x) ; np.arccosh(abs(x) + 1)
np.cbrt(x) ; np.deg2rad(n) ; np.degrees(v) ; np.heaviside(e[:8], 0.5) ; np.float_power(n, 2)
np.isposinf(e) ; np.isneginf(e) ; np.isclose(e, e, equal_nan=True) ; m.real ; m.conjugate()
np.nansum(g, 0) ; np.nanprod(g) ; np.nanmax(g, 1) ; np.nanmin(g, 0, keepdims=True) ; np.nanmax(n)
np.nanmean(g, 1) ; np.nanvar(g, 1, ddof=1) ; np.nanstd(g) ; np.nanmean(n, 0) ; np.nanargmax(g, 0)
np.nanargmin(g) ; np.nancumsum(g, 1) ; np.nancumprod(g) ; np.nanmedian(g, 1) ; np.nanmedian(g)
np.nanpercentile(g, [30, 100], 1) ; np.nanquantile(g, 0.4, 0, method='lower')
np.median(x) ; np.median(x, (0, 2)) ; np.median(n, 1, keepdims=True) ; np.median(g, 0)
np.percentile(x, [[0, 35.5]], -1) ; np.quantile(m, 0.3, method='nearest') ; np.quantile(g, 0.5, 0)
np.searchsorted(np.sort(n[0]), n) ; np.searchsorted(np.sort(e), e, 'right') ; np.isin(n, i)
np.searchsorted([-1, 0, 1], m) ; np.searchsorted(v, 0.1, sorter=v.argsort()) ; np.isin(n, [1, 2])
np.searchsorted(np.arange(3000) // 7, n * 60, 'right') ; np.searchsorted(v[:0], m)
np.digitize(n, [0, 2, 5]) ; np.digitize(n, [5, 2, 0], right=True) ; np.partition(v, 2)[2]
np.eye(3)[i] ; np.eye(4, dtype='f4')[k] ; (np.identity(3) * 0.9 + 0.1)[i] ; np.eye(3).take(i, 0)
np.eye(3)[i[0], i[1]] + np.eye(3).sum() ; np.eye(2, 3, like=x) ; np.array([k, 2], like=x)
v.take(n, mode='wrap') ; v.take(n, mode='clip') ; v.take(b) ; np.diff(m, prepend=0, append=m[:, :2])
x.reshape(5, -1, order='F') ; x.ravel('F') ; m.flatten('F') ; np.meshgrid(v, m[:, 0], v[:2])
np.atleast_2d(v, k) ; np.dsplit(x, [2]) ; np.maximum.outer(v, v) ; np.size(x, 1)
np.convolve(v, [1, 2, 3]) ; np.convolve(s[0], v, 'same') ; np.convolve(n[0], n[1, :2], 'valid')
np.correlate(v, s[0], 'same') ; np.correlate(s[0], v, 'full') ; np.correlate(v[:2], s[0], 'same')
np.gradient(x) ; np.gradient(n, 0.5, axis=1) ; np.gradient(m, 2, 3) ; np.gradient(v[:2])
np.trapezoid(m) ; np.trapezoid(m, v) ; np.trapezoid(x, x * x, axis=1)
np.trapezoid(n, dx=2, axis=0)
np.interp(x, [-1, 0, 2], v[:3]) ; np.interp(n, np.sort(n[0]), v, -1, 9) ; np.polyval(v, m)
np.histogram(x) ; np.histogram(n, 4, (0, 4)) ; np.histogram(m, [-1, 0, 2], weights=m * m)
np.linspace(v, 3, 4) ; np.linspace(0, k, 5, False) ; np.polyval([1, 2], n) ; np.sinc(n / 3)
np.cov(m) ; np.cov(m, rowvar=False, ddof=0) ; np.cov(v) ; np.corrcoef(v, m[0]) ; np.corrcoef(n)
np.logaddexp2(m, v) ; np.modf(e[:8] * 1.5) ; np.fix(m * 3) ; np.matvec(x, v) ; np.vecmat(v, y)
np.delete(m, 1, 0) ; np.delete(m, [0, -1], 1) ; np.delete(x, slice(3, 40, 2)) ; np.resize(v, (3, 4))
np.block([[m, s], [v, s[0]]]) ; np.block([v, 1]) ; np.block([[x], [x]]) ; np.diagflat(s[:2], 1)
np.apply_along_axis(np.sum, 1, x) ; np.apply_along_axis(lambda r: np.outer(r, r[:2]), 1, x)
np.unravel_index(x.argmax(), x.shape) ; np.rollaxis(x, 2) ; np.rollaxis(x, 0, 3) ; np.ediff1d(m)
np.rollaxis(x, 0, -1) ; np.rollaxis(x, -1, -2) ; np.imag(v)
m[b].sum() ; np.mean(m[m > 0] ** 2) ; x[:, b].prod() ; m[b[:, 0]].mean(0) ; x[..., v > 0].sum()
np.quantile(n * 100_000_001, 1, method='lower') % 10 ; np.nanpercentile(n, 30, 0, method='higher')
"""

STATEMENTS = """
x[1] = m ; x[:, 1:3] = v ; x[..., -1] = 7 ; x[::2, ::-1, 1::3] = m[:, :2] ; x[::-1] = m ; x[:] = 0
x[0, 0, 0] = v[1] ; x[k] = m ; x[:, -k, 1:] += v[1:] ; x[0, None] = m[None, None] ; n[1] = v * 3
x[i[0, :2]] = m ; x[:, i[0]] = v ; x[i[0, :2], :, i[1, :2]] = s[:2] ; x[1:, [0, 3], ::2] = v[:3]
m[b] = 0 ; m[m < 0] = v[0] ; m[b[:, 0]] = v ; m[np.eye(4, 5, dtype=bool)] = s[0] ; m[1:] = m[:-1]
v[i[1]] = v[:3] ; m[:0] = 1 ; m[[]] = v ; b[k] = True ; m.fill(k) ; v[1:] *= 2
np.add.at(v, i, 1) ; np.add.at(x, i, m) ; np.add.at(m, (i, i), v[:3]) ; np.add.at(n, k, 2)
np.maximum.at(x, (slice(None), i[1]), v) ; np.multiply.at(n, i, 2) ; np.subtract.at(v, i[1], v[:3])
np.put_along_axis(m, m.argmax(1, keepdims=True), 9, 1)
for w in (m, v): w -= 0.5
top = m[:1]; top *= 3 ; m[0][1] = 2 ; w = m.T; m[0] = 1; w += v[:, None] ; w = m; w **= 2
w, _ = np.split(m, 2); w[0] = 1 ; w = x[k]; w += m; x *= 2; m[:] = w ; w = x[::-1, ::2]; w /= v
w = m.reshape(2, 10); w[:, 3] = 0 ; w = m.T.reshape(-1); w += 1 ; w = m[::2].ravel(); w += 1
w = (m.T * 2); w.reshape(-1)[0] = 9; m[:] = w.T ; w = m.T.copy(); w.ravel()[1] = 9; m[:] = w.T
w = m.view(np.int32); w &= 0x7FFFFFFF ; w = m.view(); w += 1 ; w = np.einsum('ij->ji', m); w *= 2
np.einsum('ii->i', s)[:] = 0 ; w = np.diagonal(s); s += 1; v[:4] = w ; np.fill_diagonal(m, v[:4])
w = m.astype(np.float32, copy=False); w += 1 ; w = m.astype(np.float32); w += 1 ; w = +m; w += 1
w = np.clip(m, None, None); w += 1 ; w = m.flatten(); w += 1 ; w = np.roll(m, 0, 0); w += 1
w = m[0, 0]; w += 1 ; w = m[0, 0, ...]; w += 1 ; w = k; w += 1 ; w = m[[0, 1]]; w += 1
m += m[::-1] ; m[m < 0] *= 0.1 ; n[b] += 1 ; x[:, b] = 0 ; x[..., v > 0] -= v[0] ; m[b[:, 0]] /= v
m[b] = np.exp(m[b]) - n[b] ; w = m[b]; w += 1 ; w = m[b]; m += 1; m[b] = w ; m[m < 0] = -m[m < 0]
n //= 2 ; n <<= 1 ; n %= 3 ; b ^= True ; b += b[::-1] ; s @= s ; m %= 0.7 ; m += n ; m.sort(0)
np.exp(m, out=m) ; np.add(v, 1, m[2]) ; np.sqrt(m, out=m, where=m > 0) ; np.sum(x, 0, out=m)
np.matmul(s, m, out=m) ; m.clip(0, 1, out=m) ; np.divmod(n, 3, out=(n, m))
np.copyto(m, v, where=b)
np.multiply(m, 9, out=n, casting='unsafe') ; np.take(v, [4, 0], out=v[:2]) ; m[2:2] += v
"""


def cases(text):
    return re.split(r" ; |\n", text.strip())


def as_function(code, returns_arguments=True):
    names = [name for name in ARRAYS if re.search(rf"\b{name}\b", code)]
    scope, parameters = {"np": np, "nn": nn}, ", ".join(names)
    body = f"{code}\n return {parameters}" if returns_arguments else f"return {code}"
    exec(f"def fn({parameters}):\n {body}", scope)
    return scope["fn"], [ARRAYS[name].copy() for name in names]


def assert_as_in_numpy(fn, args):
    ours = listed(evaluated(fn, *args))
    with warnings.catch_warnings(action="ignore"):
        theirs = list(map(np.asarray, listed(fn(*args))))
    for x, y in zip(ours, theirs, strict=True):
        assert (x.shape, x.dtype) == (y.shape, format_of(y.dtype).dtype)
        np.testing.assert_allclose(x, y, rtol=2e-5, atol=2e-6)


@pytest.mark.parametrize("code", cases(EXPRESSIONS))
def test_expression(code):
    assert_as_in_numpy(*as_function(code, returns_arguments=False))


@pytest.mark.parametrize("code", cases(STATEMENTS))
def test_assignment(code):
    assert_as_in_numpy(*as_function(code))


@settings(max_examples=150)
@given(st.data())
def test_any_index_reads_and_writes_as_in_numpy(data):
    x = normal(*data.draw(npst.array_shapes(max_dims=4, max_side=4)))
    items = data.draw(npst.basic_indices(x.shape, allow_newaxis=True, allow_ellipsis=False))
    items = [
        np.array([item, 0]) if isinstance(item, int) and data.draw(st.booleans()) else item
        for item in (items if isinstance(items, tuple) else [items])
    ]

    def fn(x):
        y, z = x.copy(), x.copy()
        y[*items] = x[*items] * 2
        np.add.at(z, tuple(items), 1)
        return y, z, np.append(x[*items], x), np.array((*x[*items].shape, 0))

    assert_as_in_numpy(fn, [x])


def test_a_traced_index_outside_is_clamped_to_read_and_writes_nothing():
    def fn(v, k):
        w = v.copy()
        w[k], w[np.stack([k, -k])] = 9, 8
        return v[k], v[-k], w

    results = evaluated(fn, np.int32([1, 2, 3]), np.int32(5))
    assert [x.tolist() for x in results] == [3, 1, [1, 2, 3]]


def test_narrow_floats_accumulate_in_32_bits_and_round_once():
    x = np.ones(600, bfloat16)
    assert_same_bits(evaluated(np.cumsum, x), np.arange(1.0, 601).astype(bfloat16))
    assert_same_bits(evaluated(np.linalg.norm, x), np.array(600**0.5, bfloat16))


def test_a_view_whose_source_is_gone_can_be_assigned_to():
    def fn(x):
        out = np.zeros_like(x).reshape(-1)
        for i in range(3):
            out[i] = out[i - 1] + x[i].sum()
        return out

    assert_as_in_numpy(fn, [normal(3, 2)])


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("m[m > 0].max()", "depends on the data.*np.where"),
        ("m[b] = m[~b]", "of the same mask"),
        ("len(m[b])", "depends on the data"),
        ("m + m[b]", "depends on the data"),
        ("m[b[0]] = 1", "does not suit"),
        ("m[b] = v", "one value"),
        ("np.where(b)", "depends on the data"),
        ("b.nonzero()", "depends on the data"),
        ("np.unique(n)", "depends on the data"),
        ("1 if k else 0", "nn.cond"),
        ("range(k)", "nn.fori_loop"),
        ("k.item()", "not known until it runs"),
        ("v[k:]", "nn.dynamic_slice"),
        ("np.ones(3)[i]", "nn.embedding"),
        ("np.ones(3)[k]", "nn.embedding"),
        ("np.ones(5)[0] = v[0]", "cannot be a Python number"),
        ("np.eye(5)[0] = v", "like=x"),
        ("np.asarray(v)", "cannot become"),
        ("np.broadcast_to(v, (2, 5))[0] = 1", "read-only"),
        ("np.diagonal(s).fill(1)", "read-only"),
        ("np.add(n, 0.5, out=n)", "f32 cannot be stored in an array of int32"),
        ("np.add(m, 1, out=v)", "does not fit"),
        ("np.add(m, 1, order='F')", "order"),
        ("m.reshape(-1, order='A')", "'C' or 'F'"),
        ("np.linalg.inv(s)", "np.linalg.inv is not available in a program"),
        ("np.linalg.solve(s, s)", "np.linalg.solve is not available"),
        ("np.fft.rfft(v)", "np.fft.rfft is not available"),
        ("np.emath.logn(2, v)", "np.lib.scimath.logn is not available"),
        ("np.quantile(v, 2)", "from 0 to 1"),
        ("m.flat[0]", "no attribute 'flat'"),
        ("m.tobytes()", "no attribute 'tobytes'"),
        ("m.shape = 20", "shape"),
        ("np.ptp(m, 0, None, True)", "np.ptp in a program"),
        ("np.linalg.norm(s, 2)", "no ord=2"),
        ("np.add.reduceat(v, [0])", "not available"),
        ("np.pad(v, 1, 'mean')", "modes"),
        ("np.pad(v, -1)", "widths from 0"),
        ("m.max(where=b)", "initial="),
        ("v[[5]]", "out of bounds"),
        ("v[[True, False]]", "a mask of 2"),
        ("v[v]", "must hold integers"),
        ("x[i, i.T]", "do not broadcast"),
        ("m[0] = s[0]", "do not broadcast"),
        ("m[0] = v[:0]", "empty"),
        ("m @ m", "cannot multiply"),
        ("n @ n", "cannot multiply"),
        ("np.einsum('ij,jk', m, m)", "do not suit"),
        ("np.einsum('ij->k', m)", "do not suit"),
        ("np.concatenate([m, s[:0]])", "cannot concatenate"),
        ("np.split(v, 2)", "cannot split"),
    ],
)
def test_what_a_graph_cannot_do_is_named(code, message):
    fn, args = as_function(code)
    with pytest.raises(Error, match=message) as caught:
        graph_of(fn, *args)
    assert str(caught.value).startswith("<string>:2: ")
    assert not isinstance(caught.value, AttributeError)


def test_emath_runs_on_real_numbers_with_a_warning():
    with pytest.warns(UserWarning, match="np.emath.sqrt runs as np.sqrt"):
        assert tpusim.run(np.emath.sqrt, np.float32([4, 9])).output.tolist() == [2, 3]
