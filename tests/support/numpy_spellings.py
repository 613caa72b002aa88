"""NumPy code, as text, and a comparison of what it gives on arrays and on tensors."""

import warnings

import numpy as np

import flowexec as fx
from support.ops import COMPLEX, INTEGERS

DTYPES = ["bool", *INTEGERS, "float16", "float32", "float64", *COMPLEX]
UFUNCS = sorted(
    {x.__name__ for x in vars(np).values() if isinstance(x, np.ufunc) and not x.signature}
    - {"isnat"}
)

# In a spelling, `x` and `y` have one shape and dtypes of their own, `v` is as long as their last
# axis, and `i` has their shape and holds positions along that axis. Spellings are parted by `;`.
_MOVES = """
x.ravel(); x.flatten(); x.reshape(-1); x.reshape(1, -1); np.reshape(x, (-1, 1)); x.reshape(())
x.transpose(); x.transpose(1, 0); x.transpose((2, 0, 1)); np.transpose(x, [-1, 0]); x.mT
x.swapaxes(0, -1); np.moveaxis(x, 0, -1); np.moveaxis(x, [0, 1], [-1, 0]); np.rollaxis(x, -1)
np.rollaxis(x, 0, 2); np.expand_dims(x, -1); np.expand_dims(x, (0, -1)); x.squeeze()
x[None].squeeze(0); np.squeeze(x, ()); x.squeeze(-1); np.atleast_1d(x); np.atleast_2d(x, v)
np.atleast_3d(x); np.broadcast_to(x, (2, 3, 4)); np.broadcast_arrays(x, v, 1.5); x.copy()
np.meshgrid(v, x); np.meshgrid(v, v, [1, 2], indexing='ij'); np.meshgrid(v, x, sparse=True)
np.flip(x); np.flip(x, -1); np.flip(x, (0, 1)); np.flipud(x); np.fliplr(x); np.rot90(x)
np.rot90(x, 2); np.rot90(x, -1, (-1, 0)); np.roll(x, 2); np.roll(x, -5, -1)
np.roll(x, (1, 2), (0, -1)); np.roll(x, 1, (0, 1)); np.roll(x, (1, 2), 0)
np.concatenate([x, y]); np.concatenate((x, y, x), -1); np.concatenate([x, v, 2], axis=None)
np.concatenate([x]); np.concatenate([v, [1, 2]]); np.concatenate([x, y], dtype='float64')
np.stack([x, y]); np.stack([x, y], axis=-1); np.stack([x, 1]); np.hstack([x, y]); np.hstack([v, 1])
np.vstack([x, v]); np.dstack([x, y]); np.column_stack([x, y]); np.append(x, 1); np.append(x, y, 0)
np.split(x, 2, -1); np.split(x, [1, 3], -1); np.split(x, [-1, 9, 1]); np.array_split(x, 3, -1)
np.array_split(x, [2]); np.hsplit(x, 2); np.vsplit(x, [1]); np.dsplit(x, 2)
np.tile(x, 2); np.tile(x, (2, 1, 1, 3)); np.tile(x, (0, 2)); np.tile(x, ()); np.repeat(x, 2)
x.repeat(3, 0); np.repeat(x, 0, -1); np.repeat(x, [2], -1); np.repeat(x, [1, 0, 2, 1], -1)
np.repeat(v, np.abs(i[(0,) * (i.ndim - 1)])); np.repeat(x, -1); np.repeat(v, i.ravel()[:4])
np.pad(x, 1); np.pad(x, (1, 2), constant_values=1); np.pad(x, [(0, 1), (2, 0)], 'constant')
np.pad(x, [[1], [2]], constant_values=((1, 2), (3, 4))); np.pad(x, 1, constant_values=(2.5, 0))
np.pad(x, (2, 1), 'edge'); np.pad(x, (2, 9), mode='reflect'); np.pad(x, (9, 1), 'symmetric')
np.pad(x, (5, 11), 'wrap'); np.pad(x, 1, 'reflect'); np.pad(x, 0, 'edge'); np.pad(x, -1)
np.take(x, i); x.take(i, -1); x.take([-1, 0], 0); np.take(x, -1); x.take(7, -1); x.take([], 0)
x.take([9, -7], -1, mode='wrap'); np.take(x, i * 3, -1, mode='clip'); np.take(x, i * 5, -1)
np.take_along_axis(x, i, -1); np.take_along_axis(x, np.argsort(y, 0, stable=True), 0)
np.take_along_axis(x, i[:1], -1); np.take_along_axis(x[:1], i, -1)
np.take_along_axis(x, i.ravel(), None); np.take_along_axis(x, i + 4, -1)
np.sort(x); np.sort(x, 0); np.sort(x, None); np.sort(x, kind='stable'); x.argsort(kind='stable')
np.argsort(x, 0, stable=True); np.argsort(x, None, 'stable')
np.searchsorted(np.sort(x, None), y); np.sort(v).searchsorted(x, 'right')
np.searchsorted([0, 1, 2], x); np.searchsorted(np.sort(v), 1)
np.nonzero(x); x.nonzero(); np.where(x); np.argwhere(x); np.flatnonzero(x)
np.triu(x); np.triu(x, 1); np.tril(x, -1); np.tril(x, k=7); np.triu(x, -7)
np.diag(x); np.diag(x, 1); np.diag(x, -2); x.diagonal(); np.diagonal(x, 1, -1, 0); x.diagonal(9)
np.zeros_like(x); np.ones_like(x); np.zeros_like(x, dtype=float); np.ones_like(x, 'int8')
np.full_like(x, 2.7); np.full_like(x, v); np.full_like(x, 300); np.ones_like(x, shape=(2, 1))
np.where(x, x, y); np.where(x, y, 0); np.where(y, 1.5, x); np.where(x, 1, 0); np.where(x, 1.0, 0)
np.where(x, v, np.float32(2)); np.where(True, x, [1]); np.select([x != 0, y != 0], [x, y], 3)
x.real; x.imag; x.conj(); x.astype(bool); x.astype('float'); x.astype(np.float16); x.astype(complex)
np.isin(x, v); np.isin(x, [0, 1], invert=True); np.isposinf(x); np.isneginf(x); np.nan_to_num(x)
np.nan_to_num(x, nan=1, posinf=2, neginf=-3); np.fix(x); np.round(x); x.round(1); np.round(x, -1)
x.clip(0, 1); np.clip(x, y, v); np.clip(x, -0.5, 2.5); np.clip(x, None, 2); x.clip(min=1)
np.clip(x, 2, 1); np.clip(x, -300, 300); np.clip(x, np.nan, 1); np.clip(x, np.int8(1), None)
np.isclose(x, y); np.isclose(x, 1, atol=1); np.isclose(x, x, equal_nan=True); np.allclose(x, y)
np.isclose(2.0, x, rtol=0.5); np.diff(x); np.diff(x, 2, 0); np.diff(x, prepend=0)
np.diff(x, append=y); np.diff(x, 0)
x.max(); x.min(0); np.max(x, -1, keepdims=True); np.amin(x, (0, -1)); x.max(initial=1); x.max(())
np.min(x, 0, None, True, 2); np.ptp(x); np.ptp(x, -1); np.maximum.reduce(x); np.nanmax(x)
np.nanmin(x, -1); x.argmax(); x.argmin(); x.argmax(0); np.argmin(x, -1, keepdims=True)
x.argmax(keepdims=True); np.nanargmax(x); np.nanargmin(x, -1); x.any(); x.all(); x.any(0)
np.all(x, -1, keepdims=True); np.count_nonzero(x, 0); np.logical_or.reduce(x, None)
np.subtract.outer(x, v); np.add.outer(x, 1); np.outer(x, v); np.add(x, y, dtype='float64')
np.multiply(x, 2, dtype='int16'); np.maximum(x, [1, 0, 2, 1]); np.add(v, [v[0], 1, 2, 3])
np.power(x, 2); np.power(x, 0.5); np.power(x, -1); np.power(2, x); np.power(x, 3)
np.floor_divide(x, 0.1); np.floor_divide(x, 3); np.floor_divide(x, 0); np.remainder(x, -3)
np.fmod(x, 3); np.left_shift(x, 2); np.right_shift(x, 64); np.less(x, 300); np.greater(-1, x)
np.equal(x, 2**70); np.add(x, 300); np.add(x, True); np.multiply(x, 1j); np.divide(1, x)
np.logical_and(x, 2.5); np.add(x, np.float64(1)); np.maximum(np.float64(0), x); np.angle(x)
np.maximum.accumulate(x, -1); np.logical_or.accumulate(x); np.subtract.accumulate(x, axis=-1)
"""
# The last bits of these depend on the order of adding.
_SUMS = """
x.sum(); x.sum(0); np.sum(x, (0, -1), keepdims=True); x.sum(dtype='int8'); x.sum(()); x.sum(5)
np.sum(x, -1, 'complex128', None, True); x.sum(initial=2); x.sum(dtype=bool); np.add.reduce(x)
x.prod(); np.prod(x, -1, initial=2); x.cumsum(); x.cumsum(0); np.cumsum(x, -1, dtype=bool)
x.cumprod(-1); np.add.accumulate(x); np.nansum(x); np.nanprod(x, -1); np.nancumsum(x)
np.nancumprod(x, -1); x.trace(); np.trace(x, 1, -2, -1)
x.mean(); x.mean(-1); np.mean(x, (0, 1), keepdims=True); x.mean(dtype='float32')
x.mean(-1, 'int32'); x.var(); x.var(-1, ddof=1); np.var(x, (0, -1), keepdims=True); x.std()
np.std(x, -1, ddof=0.5); x.var(ddof=9); np.std(x, correction=1); x.var(dtype='float64')
np.nanmean(x); np.nanmean(x, -1); np.nanvar(x, -1); np.nanstd(x, ddof=1); np.average(x)
np.average(x, -1, [1, 2, 3, 4]); np.average(x, weights=np.abs(i)); np.average(x, -1, i * 0)
np.median(x); np.median(x, -1); np.median(x, (0, -1), keepdims=True); np.median(x, 0)
np.linalg.norm(x); np.linalg.norm(x, axis=-1, keepdims=True); np.linalg.norm(x, keepdims=True)
np.linalg.norm(x, 1); np.linalg.norm(x, np.inf); np.linalg.norm(x, -np.inf); np.linalg.norm(x, -1)
np.linalg.norm(x, 0, -1); np.linalg.norm(x, 3, 0); np.linalg.norm(x, 'fro'); np.linalg.norm(v, 2)
np.linalg.norm(x, 1, (-1, 0)); np.linalg.norm(x, None, (0, 1)); np.linalg.vector_norm(x, ord=1)
np.matmul(x, v); np.matmul(x, y.mT); np.matmul(v, y.T); np.matmul(x, np.ones((4, 2))); x.dot(v)
np.dot(x, y.T); np.dot(x, 2); np.dot(x, y.mT); np.dot(np.ones(4, 'int8'), v); np.inner(x, y)
np.vdot(x, y); np.vecdot(x, v); np.linalg.vecdot(x, y, axis=0); np.tensordot(x, v, 1)
np.tensordot(x, y); np.tensordot(x, v, 0); np.tensordot(x, y, (0, 0))
np.tensordot(x, y, ([0, -1], [0, -1])); np.einsum('...i,i', x, v); np.einsum('ij,kj', x, y)
np.einsum('ij->j', x); np.einsum('bA', x); np.einsum('ii', x); np.einsum('ij, ij, j -> i', x, y, v)
np.einsum('i...,i...->i', x[:1], y); np.einsum('ij,ij->ij', x[:1], y, optimize=True)
np.einsum(x, [..., 0], v, [0], [...]); np.einsum(x, [30, 1]); np.einsum('...,...', x, 2)
"""
# In these, `x` is a matrix, and `n` and `m` are the sizes in its shape.
_WITH_SIZES = """
x.reshape(m, n); x.reshape(x.size); np.broadcast_to(x, (2, n, m)); np.tile(x, (m, 1))
np.repeat(x, n); np.repeat(x, n - 2, 1); np.repeat(x[:, :2], [n, 1], 1); np.roll(x, -n, 1)
np.pad(x, ((0, 0), (0, -m % 4))); np.pad(x[:, :1], (0, n), constant_values=m)
np.split(x, [m // 2, n], 1); np.take(x, [0, n - 1]); np.take(x, [[m - 1, 0, 0]])
np.triu(x, m - n); np.diagonal(x, m - n); np.diag(x, -n); np.diag(x.ravel(), n - 2)
np.append(x, [n, m]); np.append(x, x.shape); np.isin(x, [n, m]); np.searchsorted([0, n], x)
np.multiply(x[..., None], [m, n, 0.5]); np.add(x[..., None], np.array([m, n])); np.add(x, n)
np.divide(m, x); np.maximum(x, n - 2); np.less(x, n - 2); np.equal(100 * n, x); np.clip(x, 0, n)
np.clip(x, n - 2, 100 * n); np.add(x, 100 * n); np.logical_and(x, n); np.where(x, x, n)
np.where(n, x, 0); np.full_like(x, n); np.ones_like(x, shape=(m, n)); np.diff(x, prepend=n)
x.max(initial=n); x.astype(np.result_type(x, n))
"""
MOVES, SUMS, WITH_SIZES = (
    [x.strip() for x in text.strip().replace("\n", ";").split(";")]
    for text in (_MOVES, _SUMS, _WITH_SIZES)
)
# The shapes of these depend on the data, or for `squeeze`, on which sizes turn out to be 1.
_OPEN_SHAPES = "np.repeat(v,", "x.squeeze()"


def awkward(rng, dtype, shape, extremes=True):
    """Small numbers with ties, among which are zeros of both signs, NaN and the dtype's limits."""
    dtype = np.dtype(dtype)
    if dtype.kind == "c":
        result = np.empty(shape, dtype)
        result.real, result.imag = (awkward(rng, result.real.dtype, shape, extremes) for _ in "ri")
        return result
    if dtype.kind == "b":
        pool = [False, True]
    elif dtype.kind in "iu":
        limits = np.iinfo(dtype)
        pool = [x for x in (-7, -2, -1, 0, 0, 1, 1, 2, 3, 8, 64) if x >= limits.min]
        pool += [limits.min, limits.max, limits.max - 1] * extremes
    else:
        pool = [-7, -2.5, -1, -0.5, -0.0, 0, 0.5, 1, 1, 1.5, 2, 3, 8]
        pool += [np.nan, np.inf, -np.inf, 0.1] * extremes
    return np.asarray(rng.choice(np.array(pool, dtype), shape))


def operands(rng, first, second, shape, extremes=True):
    length = shape[-1] if shape else 1
    return {
        "x": awkward(rng, first, shape, extremes),
        "y": awkward(rng, second, shape, extremes),
        "v": awkward(rng, second, (length,), extremes),
        "i": np.asarray(rng.integers(-length, max(length, 1), shape)),
    }


def _declared(shape, sizes):
    if sizes == "named":
        return [f"n{size}" for size in shape]
    return shape if sizes == "static" else [None] * len(shape)


def _leaves(result):
    return list(result) if isinstance(result, list | tuple) else [result]


def _evaluate(code, operands):
    if {"n", "m"} & set(code.co_names):
        n, m = operands["x"].shape
        operands = {**operands, "n": n, "m": m}
    return eval(code, {"np": np, **operands})


def _assert_exact(shape, actual):
    """With named inputs, each size is an expression that holds, unless the data gave it a name."""
    assert shape
    assert None not in shape, shape
    declared = {name: int(name[1:]) for name in shape.names if "." not in name}
    for size, length in zip(shape, actual, strict=True):
        assert "." in str(size) or eval(str(size), declared) == length, shape


def compare(spelling, arrays, sizes="static", compiled=False):
    """Hold a spelling to NumPy. Return "same", "both fail", or the error that refused it."""
    code = compile(spelling, "<spelling>", "eval")
    arrays = {name: array for name, array in arrays.items() if name in code.co_names}
    with warnings.catch_warnings(action="ignore"):
        try:
            want = _evaluate(code, arrays)
        except (TypeError, ValueError, IndexError, ArithmeticError) as error:
            want = error
        with fx.Graph() as graph:
            inputs = {
                k: fx.placeholder(a.dtype, _declared(a.shape, sizes)) for k, a in arrays.items()
            }
            try:
                traced = _evaluate(code, inputs)
            except fx.InvalidArgumentError as error:
                return "both fail" if isinstance(want, Exception) else error
    with fx.Session(graph, optimize=compiled) as session:
        try:
            got = session.compile(_leaves(traced), list(inputs.values()))(*arrays.values())
        except fx.InvalidArgumentError:
            if isinstance(want, Exception):
                return "both fail"
            raise
    assert not isinstance(want, Exception), f"NumPy raises {want!r}"
    assert type(traced) is (type(want) if isinstance(want, list | tuple) else fx.Tensor)
    for tensor, actual, expected in zip(_leaves(traced), got, _leaves(want), strict=True):
        _assert_like(actual, np.asarray(expected), spelling, list(arrays.values()))
        assert tensor.dtype == actual.dtype
        tensor.shape.merge(actual.shape)
        if sizes == "named" and not spelling.startswith(_OPEN_SHAPES):
            _assert_exact(tensor.shape, actual.shape)
    return "same"


# These may give either zero of a tie, in NumPy too, or lose the sign of a zero as they add.
_ANY_ZERO = "max", "min", "clip", "ptp", "sort"


def _assert_like(got, want, spelling, inputs):
    assert (got.dtype, got.shape) == (want.dtype, want.shape), (got.dtype, got.shape, want)
    if want.dtype.kind not in "fc":
        np.testing.assert_array_equal(got, want)
        return
    eps = float(np.finfo(want.dtype).eps)
    if spelling in SUMS:
        scale = max(np.abs(x[np.isfinite(x)].astype(complex)).max(initial=1) for x in inputs)
        np.testing.assert_allclose(got, want, 16 * eps, 16 * eps * scale)
        return
    for part in (np.real, np.imag):
        np.testing.assert_allclose(part(got), part(want), 4 * eps)
        if not any(word in spelling for word in _ANY_ZERO):
            zeros = part(want) == 0
            np.testing.assert_array_equal(
                np.signbit(part(got))[zeros], np.signbit(part(want))[zeros]
            )
