"""This module defines the statements of a lowered segment, and the tape that collects them.

Statements work on symbolic integers, and never depend on real sizes. An integer is *fixed* if it
follows from the call's inputs alone. Requirements on fixed integers go to a *prologue*, which runs
before any memory is allocated.
"""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from flowexec.compiler.spec import Formula, LoopSpec
from flowexec.core.ops.emitter import FusionRule
from flowexec.core.ops.lowering import AbstractArray, Int, Tape, Unsupported
from flowexec.core.ops.lowering.arrays import Buffer, inverse, memory_order, padded
from flowexec.core.ops.lowering.integers import LARGEST, Expr, at_most, equal, is_fixed, variable
from flowexec.core.types.dtypes import Array, DType


class Require(NamedTuple):
    """A statement that declines the call unless `flag` is set."""

    flag: Expr


class Load(NamedTuple):
    """A statement that sets `target` to the signed integer at `address`."""

    target: Expr
    address: Int
    itemsize: int
    buffers: Sequence[Buffer] = ()


class Store(NamedTuple):
    """A statement that writes an integer of `itemsize` bytes to `address`."""

    value: Int
    address: Int
    itemsize: int
    buffers: Sequence[Buffer] = ()


class Assign(NamedTuple):
    """A statement that sets all the `targets` at once."""

    targets: Sequence[Expr]
    values: Sequence[Int]


class Reserve(NamedTuple):
    """A statement that grows a buffer whose size is not fixed to `nbytes`, keeping its contents."""

    buffer: Buffer
    nbytes: Int


class Launch(NamedTuple):
    """A statement that runs a kernel's `tasks`, in about `time` nanoseconds.

    `kernel` is the kernel's address, and `record` its arguments. Up to `helpers` threads may join.
    """

    kernel: int
    record: Sequence[Int]
    tasks: Int
    helpers: Int
    time: Int
    buffers: Sequence[Buffer]


class While(NamedTuple):
    """A statement that repeatedly runs `test` and then `body`, until `test` leaves `flag` unset."""

    test: Block
    flag: Int
    body: Block


class If(NamedTuple):
    flag: Int
    then: Block
    otherwise: Block


class Mark(NamedTuple):
    """A statement that tells a trace that nodes begin or end, or that a subgraph is entered."""

    event: Literal["begin", "end", "enter"]
    subject: Any
    # Each shape comes with its rank, as in an `Extent`.
    shapes: Sequence[tuple[Sequence[Int], Int]] = ()


# A nested block reserves a place for statements that are written later but must run there.
Block: TypeAlias = (
    "list[Require | Load | Store | Assign | Reserve | Launch | While | If | Mark | Block]"
)


def flat(block: Block) -> Iterator[Any]:
    """Yield the statements of a block and its nested blocks, but not those in an If or While."""
    for statement in block:
        yield from flat(statement) if isinstance(statement, list) else [statement]


class StatementTape(Tape):
    """The part of a tape that all devices share. A back end adds the kernels."""

    def __init__(self, device: str) -> None:
        self.device = device
        self.prologue: Block = []
        self.body: Block = []
        self.constants: list[Array] = []  # kept alive, since the statements point into them
        self._block = self.body
        self._is_conditional = False
        self._required: set[Int] = set()

    def loop(
        self,
        spec: LoopSpec,
        shape: Sequence[Int],
        inputs: Sequence[AbstractArray],
        scalars: Sequence[Array],
    ) -> list[AbstractArray]:
        """Run a fused loop over `shape`, to which its inputs broadcast, and return its outputs.

        The outputs have the memory order of the inputs, so a transposed input is never copied.
        """
        order = list(range(len(shape))) if spec.per_row else memory_order(shape, inputs)
        inputs = [padded(x, len(shape)).transpose(order) for x in inputs]
        outputs = self._launch_loop(spec, [shape[axis] for axis in order], inputs, scalars)
        return [x.transpose(inverse(order)) for x in outputs]

    @abc.abstractmethod
    def _launch_loop(
        self,
        spec: LoopSpec,
        shape: Sequence[Int],
        inputs: Sequence[AbstractArray],
        scalars: Sequence[Array],
    ) -> list[AbstractArray]:
        """Launch a loop whose inputs have the rank of `shape`, and return its `loop_outputs`."""

    def loop_outputs(self, spec: LoopSpec, shape: Sequence[Int]) -> list[AbstractArray]:
        """Allocate a loop's dense outputs. A per-row output has a last axis of 1."""
        return [
            self.empty([*shape[:-1], 1] if index in spec.per_row else shape, dtype)
            for index, dtype in spec.outputs
        ]

    @abc.abstractmethod
    def epilogue_loop(
        self,
        spec: LoopSpec,
        shape: Sequence[Int],
        inputs: Sequence[AbstractArray],
        scalars: Sequence[Array],
    ) -> list[AbstractArray]:
        """Run a loop as `loop` does, where one input is the latest product or pooling.

        Nothing else reads that input, so a back end may fuse the two and never store it.
        """

    @abc.abstractmethod
    def attend(self, lower: Callable[[], tuple[AbstractArray, AbstractArray]]) -> None:
        """Call `lower`, which writes a product, a loop over its rows, and a product of those rows.

        `lower` returns the results of the first two. Nothing else reads them, so a back end may
        fuse all three and never store them.
        """

    def apply(
        self, rule: FusionRule, inputs: Sequence[AbstractArray], dtype: DType
    ) -> AbstractArray:
        spec = LoopSpec.of_one(Formula(rule, len(inputs)), [x.dtype for x in inputs], dtype)
        return self.loop(spec, self.broadcast_shapes(*[x.shape for x in inputs]), inputs, [])[0]

    def add(self, statement: Any) -> None:
        self._block.append(statement)

    @contextlib.contextmanager
    def writing(self, block: Block, is_conditional: bool = False) -> Iterator[Block]:
        """Send new statements to `block` for the duration of the context.

        With `is_conditional`, requirements stay in the block, since it may never run.
        """
        before = self._block, self._is_conditional
        self._block, self._is_conditional = block, self._is_conditional or is_conditional
        try:
            yield block
        finally:
            self._block, self._is_conditional = before

    def require(self, *flags: Int) -> None:
        for flag in flags:
            if not isinstance(flag, Expr):
                if not flag:
                    raise Unsupported
            elif flag in self._required:
                continue
            elif is_fixed(flag) and not self._is_conditional:
                self._required.add(flag)
                self.prologue.append(Require(flag))
            else:
                self._block.append(Require(flag))

    def empty(self, shape: Sequence[Int], dtype: DType) -> AbstractArray:
        x = AbstractArray.dense(Buffer(0, 0), dtype, shape)
        x.buffer.nbytes = x.size * dtype.itemsize
        x.buffer.address = variable(0, is_fixed=is_fixed(*shape))
        self.reserve(x.buffer, x.buffer.nbytes)
        return x

    def reserve(self, buffer: Buffer, nbytes: Int) -> None:
        """Make sure that a buffer has room for `nbytes`, unless it is laid out at the start."""
        if not is_fixed(buffer.address):
            self._block.append(Reserve(buffer, nbytes))

    def constant(self, array: Array) -> AbstractArray:
        if not array.flags.aligned:
            array = array.copy()
        self.constants.append(array)
        buffer = Buffer(array.__array_interface__["data"][0], array.nbytes, constant=array)
        return AbstractArray(buffer, array.dtype, array.shape, array.strides)

    def dense(self, x: AbstractArray) -> AbstractArray:
        # A broadcast constant would be far larger once it was dense.
        if x.is_dense or 0 in x.strides or (array := as_constant(x)) is None:
            return super().dense(x)
        return self.constant(np.ascontiguousarray(array))

    def load(self, x: AbstractArray) -> Array:
        """Return the elements of a small array of integers or bools, as symbolic integers."""
        if (array := as_constant(x)) is not None:
            return array
        shape = [size for size in x.shape if isinstance(size, int)]
        if len(shape) < x.ndim:
            raise Unsupported
        elements = np.empty(shape, object)
        for index in np.ndindex(*shape):
            elements[index] = self._load_one(x, _address(x, index))
        return elements

    def _load_one(self, x: AbstractArray, address: Int) -> Int:
        """Load one integer. An element of an input is loaded in the prologue if possible."""
        is_early = x.buffer.is_input and is_fixed(address) and not self._is_conditional
        if is_early:  # The checks that made this view may come only later, in the body.
            offset = address - x.buffer.address
            self.require(at_most(0, offset), at_most(offset + x.itemsize, x.buffer.nbytes))
        high = LARGEST >> (64 - 8 * x.itemsize)
        value = variable(-high - 1, high, is_fixed=is_early)
        load = Load(value, address, x.itemsize, [x.buffer])
        (self.prologue.append if is_early else self.add)(load)
        return 1 - equal(value, 0) if x.dtype.kind == "b" else value

    def stored(self, elements: Array, dtype: DType) -> AbstractArray:
        if not any(isinstance(x, Expr) for x in elements.flat):
            return self.constant(elements.astype(dtype))
        self.store(elements, x := self.empty(elements.shape, dtype))
        return x

    def store(self, elements: Array, x: AbstractArray) -> None:
        """Write symbolic integers to the elements of `x`."""
        for index, value in np.ndenumerate(elements.astype(object)):
            self.add(Store(value, _address(x, index), x.itemsize, [x.buffer]))


def _address(x: AbstractArray, index: Sequence[int]) -> Int:
    return sum([i * stride for i, stride in zip(index, x.strides, strict=True)], x.address)


def as_constant(x: AbstractArray) -> Array | None:
    """Return the real array that `x` is, if it is a view of a constant with no symbolic part."""
    layout: list[Any] = [x.offset, *x.shape, *x.strides]
    if (whole := x.buffer.constant) is None or not all(isinstance(n, int) for n in layout):
        return None
    if (x.offset, x.shape, x.strides) == (0, whole.shape, whole.strides):
        return whole
    # The view takes two calls, since `as_strided` has no offset.
    first = np.lib.stride_tricks.as_strided(whole, (2,), layout[:1], writeable=False)[1:]
    view: Array = np.lib.stride_tricks.as_strided(
        first, layout[1 : 1 + x.ndim], layout[1 + x.ndim :], writeable=False
    )
    # The checks that made this view run only in the call, so it may lie outside the constant.
    (low, high), (start, end) = map(np.lib.array_utils.byte_bounds, (view, whole))
    if view.size and not (whole.size and start <= low and high <= end):
        raise Unsupported
    return view
