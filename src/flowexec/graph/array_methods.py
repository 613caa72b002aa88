"""This module gives a tensor the methods and attributes of a NumPy array.

Each method calls the rule in `numpy_api` for the NumPy function of the same name. `options` takes
the rarer keywords, such as `initial=`, so that the rule can serve them or reject them by name.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, SupportsIndex, TypeAlias, cast

import numpy as np
from numpy.typing import DTypeLike

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.types.dims import Dim
from flowexec.core.types.shapes import Shape
from flowexec.graph import upward

if TYPE_CHECKING:
    from flowexec.graph.tensor import Tensor, TensorLike

    _Size: TypeAlias = SupportsIndex | Dim | Tensor

_Axes: TypeAlias = SupportsIndex | Sequence[SupportsIndex] | None


class ArrayMethods:
    """The part of `Tensor` that follows NumPy's rules."""

    __slots__ = ()

    if TYPE_CHECKING:

        @property
        def shape(self) -> Shape: ...

    def __array_function__(
        self, function: Any, types: object, args: Iterable[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        return upward.numpy_function(cast("Tensor", self), function, tuple(args), kwargs)

    def _numpy(self, function: Any, *args: Any, **kwargs: Any) -> Tensor:
        result: Tensor = self.__array_function__(function, (), (self, *args), kwargs)
        return result

    @property
    def ndim(self) -> int:
        """The number of axes. This raises an error if the rank is not known before a run."""
        if (rank := self.shape.rank) is None:
            raise InvalidArgumentError(
                f"the rank of {self!r} is unknown; pin it with fx.ensure_shape"
            )
        return rank

    @property
    def size(self) -> Dim:
        """The number of elements: an int, a symbolic size, or None if it is unknown."""
        return self.shape.size

    @property
    def mT(self) -> Tensor:
        """The tensor with its last two axes swapped."""
        return self._numpy(np.matrix_transpose)

    @property
    def real(self) -> Tensor:
        """The real part of each element."""
        return self._numpy(np.real)

    @property
    def imag(self) -> Tensor:
        """The imaginary part of each element."""
        return self._numpy(np.imag)

    def __len__(self) -> int:
        if self.shape.rank == 0:
            raise TypeError(f"{self!r} is a scalar, so it has no len()")
        if not isinstance(length := self.shape[0], int):
            raise TypeError(
                f"the length of {self!r} is not known before a run; write fx.shape(x)[0] for it"
                " as a tensor or x.shape[0] for its name, or pin it with fx.ensure_shape"
            )
        return length

    def all(
        self, axis: _Axes = None, out: None = None, keepdims: bool = False, **options: Any
    ) -> Tensor:
        """Return whether every element over `axis` is true."""
        return self._numpy(np.all, axis, out, keepdims, **options)

    def any(
        self, axis: _Axes = None, out: None = None, keepdims: bool = False, **options: Any
    ) -> Tensor:
        """Return whether some element over `axis` is true."""
        return self._numpy(np.any, axis, out, keepdims, **options)

    def sum(
        self,
        axis: _Axes = None,
        dtype: DTypeLike | None = None,
        out: None = None,
        keepdims: bool = False,
        **options: Any,
    ) -> Tensor:
        """Return the sum over `axis`. Small integers and bools are added in 64 bits."""
        return self._numpy(np.sum, axis, dtype, out, keepdims, **options)

    def prod(
        self,
        axis: _Axes = None,
        dtype: DTypeLike | None = None,
        out: None = None,
        keepdims: bool = False,
        **options: Any,
    ) -> Tensor:
        """Return the product over `axis`. Small integers are multiplied in 64 bits."""
        return self._numpy(np.prod, axis, dtype, out, keepdims, **options)

    def mean(
        self,
        axis: _Axes = None,
        dtype: DTypeLike | None = None,
        out: None = None,
        keepdims: bool = False,
        **options: Any,
    ) -> Tensor:
        """Return the mean over `axis`, which for integers is float64."""
        return self._numpy(np.mean, axis, dtype, out, keepdims, **options)

    def var(
        self,
        axis: _Axes = None,
        dtype: DTypeLike | None = None,
        out: None = None,
        ddof: float = 0,
        keepdims: bool = False,
        **options: Any,
    ) -> Tensor:
        """Return the variance over `axis`."""
        return self._numpy(np.var, axis, dtype, out, ddof, keepdims, **options)

    def std(
        self,
        axis: _Axes = None,
        dtype: DTypeLike | None = None,
        out: None = None,
        ddof: float = 0,
        keepdims: bool = False,
        **options: Any,
    ) -> Tensor:
        """Return the standard deviation over `axis`."""
        return self._numpy(np.std, axis, dtype, out, ddof, keepdims, **options)

    def max(
        self, axis: _Axes = None, out: None = None, keepdims: bool = False, **options: Any
    ) -> Tensor:
        """Return the largest element over `axis`, which must not be empty."""
        return self._numpy(np.max, axis, out, keepdims, **options)

    def min(
        self, axis: _Axes = None, out: None = None, keepdims: bool = False, **options: Any
    ) -> Tensor:
        """Return the smallest element over `axis`, which must not be empty."""
        return self._numpy(np.min, axis, out, keepdims, **options)

    def argmax(
        self, axis: SupportsIndex | None = None, out: None = None, *, keepdims: bool = False
    ) -> Tensor:
        """Return the index of the first maximum along `axis`. NaN counts as the maximum."""
        return self._numpy(np.argmax, axis, out, keepdims=keepdims)

    def argmin(
        self, axis: SupportsIndex | None = None, out: None = None, *, keepdims: bool = False
    ) -> Tensor:
        """Return the index of the first minimum along `axis`. NaN counts as the minimum."""
        return self._numpy(np.argmin, axis, out, keepdims=keepdims)

    def cumsum(
        self, axis: SupportsIndex | None = None, dtype: DTypeLike | None = None, out: None = None
    ) -> Tensor:
        """Return the running sum along `axis`, or of all elements in order."""
        return self._numpy(np.cumsum, axis, dtype, out)

    def cumprod(
        self, axis: SupportsIndex | None = None, dtype: DTypeLike | None = None, out: None = None
    ) -> Tensor:
        """Return the running product along `axis`, or of all elements in order."""
        return self._numpy(np.cumprod, axis, dtype, out)

    def argsort(
        self, axis: SupportsIndex | None = -1, kind: str | None = None, **options: Any
    ) -> Tensor:
        """Return the indices that sort along `axis`. The sort is stable, and puts NaN last."""
        return self._numpy(np.argsort, axis, kind, **options)

    def searchsorted(self, v: TensorLike, side: str = "left", **options: Any) -> Tensor:
        """Return the index at which each element of `v` belongs in this sorted vector."""
        return self._numpy(np.searchsorted, v, side, **options)

    def take(
        self,
        indices: TensorLike,
        axis: SupportsIndex | None = None,
        out: None = None,
        mode: str = "raise",
    ) -> Tensor:
        """Return the slices at `indices` along `axis`, or the elements at those flat positions."""
        return self._numpy(np.take, indices, axis, out, mode)

    def repeat(self, repeats: TensorLike | Dim, axis: SupportsIndex | None = None) -> Tensor:
        """Return each slice along `axis`, or each element, `repeats` times in a row."""
        return self._numpy(np.repeat, repeats, axis)

    def diagonal(self, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
        """Return the diagonal of two axes, as a new last axis."""
        return self._numpy(np.diagonal, offset, axis1, axis2)

    def trace(
        self,
        offset: int = 0,
        axis1: int = 0,
        axis2: int = 1,
        dtype: DTypeLike | None = None,
        **options: Any,
    ) -> Tensor:
        """Return the sum along the diagonal of two axes."""
        return self._numpy(np.trace, offset, axis1, axis2, dtype, **options)

    def dot(self, b: TensorLike, out: None = None) -> Tensor:
        """Return the product with `b`, as `np.dot` does."""
        return self._numpy(np.dot, b, out)

    def clip(
        self,
        min: TensorLike | None = None,
        max: TensorLike | None = None,
        out: None = None,
        **options: Any,
    ) -> Tensor:
        """Return the elements, limited to the range from `min` to `max`."""
        return self._numpy(np.clip, min, max, out, **options)

    def round(self, decimals: int = 0, out: None = None) -> Tensor:
        """Return the elements rounded to `decimals` places, with ties to even."""
        return self._numpy(np.round, decimals, out)

    def astype(self, dtype: DTypeLike, **options: Any) -> Tensor:
        """Return the elements cast to `dtype`. As in NumPy, "float" is float64."""
        return self._numpy(np.astype, dtype, **options)

    def copy(self, order: str = "C") -> Tensor:
        """Return a new tensor with the same value."""
        return self._numpy(np.copy, order)

    def ravel(self, order: str = "C") -> Tensor:
        """Return the elements as a vector."""
        return self._numpy(np.ravel, order)

    def flatten(self, order: str = "C") -> Tensor:
        """Return the elements as a vector."""
        return self._numpy(np.ravel, order)

    def squeeze(self, axis: _Axes = None) -> Tensor:
        """Return the tensor without the axes `axis`, or without all those of size 1."""
        return self._numpy(np.squeeze, axis)

    def swapaxes(self, axis1: SupportsIndex, axis2: SupportsIndex) -> Tensor:
        """Return the tensor with two axes swapped."""
        return self._numpy(np.swapaxes, axis1, axis2)

    def reshape(self, *shape: _Size | Iterable[_Size], **options: Any) -> Tensor:
        """Return the elements in a new shape, given as a tuple or size by size. One may be -1."""
        if not shape:
            raise TypeError("reshape takes a shape; for a scalar, write x.reshape(())")
        return self._numpy(np.reshape, shape[0] if len(shape) == 1 else shape, **options)

    def transpose(self, *axes: _Axes) -> Tensor:
        """Return the tensor with its axes in the order given, or else reversed."""
        return self._numpy(np.transpose, axes[0] if len(axes) == 1 else axes or None)

    def nonzero(self) -> tuple[Tensor, ...]:
        """Return, for each axis, the positions of the elements that are not zero."""
        return tuple(self.__array_function__(np.nonzero, (), (self,), {}))

    def conjugate(self) -> Tensor:
        """Return each element with the sign of its imaginary part changed."""
        x = cast("Tensor", self)
        return x if x.dtype == bool else cast("Tensor", np.conjugate(x))

    conj = conjugate

    def _refuse_value(self, *args: object) -> NoReturn:
        """Raise a `TypeError`, since a tensor has no value until a session runs it."""
        raise TypeError(
            f"{self!r} has no value until a session runs it, so it cannot become a Python number or"
            " list. Fetch it with Session.run, or keep it a tensor: x.astype(float), x.reshape(())."
        )

    def _refuse_write(self, *args: object, **kwargs: object) -> NoReturn:
        """Raise a `TypeError`, since a tensor is never written in place."""
        raise TypeError(
            f"{self!r} cannot be changed in place. Make a new tensor: np.where(mask, value, x),"
            " np.concatenate of slices, np.sort(x) or np.full_like(x, value)."
        )

    # These are hidden, so that a type checker reports their use and does not take a tensor for a
    # number.
    if not TYPE_CHECKING:
        item = tolist = __float__ = __int__ = __complex__ = _refuse_value
        fill = sort = __setitem__ = _refuse_write
