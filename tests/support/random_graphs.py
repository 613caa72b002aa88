"""Random whole graphs of many ops.

Each node is tried on a sample feed as it is added, so the next can be made to fit it. Other sizes
may make the graph fail. Floats stay small whole numbers, so the order of a sum does not matter.
"""

import contextlib

import numpy as np

import flowexec as fx
from support.ops import raw

DTYPES = ["float32"] * 6 + ["float64", "float64", "int32", "int64", "bool", "float16"]
SIZES = [1, 1, 2, 2, 3, 3, 4, 4, 5, 7, 8, 16, 17, 33, 70, 300]
_LARGEST = 60_000


@fx.op(inputs=["x: float32"], outputs=["y: float32"])
def users_negative(x):
    return -x


def small_numbers(rng, dtype, shape):
    return np.asarray(rng.integers(-2 * (dtype != "bool"), 3, shape)).astype(dtype)


class RandomGraph:
    """`inputs` gives each placeholder's axes, as indices into `sizes`."""

    def __init__(self, rng, length):
        self.rng, self.graph = rng, fx.Graph()
        self.sizes = rng.choice(SIZES, 4).tolist()
        self.inputs, self.samples, self.rounded = {}, {}, []
        self._fed = {}
        with self.graph, fx.Session(self.graph, optimize=False) as self._session:
            for _ in range(rng.integers(1, 4)):
                self._add_input()
            for _ in range(length):
                with contextlib.suppress(fx.OpError, _Misfit):
                    self._add_node()

    def feeds(self, sizes):
        """With new values, and with `sizes` wherever a placeholder leaves its size open."""
        feeds = self._fed.copy()
        for x, axes in self.inputs.items():
            declared = x.shape.as_list() if x.shape.rank else [None] * len(axes)
            shape = [size or sizes[axis] for size, axis in zip(declared, axes, strict=True)]
            feeds[x] = small_numbers(self.rng, x.dtype, shape)
        return feeds

    def sample(self, x):
        return self._session.run(x, self._fed)

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def chance(self, p):
        return bool(self.rng.random() < p)

    def _add_input(self):
        axes = self.rng.integers(0, 4, self.pick([0, 1, 2, 2, 2, 3, 3, 4, 4, 5])).tolist()
        while np.prod([self.sizes[axis] for axis in axes]) > _LARGEST / 4:
            axes.pop()
        real = [self.sizes[axis] for axis in axes]
        mixed = [self.pick([self.sizes[axis], f"d{axis}", None]) for axis in axes]
        x = fx.placeholder(
            self.pick(DTYPES), self.pick([real, mixed, mixed, [None] * len(axes), None])
        )
        self.inputs[x] = axes
        self.samples[x] = self._fed[x] = small_numbers(self.rng, x.dtype, real)

    def _add_node(self):
        tensors = list(self.samples)
        x = self.pick(tensors[-3:] if self.chance(0.8) else tensors)
        if x.dtype.kind != "f" and self.chance(0.5):
            x = self.pick([x for x in tensors if x.dtype.kind == "f"] or tensors)
        waits = [self.pick(tensors).node] if self.chance(0.06) else []
        with self.graph.control_dependencies(waits):
            y = self.pick(_MAKERS)(self, x, self.samples[x].shape)
        sample = self.sample(y)
        _require(sample.size <= _LARGEST and sample.ndim <= 6 and (sample.size or self.chance(0.1)))
        if sample.dtype.kind != "b" and np.abs(sample).max(initial=0) > 30:
            y = fx.minimum(fx.maximum(y, -5), 5)
            sample = self.sample(y)
        self.samples[y] = sample

    def constant(self, dtype, shape):
        _require(np.prod(shape) <= _LARGEST)
        if len(shape) and self.chance(0.3):  # Folding leaves views, in odd layouts.
            turned = fx.transpose(fx.constant(small_numbers(self.rng, dtype, shape[::-1])))
            return self.pick([turned, fx.flip(turned), fx.broadcast_to(turned[:1], list(shape))])
        return fx.constant(small_numbers(self.rng, dtype, shape))

    def operand(self, dtype, shape):
        """A constant, an earlier tensor or a new input."""
        like = [x for x, sample in self.samples.items() if sample.shape == tuple(shape)]
        if like and self.chance(0.7):
            x = self.pick(like)
            return x if x.dtype == dtype else fx.cast(x, dtype)
        if self.chance(0.7):
            return self.constant(dtype, shape)
        _require(np.prod(shape) <= _LARGEST)
        return self._fixed_input(small_numbers(self.rng, dtype, shape))

    def _fixed_input(self, value):
        x = fx.placeholder(value.dtype, self.pick([value.shape, [None] * value.ndim]))
        self._fed[x] = value
        return x

    def number(self, n):
        """`n`, as a constant, as a feed, or by arithmetic on a shape."""
        if self.chance(0.7):
            return n
        if self.chance(0.2):
            return self._fixed_input(np.array(n, np.int32))
        x = self.pick(list(self.samples))
        return fx.size(x) % 3 + (n - self.samples[x].size % 3)

    def axis(self, shape):
        _require(shape)
        return int(self.rng.integers(-len(shape), len(shape)))

    def whole(self, x):
        """`x`, which may be fetched, is rounded far from any tie."""
        _require(x.dtype in ("float32", "float64"))
        self.sample(x)
        self.rounded.append(x)
        return fx.floor(x * 2 + 0.3183)


class _Misfit(Exception):
    pass


def _require(condition):
    if not condition:
        raise _Misfit


def _partner(g, x, shape):
    kept = shape[g.rng.integers(len(shape) + 1) :] if g.chance(0.5) else shape
    return g.operand(x.dtype, [1 if g.chance(0.2) else size for size in kept])


def _as_floats(g, x, shape, rank):
    """With axes added until it has `rank` or more."""
    x = x if x.dtype in ("float32", "float64") else fx.cast(x, "float32")
    while len(shape) < rank:
        count = g.pick([1, 2, 3, 5])
        x, shape = x[..., None] * g.constant(x.dtype, [count]), (*shape, count)
    return x, shape


def _elementwise(g, x, shape):
    y = _partner(g, x, shape)
    if x.dtype == bool:
        return g.pick([fx.logical_and, fx.logical_or, fx.equal])(x, y)
    op = g.pick([fx.add, fx.add, fx.subtract, fx.multiply, fx.multiply, fx.maximum, fx.less])
    return op(x, y) if g.chance(0.7) else op(y, x)


def _unary(g, x, shape):
    return g.pick([fx.relu, fx.relu6, fx.negative, fx.abs, fx.square, fx.identity, fx.zeros_like])(
        x
    )


def _mixed(g, x, shape):
    return g.pick(
        [
            lambda: fx.cast(x, g.pick(DTYPES)),
            lambda: fx.cast(x, "float32"),
            lambda: fx.where(g.operand(np.dtype(bool), shape), x, _partner(g, x, shape)),
            lambda: fx.add_n([x, g.operand(x.dtype, shape), x]),
            lambda: fx.bias_add(x, g.operand(x.dtype, shape[-1:])),
            lambda: fx.bias_add(x, g.operand(x.dtype, shape[1:2]), data_format="NCHW"),
            lambda: fx.clip(x, -1, 2),
            lambda: fx.cast(x, "int32") // fx.cast(_partner(g, x, shape), "int32"),
        ]
    )()


def _reduction(g, x, shape):
    axis = g.pick([-1, -1, -1, None, g.axis(shape), sorted({0, g.axis(shape) % len(shape)})])
    reduce = g.pick([fx.sum, fx.sum, fx.max, fx.min, fx.mean])
    _require(x.dtype != "float16")
    y = reduce(x, axis, keepdims=g.chance(0.6))
    y = g.whole(y) if reduce is fx.mean else y
    return x - y if g.chance(0.4) else y


def _inexact(g, x, shape):
    x, shape = _as_floats(g, x, shape, 1)
    return g.whole(g.pick([fx.softmax, fx.softmax, fx.log_softmax, fx.tanh, fx.sigmoid])(x))


def _finished(g, x, shape):
    """A product, with what it may take over."""
    y = g.pick([_product, _windows, lambda *_: x])(g, x, shape)
    columns = g.sample(y).shape[-1:]
    for _ in range(g.rng.integers(1, 4)):
        vector = g.constant(y.dtype, g.pick([columns, columns, (), (1,)]))
        y = g.pick([fx.add, fx.subtract, fx.multiply, lambda y, _: fx.relu6(y)])(y, vector)
    if g.chance(0.6):
        return y
    vectors = [g.constant(np.dtype("float32"), columns) for _ in range(4)]
    return g.whole(fx.batch_norm(y, *vectors[:3], fx.abs(vectors[3]) + 1))


def _standardised(g, x, shape):
    """A product with a large mean, which is taken away before it is scaled."""
    x, shape = _as_floats(g, x, shape, 2)
    mean, size = float(g.rng.uniform(0.5, 0.9) // np.finfo(x.dtype).eps), g.pick([1, 1e20, 1e-20])
    y = (x + mean) @ np.eye(shape[-1], dtype=x.dtype)
    return g.whole((y - mean) * (0.1 * size) * (10 / size))


def _product(g, x, shape):
    x, shape = _as_floats(g, x, shape, 2)
    turn_a, turn_b = g.chance(0.2), g.chance(0.3)
    sizes = [shape[-2 if turn_a else -1], g.pick([*SIZES, shape[-2]])][:: -1 if turn_b else 1]
    batch = g.pick([(), shape[:-2], [1] * len(shape[:-2])])
    y = g.pick([g.operand(x.dtype, [*batch, *sizes])] * 4 + [x])
    if g.chance(0.15):
        y = g.pick(
            [
                fx.ones([fx.shape(x)[-1], 3], x.dtype),
                g.constant(x.dtype, [40, 5])[: fx.shape(x)[-1]],
            ]
        )
    return fx.matmul(x, y, transpose_a=turn_a, transpose_b=turn_b)


def _windows(g, x, shape):
    x, shape = _as_floats(g, x, shape, 4)
    _require(len(shape) == 4)
    layout, padding = g.pick(["NHWC", "NHWC", "NCHW"]), g.pick(["SAME", "VALID"])
    window, stride = g.rng.integers(1, 4, 2).tolist(), g.pick([1, 1, 2, 3])
    if g.chance(0.3):
        pool = g.pick([fx.max_pool, fx.avg_pool])
        return g.whole(pool(x, window, stride, padding, data_format=layout))
    convolve, count = g.pick(
        [(fx.conv2d, g.pick(SIZES[:-2])), (fx.depthwise_conv2d, g.pick([1, 1, 2]))]
    )
    filters = g.operand(x.dtype, [*window, shape[layout.index("C")], count])
    dilation = g.pick([1, 2]) if stride == 1 else 1
    return convolve(x, filters, stride, padding, dilations=dilation, data_format=layout)


def _view(g, x, shape):
    axis = g.axis(shape)
    before, n = (slice(None),) * (axis % len(shape)), shape[axis]
    start = int(g.rng.integers(max(n, 1)))
    return g.pick(
        [
            lambda: fx.transpose(x, g.rng.permutation(len(shape)).tolist()),
            lambda: fx.flip(x, axis),
            lambda: fx.expand_dims(x, g.number(axis)),
            lambda: fx.squeeze(x, g.pick([None, axis])),
            lambda: x[(*before, g.number(start))],
            lambda: x[(*before, slice(g.number(start), None, g.pick([1, 2, -1])))],
            lambda: x[..., None, : g.number(start + 1)],
            lambda: g.pick(fx.split(x, g.pick([2, [start]]), axis)),
            lambda: g.pick(fx.unstack(x, axis)) if n < 9 and x.shape.is_static else x[0],
            lambda: raw("Slice")(
                x,
                fx.stack([fx.constant(0) + g.number(0) for _ in shape]),
                fx.constant([-1] * len(shape)),
            ),
            lambda: fx.reshape(
                x, g.pick([[-1], [fx.shape(x)[axis], -1], [-1, g.number(n)], [1, -1, 1, n]])
            ),
        ]
    )()


def _move(g, x, shape):
    return g.pick(
        [
            lambda: fx.concat([x, g.operand(x.dtype, shape), x], g.number(g.axis(shape))),
            lambda: fx.stack([x, g.operand(x.dtype, shape)], g.axis((*shape, 1))),
            lambda: fx.pad(x, g.rng.integers(0, 3, (len(shape), 2))),
            lambda: fx.pad(
                x, [[g.number(1), 0] for _ in shape], constant_values=g.operand(x.dtype, ())
            ),
            lambda: fx.tile(x, [g.number(g.pick([1, 1, 2])) for _ in shape]),
            lambda: fx.broadcast_to(x, [g.number(2), *shape]),
            lambda: fx.broadcast_to(_partner(g, x, shape), fx.shape(x)),
            lambda: fx.full(fx.shape(x), g.operand(x.dtype, ())),
            lambda: raw(g.pick(["DepthToSpace", "SpaceToDepth"]), block_size=2)(x),
        ]
    )()


def _of_shapes(g, x, shape):
    return g.pick(
        [
            lambda: fx.shape(x, dtype=g.pick(["int32", "int64"])),
            lambda: fx.cast(fx.rank(x), x.dtype) + x,
            lambda: x + fx.cast(fx.arange(fx.shape(x)[-1]) % 3, x.dtype),
            lambda: x * fx.cast(fx.reshape(fx.arange(fx.size(x)) % 2, fx.shape(x)), x.dtype),
            lambda: fx.reshape(x, fx.concat([fx.shape(x)[1:], fx.shape(x)[:1]])),
            lambda: x + fx.cast(7 // (fx.size(x) - 2), x.dtype),
            lambda: fx.take(fx.shape(x), g.number(1)),
        ]
    )()


def _plain(g, x, shape):
    return g.pick(
        [
            lambda: fx.cumsum(fx.cast(x, "int32"), g.axis(shape)),
            lambda: fx.take(x, [0, 0], g.axis(shape)),
            lambda: fx.argmax(x, g.axis(shape)),
            lambda: fx.ensure_shape(x, [None] * len(shape)),
            lambda: x[x > 0],
            lambda: fx.async_identity(x),
            lambda: users_negative(x),
        ]
    )()


def _control(g, x, shape):
    y, count = g.operand(x.dtype, shape), fx.constant(0) + g.number(2)
    bodies = [
        lambda x: fx.relu(x - y) + 1,
        lambda x: fx.flip(x) + y,
        lambda x: fx.reshape(fx.transpose(-x), fx.shape(x)),
        lambda x: fx.maximum(fx.max(x, -1, keepdims=True) - x, y),
        lambda x: fx.concat([x, y * 2])[-fx.shape(x)[0] :],
        lambda x: y,
    ]
    first, second = g.pick(bodies), g.pick(bodies)
    if g.chance(0.5):
        return fx.cond(fx.size(x) % 2 < count - 1, lambda: first(x), lambda: second(x))
    step = lambda i, x: (i + 1, second(first(x)))  # noqa: E731
    return fx.while_loop(lambda i, _: i < count, step, (0, x), ([], None))[1]


_MAKERS = [
    *[_elementwise, _view] * 5,
    *[_product, _windows, _move, _reduction] * 3,
    *[_unary, _mixed, _of_shapes, _finished, _standardised, _inexact] * 2,
    *[_plain, _control],
]
