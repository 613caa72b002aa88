"""Define variables, whose values last between steps.

A variable is a node whose kernel owns a cell, so each session has its own. The node gives the cell
as a tensor, which reaches reads and assignments as any input does, in subgraphs too. A cell's array
is replaced and never written, so a read copies nothing, and no later change can reach its result.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.context import ComputeContext, ConstructionContext
from flowexec.core.ops.inference import InferenceContext, ShapeFn
from flowexec.core.ops.kernel import OpKernel
from flowexec.core.system.forks import ForkAware
from flowexec.core.types import dtypes
from flowexec.core.types.arrays import QUIET, constant_array
from flowexec.core.types.dtypes import Array, DType, DTypeLike, as_dtype
from flowexec.core.types.ownership import frozen
from flowexec.core.types.shapes import Shape, ShapeLike
from flowexec.devices import CPU, on_host
from flowexec.devices.arrays import on_device
from flowexec.graph.building import add_node, all_or_nothing
from flowexec.graph.scopes import scope_with
from flowexec.graph.tensor import Tensor, TensorLike
from flowexec.kernels.define import builtin_class, type_attr

OPS = CELL, READ, ASSIGN, ADD = "VariableCell", "VariableRead", "VariableAssign", "VariableAdd"

_STORED = dtypes.NUMBERS | {"bool"}
_EXPENSIVE_ELEMENTS = 2**20


class Cell(ForkAware):
    """The value of one variable in one session, with a copy on each device that made or read it."""

    def __init__(self, value: Array) -> None:
        self._dtype, self._copies = value.dtype, {CPU: value}
        super().__init__()

    def _reset_threads(self) -> None:
        self._lock = threading.Lock()

    def read(self, device: str = CPU) -> Array:
        """Return the value on `device`, and copy it there if this is its first read there."""
        copies = self._copies
        if device not in copies:
            copies.setdefault(
                device, on_device(device, on_host(next(iter(copies.copy().values()))))
            )
        return copies[device]

    def assign(self, value: Array, ctx: ComputeContext | None = None) -> Array:
        own = constant_array(value, self._dtype)
        return self.replace(CPU, lambda: own, ctx)

    def add(self, amount: Array, ctx: ComputeContext) -> Array:
        def added() -> Array:
            total = np.empty_like(value := self.read())
            try:
                QUIET.copy().run(np.add, value, amount, total, casting="no")
            except ValueError:
                raise _cannot_add(Shape(amount.shape), Shape(total.shape)) from None
            total.setflags(write=False)
            # The owner of a buffer could be made writable again, but a view of it cannot.
            return total.view()

        return self.replace(CPU, added, ctx)

    def replace(self, device: str, make: Callable[[], Array], ctx: ComputeContext | None) -> Array:
        """Store and return the array that `make` gives on `device`, as one atomic change."""
        with self._lock:
            value = make()
            # A cancelled step stores nothing, since its caller may have written to the feed
            # meanwhile.
            if ctx is None or not ctx.cancelled:
                self._copies = {device: value}
        return value


class CellKernel(OpKernel):
    def __init__(self, ctx: ConstructionContext) -> None:
        self.cell = Cell(ctx.get_attr("initial"))
        # All steps get the same array, so that they can share a batch that captures it.
        self._output = frozen(np.array(self.cell, object))

    def compute(self, ctx: ComputeContext) -> None:
        ctx.set_output(0, self._output)


class _Read(OpKernel):
    def compute(self, ctx: ComputeContext) -> None:
        ctx.set_output(0, ctx.input(0).item().read())


class _Assign(OpKernel):
    def __init__(self, ctx: ConstructionContext) -> None:
        size = ctx.get_attr("shape").size
        self.expensive = isinstance(size, int) and size >= _EXPENSIVE_ELEMENTS

    def compute(self, ctx: ComputeContext) -> None:
        ctx.set_output(0, ctx.input(0).item().assign(ctx.input(1), ctx))


class _Add(_Assign):
    def compute(self, ctx: ComputeContext) -> None:
        ctx.set_output(0, ctx.input(0).item().add(ctx.input(1), ctx))


def _cell_shape(c: InferenceContext) -> None:
    initial, dtype, shape = map(c.get_attr, ["initial", "dtype", "shape"])
    if initial.dtype != dtype:
        raise InvalidArgumentError(f"initial is {initial.dtype}, but dtype is {dtype}")
    if shape.names:
        raise InvalidArgumentError(
            f"shape {shape} has a name, which lasts for one step; write None for a size that varies"
        )
    fitted(Shape(initial.shape), shape)
    c.set_output(0, [])


def _read_shape(c: InferenceContext) -> None:
    c.set_output(0, c.get_attr("shape"))


def _assign_shape(c: InferenceContext) -> None:
    c.set_output(0, fitted(c.input(1), c.get_attr("shape")))


def _add_shape(c: InferenceContext) -> None:
    check_addable(c.input(1), shape := c.get_attr("shape"))
    c.set_output(0, shape)


def check_addable(amount: Shape, shape: Shape) -> None:
    """Refuse an `amount` that cannot broadcast to a variable's `shape`."""
    if amount.dims is not None and shape.dims is not None:
        pairs = zip(reversed(amount.as_list()), reversed(shape.as_list()), strict=False)
        clashes = [given not in (None, 1, size) for given, size in pairs if size is not None]
        if len(amount.dims) > len(shape.dims) or any(clashes):
            raise _cannot_add(amount, shape)


def fitted(given: Shape, shape: Shape) -> Shape:
    """Merge the shape `given` with a variable's `shape`, and refuse it if it does not fit."""
    try:
        return shape.merge(given)
    except InvalidArgumentError:
        raise InvalidArgumentError(f"shape {given} does not fit the variable's {shape}") from None


def _cannot_add(amount: Shape, shape: Shape) -> InvalidArgumentError:
    return InvalidArgumentError(f"shape {amount} does not broadcast to the variable's {shape}")


def _define(
    name: str,
    inputs: list[str],
    output: str,
    attrs: list[str],
    shape_fn: ShapeFn,
    kernel: type[OpKernel],
) -> None:
    types = type_attr("dtype", dtypes.NUMBERS if name == ADD else _STORED)
    attrs = [*attrs, types, "shape: shape"]
    builtin_class(name, inputs=inputs, outputs=[output], attrs=attrs, shape_fn=shape_fn)(kernel)


_define(CELL, [], "cell: object", ["initial: tensor"], _cell_shape, CellKernel)
_define(READ, ["cell: object"], "current: dtype", [], _read_shape, _Read)
_define(ASSIGN, ["cell: object", "value: dtype"], "current: dtype", [], _assign_shape, _Assign)
_define(ADD, ["cell: object", "amount: dtype"], "current: dtype", [], _add_shape, _Add)


class Variable:
    """An array that each session keeps between steps, starting as a copy of `initial`.

    It keeps the shape of `initial`, unless `shape` gives a looser one, such as `[None, 64]`.
    Each method adds a node, which acts atomically, and only in the steps that need it.
    """

    def __init__(
        self,
        initial: object,
        dtype: DTypeLike | None = None,
        *,
        shape: ShapeLike = None,
        name: str | None = None,
    ) -> None:
        name = "Variable" if name is None else name
        with all_or_nothing(CELL, name, initial), scope_with(control_inputs=()):
            if isinstance(initial, Tensor):
                raise InvalidArgumentError("initial must be a plain value, not a tensor")
            value = constant_array(initial, None if dtype is None else as_dtype(dtype))
            shape = value.shape if shape is None else shape
            self._cell = add_node(CELL, initial=value, dtype=value.dtype, shape=shape, name=name)

    @property
    def name(self) -> str:
        """The name under which the variable is saved."""
        return self._cell.node.name

    @property
    def dtype(self) -> DType:
        """The dtype of the variable's value."""
        return as_dtype(self._cell.node._attrs["dtype"])

    @property
    def shape(self) -> Shape:
        """The shape that the variable's value fits in every step."""
        shape: Shape = self._cell.node._attrs["shape"]
        return shape

    def read(self, *, name: str | None = None) -> Tensor:
        """Return the value that the variable has at the moment when this node runs."""
        return self._use(READ, name)

    def assign(self, value: TensorLike, *, name: str | None = None) -> Tensor:
        """Replace the variable's value with a copy of `value`, and return the new value."""
        return self._use(ASSIGN, name, value)

    def assign_add(self, amount: TensorLike, *, name: str | None = None) -> Tensor:
        """Add `amount`, which must broadcast to the variable's shape, and return the new value."""
        return self._use(ADD, name, amount)

    def __repr__(self) -> str:
        return f"<Variable {self.name!r} {self.dtype}{self.shape}>"

    if not TYPE_CHECKING:  # With `__array__`, type checkers would accept a variable as an operand.

        def __array__(self, *args: object, **kwargs: object) -> NoReturn:
            raise TypeError("call .read() for a variable's value as a tensor")

    def _use(self, op: str, name: str | None, *operands: TensorLike) -> Tensor:
        with scope_with(device=self._cell.node.device):  # The value then stays on one device.
            attrs: dict[str, Any] = {"dtype": self.dtype, "shape": self.shape}
            return add_node(op, self._cell, *operands, name=name, **attrs)
