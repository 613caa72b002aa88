"""Shape inference against real runs, on random graphs of the built-in ops.

The graph sees constants, and placeholders of int, named and unknown sizes. Each of its nodes is
first run alone, with every input fed to a placeholder of unknown rank. Inference has nothing to go
on there, so that run shows what the kernel itself gives or refuses.
"""

import collections
import contextlib
import random

import numpy as np
import pytest

import flowexec as fx
from flowexec.core.types import dims as d
from support.ops import assert_same, raw, run, sample

SIZES = [0, 1, 1, 2, 2, 3, 4]
NODES = 20

# A tensor, and the array that it must come to in the run.
Value = collections.namedtuple("Value", "tensor real")


class RandomGraph:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.graph, self.feeds = fx.Graph(), {}
        self.sizes = {name: self.rng.choice(SIZES) for name in "abc"}
        self.values = [self.placeholder() for _ in range(4)]
        self.data = list(self.values)

    def placeholder(self):
        rng = self.rng
        dims = rng.choices(
            [*"abcabc", "2*a", "a*b", "c+1", None, 0, 1, 1, 2, 3], k=rng.randint(0, 3)
        )
        real = [d.substitute(dim, self.sizes) for dim in fx.Shape(dims)]
        real = [rng.choice(SIZES) if size is None else size for size in real]
        return self.fed(sample("float32", real), None if rng.random() < 0.1 else dims)

    def fed(self, array, shape):
        with self.graph:
            tensor = fx.placeholder(array.dtype, shape)
        self.feeds[tensor] = array
        return Value(tensor, array)

    def ints(self, numbers):
        """Usually a constant, and otherwise fed, with more or less known of its shape."""
        array = np.array(numbers, "int32")
        if self.rng.random() < 0.15:
            return self.fed(array, self.rng.choice([array.shape, [None] * array.ndim, None]))
        with self.graph:
            return Value(fx.constant(array), array)

    def apply(self, build, *inputs):
        """Add a node if it can run. Whether it can is for the kernel alone to say."""
        with fx.Graph():
            blind = {fx.placeholder(x.real.dtype, None): x.real for x in inputs}
            real = run(build(*blind), blind)
        try:
            tensor = build(*[x.tensor for x in inputs])
        except fx.OpError as error:
            pytest.fail(f"the build refused what runs: {error}\n{self.graph.summary()}")
        self.values.append(Value(tensor, real))
        return self.values[-1]

    def pick(self):
        return self.rng.choice(self.data)

    def axis(self, rank):
        return self.rng.randint(-rank, max(rank - 1, 0))

    def size_of(self, x):
        """A scalar computed from the shape of `x`."""
        if self.rng.random() < 0.2 or not x.real.ndim:
            return self.apply(self.rng.choice([fx.size, fx.rank]), x)
        axis = self.axis(x.real.ndim)
        size = self.apply(lambda t: fx.shape(t)[axis], x)
        if self.rng.random() < 0.3:
            other = self.rng.choice([self.ints(1), self.ints(2), self.size_of(x)])
            size = self.apply(self.rng.choice([fx.add, fx.subtract, fx.multiply]), size, other)
        return size

    def reshape(self, x):
        rng = self.rng
        if rng.random() < 0.3:
            key = rng.choice([np.s_[:], np.s_[::-1], np.s_[1:], np.s_[:-1]])
            sizes = self.apply(lambda t: fx.shape(t)[key], rng.choice([x, self.pick()]))
            target = self.apply(lambda *xs: fx.concat(xs), sizes, self.ints([rng.choice([1, -1])]))
        else:
            sizes = [
                self.size_of(x) if rng.random() < 0.6 else self.ints(rng.choice(SIZES))
                for _ in range(rng.randint(1, 2))
            ]
            sizes += [self.ints(-1)] * (rng.random() < 0.7)
            target = self.apply(raw("Pack"), *rng.sample(sizes, len(sizes)))
        reshaped = self.apply(raw("Reshape"), x, target)
        if {0, -1} <= set(target.real.tolist()):
            # Any size would do for the -1, and the kernel picks the one that was inferred.
            self.values[-1] = reshaped = reshaped._replace(real=run(reshaped.tensor, self.feeds))
        return reshaped

    def elementwise(self, x):
        build = self.rng.choice([fx.add, fx.subtract, fx.multiply, fx.maximum, fx.minimum])
        return self.apply(build, x, self.pick())

    def compare(self, x):
        lenient = raw("NotEqual", incompatible_shape_error=False)
        mask = self.apply(self.rng.choice([fx.less, fx.equal, lenient]), x, self.pick())
        return self.apply(lambda t: fx.cast(t, "float32"), mask)

    def unary(self, x):
        choices = [fx.negative, fx.relu, fx.tanh, fx.softmax, fx.identity, fx.async_identity]
        return self.apply(self.rng.choice(choices), x)

    def reduce(self, x):
        op = raw(self.rng.choice(["Sum", "Mean", "Max"]), keep_dims=self.rng.random() < 0.5)
        axes = [self.axis(x.real.ndim) for _ in range(self.rng.randint(0, 2))]
        return self.apply(op, x, self.ints(axes))

    def argmax(self, x):
        positions = self.apply(fx.argmax, x, self.ints(self.axis(x.real.ndim)))
        return self.apply(lambda t: fx.cast(t, "float32"), positions)

    def expand_dims(self, x):
        return self.apply(fx.expand_dims, x, self.ints(self.axis(x.real.ndim + 1)))

    def squeeze(self, x):
        axis = self.rng.choice([None, self.axis(x.real.ndim)])
        return self.apply(lambda t: fx.squeeze(t, axis), x)

    def transpose(self, x):
        rank = x.real.ndim
        return self.apply(fx.transpose, x, self.ints(self.rng.sample(range(rank), rank)))

    def concat(self, x):
        other = self.rng.choice([x, self.pick()])
        return self.apply(raw("ConcatV2"), x, other, self.ints(self.axis(x.real.ndim)))

    def stack(self, x):
        other = self.rng.choice([x, self.pick()])
        return self.apply(raw("Pack", axis=self.axis(x.real.ndim + 1)), x, other)

    def matmul(self, x):
        flags = {f"transpose_{side}": self.rng.random() < 0.5 for side in "ab"}
        return self.apply(raw("MatMul", **flags), x, self.rng.choice([x, self.pick()]))

    def index(self, x):
        items = np.s_[:, ::-1, 0:, 1:, :2, :-1, ::2, 0::-1, 0, -1, 2, None]
        key = [*self.rng.choices(items, k=self.rng.randint(0, 2)), ...]
        self.rng.shuffle(key)
        if self.rng.random() < 0.3:
            return self.apply(lambda t, stop: t[..., :stop], x, self.size_of(self.pick()))
        return self.apply(lambda t: t[tuple(key)], x)

    def bitcast(self, x):
        halves = self.apply(lambda t: fx.bitcast(t, "int16"), x)
        return self.apply(lambda t: fx.bitcast(t, "float32"), halves)

    def ensure_shape(self, x):
        def spellings(size):
            return [None, size, *(name for name in self.sizes if self.sizes[name] == size)]

        shape = [self.rng.choice(spellings(size)) for size in x.real.shape]
        return self.apply(lambda t: fx.ensure_shape(t, shape), x)

    def grow(self):
        moves = [
            *[self.reshape] * 4,
            *(self.elementwise, self.compare, self.unary, self.reduce, self.argmax, self.matmul),
            *(self.expand_dims, self.squeeze, self.transpose, self.concat, self.stack),
            *(self.index, self.bitcast, self.ensure_shape),
        ]
        with contextlib.suppress(fx.InvalidArgumentError):
            self.data.append(self.rng.choice(moves)(self.pick()))


@pytest.mark.parametrize("seed", range(200))
def test_inference_holds_in_the_run_and_refuses_nothing_that_runs(seed):
    case = RandomGraph(seed)
    while len(case.data) < NODES:
        case.grow()
    with fx.Session(case.graph, optimize=bool(seed % 2)) as session:
        results = session.run([value.tensor for value in case.values], case.feeds)
    summary = case.graph.summary()
    for (tensor, real), got in zip(case.values, results, strict=True):
        context = tensor, case.sizes, summary
        assert (tensor.dtype, got.dtype, got.shape) == (real.dtype, real.dtype, real.shape), context
        if tensor.shape.rank is not None:
            for dim, size in zip(tensor.shape, real.shape, strict=False):
                if isinstance(dim, d.Symbolic) and dim.name:  # It may be new: a size of the data.
                    case.sizes.setdefault(dim.name, size)
            claimed = [d.substitute(dim, case.sizes) for dim in tensor.shape]
            assert len(claimed) == real.ndim, context
            assert all(c in (None, n) for c, n in zip(claimed, real.shape, strict=True)), context
        if real.dtype == "int32":
            assert_same(got, real)
