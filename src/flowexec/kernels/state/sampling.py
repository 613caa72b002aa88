"""Define the random ops. Each node's kernel keeps a generator for the life of a session."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.context import ComputeContext, ConstructionContext
from flowexec.core.ops.inference import InferenceContext, ShapeFn, unchanged_shape
from flowexec.core.ops.kernel import OpKernel
from flowexec.core.system.forks import ForkAware
from flowexec.core.types.arrays import QUIET, convert
from flowexec.core.types.dims import as_int
from flowexec.core.types.dtypes import FLOATS, REALS, Array, DType, DTypeLike, accumulator, as_dtype
from flowexec.graph.building import IntsLike, add_node, all_or_nothing, int_vector
from flowexec.graph.operands import holds_tensors
from flowexec.graph.tensor import Tensor, TensorLike
from flowexec.kernels.builders import as_tensor, checked_int32, in_dtype
from flowexec.kernels.define import builtin_class, type_attr
from flowexec.kernels.inputs import known_shape, known_size, require_rank

if TYPE_CHECKING:
    from numpy.random import Generator

_Draw: TypeAlias = Callable[..., Array]

_SHAPE_TYPE = "T: {int32, int64}"

RANDOM_OPS: set[str] = set()


class _Sampler(OpKernel, ForkAware):
    """A kernel that calls `draw(generator, dtype, *inputs)` on inputs that inference has accepted.

    A seed has many independent streams, and the session says which one a call draws from. That
    keeps the copies of a session, in forked children or on a cluster, from repeating each other.
    """

    draw: _Draw

    def __init__(self, ctx: ConstructionContext) -> None:
        # This is zero if both attrs are, which asks for fresh entropy.
        self._seed = ctx.get_attr("seed") % 2**64 << 64 | ctx.get_attr("seed2") % 2**64
        ForkAware.__init__(self)

    def _reset_threads(self) -> None:
        self._lock = threading.Lock()
        self._start_stream(())  # The old generator's own lock may be held after a fork.

    def _start_stream(self, stream: tuple[int, ...]) -> None:
        seeds = np.random.SeedSequence([0, self._seed] if self._seed else None, spawn_key=stream)
        self._stream, self._generator = stream, np.random.default_rng(seeds)

    def compute(self, ctx: ComputeContext) -> None:
        inputs = [ctx.input(index) for index in range(ctx.num_inputs)]
        with self._lock:  # Concurrent steps must not interleave their draws.
            if self._seed and (stream := ctx._call.random_stream()) != self._stream:
                self._start_stream(stream)
            dtype = ctx.expected_output_dtype(0)
            drawn = QUIET.copy().run(self.draw, self._generator, dtype, *inputs)
        ctx.set_output(0, drawn)


def _random_op(
    name: str, inputs: Sequence[str], dtype: str, attrs: Sequence[str], shape_fn: ShapeFn
) -> Callable[[_Draw], _Draw]:
    """Register a random op, and return a decorator that makes a draw function its kernel."""
    declare = builtin_class(
        name,
        inputs=inputs,
        outputs=[f"output: {dtype}"],
        attrs=["seed: int = 0", "seed2: int = 0", *attrs],
        shape_fn=shape_fn,
    )

    def register(draw: _Draw) -> _Draw:
        RANDOM_OPS.add(name)
        declare(type(name, (_Sampler,), {"draw": staticmethod(draw)}))
        return draw

    return register


def _seeds(seed: int | None) -> dict[str, Any]:
    """Convert a builder's seed to attrs. `seed2` is 1, since the ops take two zeros for no seed."""
    if seed is None:
        return {}
    if (number := as_int(seed)) is None or not -(2**63) <= number < 2**63:
        raise InvalidArgumentError(f"the seed must be None or an int that fits int64, not {seed!r}")
    return {"seed": number, "seed2": 1}


def _parameter(value: TensorLike, sizes: Any, dtype: DTypeLike) -> Tensor:
    """Return a bound, a mean or a deviation as a scalar tensor, or broadcast to `sizes`.

    The broadcast refuses a parameter that is larger than `sizes`, whose results would share a draw.
    """
    if not holds_tensors(value) and not np.isfinite(convert(value, as_dtype(dtype))).all():
        raise InvalidArgumentError(f"a distribution takes finite numbers, not {value!r}")
    tensor = as_tensor(value, dtype)
    return tensor if tensor.shape.rank == 0 else add_node("BroadcastTo", tensor, sizes)


def _given_shape(c: InferenceContext) -> None:
    c.set_output(0, known_shape(c, 0, "shape"))


def _random_floats(name: str) -> Callable[[_Draw], _Draw]:
    attrs = [type_attr("dtype", FLOATS), _SHAPE_TYPE]
    return _random_op(name, ["shape: T"], "dtype", attrs, _given_shape)


@_random_floats("RandomUniform")
def _uniform(generator: Generator, dtype: DType, shape: Array) -> Array:
    values: Array = generator.random(shape.tolist(), accumulator(dtype))
    if values.dtype != dtype:  # Truncate to the digits that fit, since rounding could give 1.
        steps = 2**11 if dtype == np.float16 else 2**8
        values = np.asarray(np.floor(values * steps) / steps, dtype)
    return values


def _uniform_int_shape(c: InferenceContext) -> None:
    require_rank(c.input(1), "minval", 0)
    require_rank(c.input(2), "maxval", 0)
    _given_shape(c)


@_random_op(
    "RandomUniformInt",
    ["shape: T", "minval: Tout", "maxval: Tout"],
    "Tout",
    ["Tout: {int32, int64}", _SHAPE_TYPE],
    _uniform_int_shape,
)
def _uniform_int(
    generator: Generator, dtype: DType, shape: Array, low: Array, high: Array
) -> Array:
    if low >= high and shape.all():
        raise InvalidArgumentError(f"minval must be below maxval, but they are {low} and {high}")
    return np.asarray(generator.integers(int(low), int(high), shape.tolist(), dtype))


def random_uniform(
    shape: IntsLike,
    minval: TensorLike = 0,
    maxval: TensorLike | None = None,
    *,
    dtype: DTypeLike = "float32",
    seed: int | None = None,
    name: str | None = None,
) -> Tensor:
    """Draw numbers uniformly from `minval` up to but not including `maxval`.

    `maxval` is 1 by default, and is required for integers. The bounds broadcast to `shape`. Each
    step draws new numbers. With a `seed`, every session gives the same sequence of draws, as long
    as the version of NumPy is the same.
    """
    with all_or_nothing("RandomUniform", name, shape, minval, maxval):
        sizes, dtype, seeds = int_vector(shape), as_dtype(dtype), _seeds(seed)
        if dtype.kind in "iu":
            if maxval is None:
                raise InvalidArgumentError(f"random {dtype} values need a maxval")
            attrs = {"Tout": dtype, **seeds}
            return add_node("RandomUniformInt", sizes, minval, maxval, name=name, **attrs)
        if maxval is None and type(minval) in (int, float) and minval == 0:
            return add_node("RandomUniform", sizes, dtype=dtype, name=name, **seeds)
        low, high = (_parameter(x, sizes, dtype) for x in (minval, 1 if maxval is None else maxval))
        wide = accumulator(dtype)
        unit = add_node("RandomUniform", sizes, dtype=wide, **seeds)
        start, stop = in_dtype(low, wide), in_dtype(high, wide)
        # The bounds are halved first, since the distance between them may overflow.
        values = in_dtype((start * 0.5 + unit * (stop * 0.5 - start * 0.5)) * 2, dtype)
        # A value that rounds up to maxval becomes minval, to which nothing rounds up.
        return add_node("SelectV2", values == high, low, values, name=name)


@_random_floats("RandomStandardNormal")
def _normal(generator: Generator, dtype: DType, shape: Array) -> Array:
    return np.asarray(generator.standard_normal(shape.tolist(), accumulator(dtype)), dtype)


@_random_floats("TruncatedNormal")
def _truncated_normal(generator: Generator, dtype: DType, shape: Array) -> Array:
    values = np.empty(math.prod(shape.tolist()), dtype)
    pending = np.arange(len(values))
    while len(pending):
        values[pending] = drawn = _normal(generator, dtype, np.array(pending.shape))
        pending = pending[np.abs(drawn) >= 2]
    return values.reshape(shape.tolist())


def _build_normal(
    op: str,
    shape: IntsLike,
    mean: TensorLike,
    stddev: TensorLike,
    dtype: DTypeLike,
    seed: int | None,
    name: str | None,
) -> Tensor:
    with all_or_nothing(op, name, shape, mean, stddev):
        sizes = int_vector(shape)
        standard = add_node(op, sizes, dtype=dtype, **_seeds(seed))
        centre, deviation = (_parameter(x, sizes, dtype) for x in (mean, stddev))
        return add_node("AddV2", standard * deviation, centre, name=name)


def random_normal(
    shape: IntsLike,
    mean: TensorLike = 0,
    stddev: TensorLike = 1,
    *,
    dtype: DTypeLike = "float32",
    seed: int | None = None,
    name: str | None = None,
) -> Tensor:
    """Draw numbers from a normal distribution.

    Seeds and broadcasting are as in `random_uniform`.
    """
    return _build_normal("RandomStandardNormal", shape, mean, stddev, dtype, seed, name)


def truncated_normal(
    shape: IntsLike,
    mean: TensorLike = 0,
    stddev: TensorLike = 1,
    *,
    dtype: DTypeLike = "float32",
    seed: int | None = None,
    name: str | None = None,
) -> Tensor:
    """Draw numbers from a normal distribution, keeping only those within two `stddev` of `mean`.

    A number that lies two `stddev` or more away is drawn again. Seeds and broadcasting are as in
    `random_uniform`.
    """
    return _build_normal("TruncatedNormal", shape, mean, stddev, dtype, seed, name)


@_random_op("RandomShuffle", ["value: T"], "T", ["T: type"], unchanged_shape)
def _shuffle(generator: Generator, dtype: DType, x: Array) -> Array:
    return x[generator.permutation(len(x))] if x.ndim else x.copy()


def random_shuffle(x: TensorLike, *, seed: int | None = None, name: str | None = None) -> Tensor:
    """Return the rows of `x` in a random order. Seeds are as in `random_uniform`."""
    with all_or_nothing("RandomShuffle", name, x):
        return add_node("RandomShuffle", x, name=name, **_seeds(seed))


def _multinomial_shape(c: InferenceContext) -> None:
    require_rank(c.input(0), "logits", 2)
    if c.input(0)[1] == 0:
        raise InvalidArgumentError("logits must have at least one class")
    c.set_output(0, [c.input(0)[0], known_size(c, 1, "num_samples")])


@_random_op(
    "Multinomial",
    ["logits: T", "num_samples: int32"],
    "output_dtype",
    [type_attr("T", REALS), "output_dtype: {int32, int64} = DT_INT64"],
    _multinomial_shape,
)
def _multinomial(generator: Generator, dtype: DType, logits: Array, count: Array) -> Array:
    scores = logits.astype(np.float64)
    largest = scores.max(1, keepdims=True)
    if not (usable := np.isfinite(largest)).all():
        raise InvalidArgumentError(
            f"row {usable.argmin()} of logits has a NaN or +inf, or nothing but -inf"
        )
    totals = np.exp(scores - largest).cumsum(1)
    # Complex numbers sort by their real part first, so one search serves all rows, exactly.
    rows = np.arange(len(scores))[:, None]
    edges = rows + 1j * (totals / totals[:, -1:])
    draws = rows + 1j * generator.random((len(scores), int(count)))
    classes: Array = edges.ravel().searchsorted(draws, "right") - rows * scores.shape[1]
    return classes.astype(dtype, copy=False)


def random_categorical(
    logits: TensorLike,
    num_samples: int | Tensor,
    *,
    dtype: DTypeLike = "int64",
    seed: int | None = None,
    name: str | None = None,
) -> Tensor:
    """Draw `num_samples` classes for each row of `logits`, with the probabilities of its softmax.

    `logits` has shape `[batch, classes]`, and a logit of -inf rules its class out. Seeds are as in
    `random_uniform`.
    """
    with all_or_nothing("Multinomial", name, logits, num_samples):
        count = checked_int32(num_samples, "num_samples")
        return add_node("Multinomial", logits, count, output_dtype=dtype, name=name, **_seeds(seed))
