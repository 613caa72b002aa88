"""Define the random ops that take their seed as an input, and give the same numbers as TensorFlow.

The numbers come from the counter-based generator Philox4x32-10 (Salmon and others, 2011). NumPy has
only its 64-bit relative, which gives other numbers.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from flowexec.core.errors import InvalidArgumentError, UnimplementedError
from flowexec.core.ops.inference import InferenceContext
from flowexec.core.types.dtypes import FLOATS, Array, DType, accumulator
from flowexec.core.types.shapes import Shape
from flowexec.kernels.define import builtin, type_attr
from flowexec.kernels.inputs import (
    ints,
    known_shape,
    require_rank,
    require_shape,
    require_sizes,
    scalar_shape,
)

_MULTIPLIERS = np.uint64(0xD2511F53), np.uint64(0xCD9E8D57)
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
_SCRAMBLING_KEY = 0x02461E29_3EC8F720
_PHILOX, _AUTOMATIC = 1, 3
_LOW = 2**32 - 1
_FRACTION_BITS = {"bfloat16": 7, "float16": 10, "float32": 23, "float64": 52}
# A truncated draw has 256 words to itself. It needs more than these with a chance below 1e-30.
_TRUNCATED_WORDS, _TRUNCATED_BLOCKS_TRIED = 256, 16


class _Stream(NamedTuple):
    """A position in the Philox sequence of one key."""

    key: int  # It has 64 bits.
    counter: int  # It has 128 bits.

    def blocks(self, offsets: Array) -> Array:
        """Return four 32-bit words, along a new last axis, for each offset from the counter."""
        low = offsets.astype(np.uint64) + np.uint64(self.counter % 2**64)
        high = (low < np.uint64(self.counter % 2**64)) + np.uint64(self.counter >> 64)
        a, b, c, d = low & _LOW, low >> 32, high & _LOW, high >> 32
        for step in range(10):
            first = (self.key + step * _KEY_STEPS[0]) & _LOW
            second = ((self.key >> 32) + step * _KEY_STEPS[1]) & _LOW
            x, y = a * _MULTIPLIERS[0], c * _MULTIPLIERS[1]
            a, b, c, d = (y >> 32) ^ b ^ first, y & _LOW, (x >> 32) ^ d ^ second, x & _LOW
        return np.stack([a, b, c, d], -1).astype("<u4")

    def words(self, count: int, dtype: DType) -> Array:
        """Return at least `count` words, in whole blocks, each wide enough for a `dtype`."""
        width = max(dtype.itemsize, 4)
        return self.blocks(np.arange(-(-count * width // 16))).reshape(-1).view(f"<u{width}")


def _seeded(seed: Array) -> _Stream:
    """Return the stream for a seed of two integers, which are first scrambled into a key."""
    require_shape(Shape(seed.shape), "seed", [2])
    first, second = (x % 2**64 for x in seed.tolist())
    mixed = _Stream(_SCRAMBLING_KEY, first | second << 64).blocks(np.arange(1))
    key, high = mixed.reshape(-1).view("<u8").tolist()
    return _Stream(key, high << 64)


def _keyed(key: Array, counter: Array, algorithm: Array) -> _Stream:
    _check_key(*(Shape(x.shape) for x in (key, counter, algorithm)))
    if algorithm not in (_PHILOX, _AUTOMATIC):
        raise UnimplementedError(f"of the algorithms, only Philox is supported, not {algorithm}")
    low, high = counter[:2].tolist()
    return _Stream(key.item(), low | high << 64)


def _check_key(key: Shape, counter: Shape, algorithm: Shape) -> None:
    require_shape(key, "key", [1])
    require_rank(counter, "counter", 1)
    require_rank(algorithm, "alg", 0)
    if counter.dims and counter[0] in (0, 1):
        raise InvalidArgumentError(f"counter must have two elements, but has shape {counter}")


def _unit(words: Array, dtype: DType) -> Array:
    """Return floats in [0, 1) whose digits are the low bits of `words`."""
    if dtype.itemsize == 8:  # Here the first of two words is the high one.
        words = words << 32 | words >> 32
    steps = 1 << _FRACTION_BITS[dtype.name]
    return np.asarray((words & steps - 1).astype(accumulator(dtype)) / steps, dtype)


def _box_muller(words: Array, dtype: DType) -> Array:
    """Turn each pair of `words` into two normally distributed floats."""
    wide = accumulator(dtype)
    pairs = _unit(words, wide).reshape(-1, 2)
    radius = np.sqrt(-2 * np.log(np.maximum(pairs[:, 0], 1e-7)))
    angle = (2 * math.pi * pairs[:, 1].astype(np.float64)).astype(wide)
    return np.stack([np.sin(angle) * radius, np.cos(angle) * radius], 1).reshape(-1)


def _uniform(stream: _Stream, count: int, dtype: DType) -> Array:
    return _unit(stream.words(count, dtype), dtype)


def _normal(stream: _Stream, count: int, dtype: DType) -> Array:
    return _box_muller(stream.words(count, dtype), dtype).astype(dtype)


def _truncated_normal(stream: _Stream, count: int, dtype: DType) -> Array:
    width = max(dtype.itemsize, 4)
    size = 16 // width  # This many numbers are drawn together.
    starts = np.arange(-(-count // size)) * (size * _TRUNCATED_WORDS // 4)
    blocks = stream.blocks(starts[:, None] + np.arange(_TRUNCATED_BLOCKS_TRIED))
    tried = _box_muller(blocks.reshape(-1).view(f"<u{width}"), dtype)
    tried = tried.reshape(len(starts), size * _TRUNCATED_BLOCKS_TRIED)
    accepted = np.argsort(np.abs(tried) >= 2, axis=1, kind="stable")[:, :size]
    return np.take_along_axis(tried, accepted, 1).reshape(-1).astype(dtype)


def _any_ints(stream: _Stream, count: int, dtype: DType) -> Array:
    return stream.words(count, dtype).astype(dtype)


def _ints_between(stream: _Stream, count: int, dtype: DType, low: Array, high: Array) -> Array:
    require_rank(low.shape, "minval", 0)
    require_rank(high.shape, "maxval", 0)
    if low >= high and count:
        raise InvalidArgumentError(f"minval must be below maxval, but they are {low} and {high}")
    offsets: Array = stream.words(count, dtype) % max(high.item() - low.item(), 1)
    return np.asarray(offsets.astype(dtype) + low)


_Draw: TypeAlias = Callable[..., Array]


def _cost(inputs: list[tuple[int, ...]], output: tuple[int, ...]) -> int:
    return 64 * math.prod(output)


def _define(name: str, draw: _Draw, dtypes: str, bounds: tuple[str, ...] = ()) -> None:
    """Register an op that takes a seed, and its second version, which takes a key and a counter."""

    def shape_fn(c: InferenceContext) -> None:
        if c.num_inputs == 2 + len(bounds):
            require_shape(c.input(1), "seed", [2])
        else:
            _check_key(*map(c.input, range(1, 4)))
        for index, bound in enumerate(bounds, c.num_inputs - len(bounds)):
            require_rank(c.input(index), bound, 0)
        c.set_output(0, known_shape(c, 0, "shape"))

    def kernel(shape: Array, *others: Array, dtype: DType) -> Array:
        split = len(others) - len(bounds)
        stream = _seeded(others[0]) if split == 1 else _keyed(*others[:split])
        require_sizes(sizes := ints(shape, "shape", 1), "a size in shape")
        count = math.prod(sizes)
        return draw(stream, count, dtype, *others[split:])[:count].reshape(sizes)

    limits = [f"{bound}: dtype" for bound in bounds]
    common: dict[str, Any] = {"outputs": ["output: dtype"], "shape_fn": shape_fn, "cost": _cost}
    builtin(
        f"fx.{name}",
        inputs=["shape: T", "seed: Tseed", *limits],
        attrs=[dtypes, "T: {int32, int64} = DT_INT32", _SEED_TYPE],
        **common,
    )(kernel)
    builtin(
        f"fx.{name}V2",
        inputs=["shape: Tshape", "key: uint64", "counter: uint64", "alg: int32", *limits],
        attrs=[dtypes, "Tshape: {int32, int64} = DT_INT32"],
        **common,
    )(kernel)


_SEED_TYPE = "Tseed: {int32, int64} = DT_INT64"
_FLOAT_TYPE = f"{type_attr('dtype', FLOATS)} = DT_FLOAT"
_INT_TYPE = "dtype: {int32, int64, uint32, uint64}"

_define("StatelessRandomUniform", _uniform, _FLOAT_TYPE)
_define("StatelessRandomNormal", _normal, _FLOAT_TYPE)
_define("StatelessTruncatedNormal", _truncated_normal, _FLOAT_TYPE)
_define("StatelessRandomUniformFullInt", _any_ints, f"{_INT_TYPE} = DT_UINT64")
_define("StatelessRandomUniformInt", _ints_between, _INT_TYPE, ("minval", "maxval"))


def _key_counter_shape(c: InferenceContext) -> None:
    require_shape(c.input(0), "seed", [2])
    for index, shape in enumerate([[1], [2], []][: c.num_outputs]):
        c.set_output(index, shape)


_FROM_SEED: dict[str, Any] = {
    "inputs": ["seed: Tseed"],
    "attrs": [_SEED_TYPE],
    "shape_fn": _key_counter_shape,
}
_KEY_COUNTER = "key: uint64", "counter: uint64"


@builtin("fx.StatelessRandomGetKeyCounter", outputs=_KEY_COUNTER, **_FROM_SEED)
def _key_counter(seed: Array) -> tuple[Array, Array]:
    key, counter = _seeded(seed)
    return np.array([key], np.uint64), np.array([0, counter >> 64], np.uint64)


@builtin("fx.StatelessRandomGetAlg", outputs=["alg: int32"], shape_fn=scalar_shape)
def _algorithm() -> Array:
    return np.array(_PHILOX, np.int32)


@builtin("fx.StatelessRandomGetKeyCounterAlg", outputs=[*_KEY_COUNTER, "alg: int32"], **_FROM_SEED)
def _key_counter_algorithm(seed: Array) -> tuple[Array, ...]:
    return *_key_counter(seed), _algorithm()
