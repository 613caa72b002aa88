"""This module defines `Tensor`, which stands for a value that a step will compute.

The modules `operators` and `indexing` import this one, so it imports them only when they are used.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from flowexec.core.ops.registry import REGISTRY
from flowexec.core.types.dims import Symbolic
from flowexec.core.types.dtypes import DType
from flowexec.core.types.facts import Facts
from flowexec.core.types.shapes import Shape
from flowexec.graph import upward
from flowexec.graph.array_methods import ArrayMethods

if TYPE_CHECKING:
    from flowexec.graph.graph import Graph
    from flowexec.graph.node import Node

# This maps each operator's ufunc to the method that Python calls when a tensor is on the right.
_REFLECTED: dict[np.ufunc, str] = {
    np.add: "__radd__",
    np.subtract: "__rsub__",
    np.multiply: "__rmul__",
    np.divide: "__rtruediv__",
    np.floor_divide: "__rfloordiv__",
    np.remainder: "__rmod__",
    np.divmod: "__rdivmod__",
    np.power: "__rpow__",
    np.matmul: "__rmatmul__",
    np.bitwise_and: "__rand__",
    np.bitwise_or: "__ror__",
    np.bitwise_xor: "__rxor__",
    np.left_shift: "__rlshift__",
    np.right_shift: "__rrshift__",
    np.less: "__gt__",
    np.less_equal: "__ge__",
    np.greater: "__lt__",
    np.greater_equal: "__le__",
    np.equal: "__eq__",
    np.not_equal: "__ne__",
}


class _OnlyOnTheClass:
    """A descriptor that gives a method when it is read on the class, and None on an instance.

    NumPy looks `__array_ufunc__` up on the class. The operators of a masked array look it up on the
    instance, and defer to the tensor's own operators only if they find None.
    """

    def __init__(self, method: Callable[..., Any]) -> None:
        self._method = method

    def __get__(self, instance: object, owner: type) -> Any:
        return self._method if instance is None else None


class Tensor(ArrayMethods):
    """A value that a step will compute, which is output number `index` of `node`.

    A tensor holds no data. Using it with operators, indexing or NumPy's functions adds nodes to its
    graph, and a session computes its value.
    """

    __slots__ = ("_facts", "index", "node")

    def __init__(self, node: Node, index: int, facts: Facts) -> None:
        self.node = node
        self.index = index
        self._facts = facts

    @property
    def dtype(self) -> DType:
        """The NumPy dtype of the tensor's value."""
        return self._facts.dtype

    @property
    def shape(self) -> Shape:
        """The shape of the tensor, as far as it is known before a run."""
        return self._facts.shape

    @property
    def name(self) -> str:
        """The name by which the tensor can be fetched or fed, such as `scores:0`."""
        return f"{self.node.name}:{self.index}"

    @property
    def graph(self) -> Graph:
        """The graph that the tensor belongs to."""
        return self.node.graph

    @property
    def T(self) -> Tensor:
        """The tensor with its axes reversed."""
        from flowexec.graph.operators import reverse_axes

        return reverse_axes(self)

    def __repr__(self) -> str:
        return f"<Tensor {self.name!r} {type_of(self)} op={self.node.op}>"

    def _repr_html_(self) -> str:
        return upward.tensor_html(self)

    # Tensors are hashed by identity, so a real copy would be a tensor that no node reads.
    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def _apply(self, op: str, *operands: object, **attrs: object) -> Tensor:
        groups = [[operand] for operand in operands]
        return self.node.graph._add(REGISTRY.op(op), groups, attrs).outputs[0]

    def __add__(self, other: TensorLike) -> Tensor:
        return self._apply("AddV2", self, other)

    def __radd__(self, other: TensorLike) -> Tensor:
        return self._apply("AddV2", other, self)

    def __sub__(self, other: TensorLike) -> Tensor:
        return self._apply("Sub", self, other)

    def __rsub__(self, other: TensorLike) -> Tensor:
        return self._apply("Sub", other, self)

    def __mul__(self, other: TensorLike) -> Tensor:
        return self._apply("Mul", self, other)

    def __rmul__(self, other: TensorLike) -> Tensor:
        return self._apply("Mul", other, self)

    def __truediv__(self, other: TensorLike) -> Tensor:
        return _divide(self, other)

    def __rtruediv__(self, other: TensorLike) -> Tensor:
        return _divide(other, self)

    def __floordiv__(self, other: TensorLike) -> Tensor:
        return self._apply("FloorDiv", self, other)

    def __rfloordiv__(self, other: TensorLike) -> Tensor:
        return self._apply("FloorDiv", other, self)

    def __mod__(self, other: TensorLike) -> Tensor:
        return self._apply("FloorMod", self, other)

    def __rmod__(self, other: TensorLike) -> Tensor:
        return self._apply("FloorMod", other, self)

    def __divmod__(self, other: TensorLike) -> tuple[Tensor, Tensor]:
        return self // other, self % other

    def __rdivmod__(self, other: TensorLike) -> tuple[Tensor, Tensor]:
        return self.__rfloordiv__(other), self.__rmod__(other)

    def __pow__(self, other: TensorLike) -> Tensor:
        return self._apply("Pow", self, other)

    def __rpow__(self, other: TensorLike) -> Tensor:
        return self._apply("Pow", other, self)

    def __matmul__(self, other: TensorLike) -> Tensor:
        return _matmul(self, other)

    def __rmatmul__(self, other: TensorLike) -> Tensor:
        return _matmul(other, self)

    def __and__(self, other: TensorLike) -> Tensor:
        return _bitwise("BitwiseAnd", self, other)

    def __rand__(self, other: TensorLike) -> Tensor:
        return _bitwise("BitwiseAnd", other, self)

    def __or__(self, other: TensorLike) -> Tensor:
        return _bitwise("BitwiseOr", self, other)

    def __ror__(self, other: TensorLike) -> Tensor:
        return _bitwise("BitwiseOr", other, self)

    def __xor__(self, other: TensorLike) -> Tensor:
        return _bitwise("BitwiseXor", self, other)

    def __rxor__(self, other: TensorLike) -> Tensor:
        return _bitwise("BitwiseXor", other, self)

    def __lshift__(self, other: TensorLike) -> Tensor:
        return self._apply("LeftShift", self, other)

    def __rlshift__(self, other: TensorLike) -> Tensor:
        return self._apply("LeftShift", other, self)

    def __rshift__(self, other: TensorLike) -> Tensor:
        return self._apply("RightShift", self, other)

    def __rrshift__(self, other: TensorLike) -> Tensor:
        return self._apply("RightShift", other, self)

    def __invert__(self) -> Tensor:
        return _bitwise("Invert", self)

    def __abs__(self) -> Tensor:
        from flowexec.graph.operators import absolute

        return absolute(self)

    def __neg__(self) -> Tensor:
        return self._apply("Neg", self)

    def __pos__(self) -> Tensor:
        return self

    def __lt__(self, other: TensorLike) -> Tensor:
        return self._apply("Less", self, other)

    def __le__(self, other: TensorLike) -> Tensor:
        return self._apply("LessEqual", self, other)

    def __gt__(self, other: TensorLike) -> Tensor:
        return self._apply("Greater", self, other)

    def __ge__(self, other: TensorLike) -> Tensor:
        return self._apply("GreaterEqual", self, other)

    def __eq__(self, other: object) -> Tensor:  # type: ignore[override]
        return NotImplemented if other is None else self._apply("Equal", self, other)

    def __ne__(self, other: object) -> Tensor:  # type: ignore[override]
        return NotImplemented if other is None else self._apply("NotEqual", self, other)

    __hash__ = object.__hash__

    def __getitem__(self, key: Any) -> Tensor:
        from flowexec.graph.indexing import subscript

        return subscript(self, key)

    def __iter__(self) -> Iterator[Tensor]:
        rows = self.shape[0] if self.shape.rank else None
        if not isinstance(rows, int):
            raise TypeError(f"cannot iterate over {self!r}: its length is not known before a run")
        return (self[row] for row in range(rows))

    def __bool__(self) -> NoReturn:
        raise TypeError(
            f"{self!r} has no value until a session runs it, so it cannot decide an `if`, `and`"
            " or `in`. Branch with fx.cond, choose elements with np.where, and join conditions with"
            " & and |. Fetch it with Session.run to see its value; `is` tells two tensors apart."
        )

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(
            f"{self!r} has no value until a session runs it, so it cannot become an array. Pass the"
            " tensor itself to NumPy's functions. Write np.stack or fx.stack for a list of tensors,"
            " and fx.constant(array)[tensor] to index an array. Fetch it with Session.run to see"
            " its value."
        )

    @_OnlyOnTheClass
    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        # NumPy passes `array + tensor` here just as it does `np.add(array, tensor)`.
        is_operator = method == "__call__" and not kwargs and ufunc in _REFLECTED
        if is_operator and isinstance(inputs[0], np.ndarray | np.generic):
            return getattr(self, _REFLECTED[ufunc])(inputs[0])
        return upward.numpy_ufunc(self, ufunc, method, inputs, kwargs)


TensorLike: TypeAlias = Tensor | ArrayLike | Symbolic | Sequence["TensorLike"]


def short_name(tensor: Tensor) -> str:
    """Return a tensor's name, without the `:0` of a node's first output."""
    return tensor.name if tensor.index else tensor.node.name


def type_of(tensor: Tensor) -> str:
    """Return a tensor's dtype and shape as text, such as `float32[n, 3]`."""
    return f"{tensor.dtype}{tensor.shape}"


def _bitwise(op: str, *operands: TensorLike) -> Tensor:
    from flowexec.graph.operators import bitwise

    return bitwise(op, *operands)


def _matmul(a: TensorLike, b: TensorLike) -> Tensor:
    from flowexec.graph.operators import matmul

    return matmul(a, b)


def _divide(x: TensorLike, y: TensorLike) -> Tensor:
    from flowexec.graph.operators import divide

    return divide(x, y)
