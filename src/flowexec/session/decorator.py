"""Define `@fx.function`, and the types that it presents to type checkers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar, overload

import numpy as np

from flowexec.core.types.dtypes import Array
from flowexec.functions.tracing import parse_specs, trace
from flowexec.graph.tensor import Tensor
from flowexec.scheduler.watching.spans import Recorder
from flowexec.session.compiled import CompiledFunction

if TYPE_CHECKING:
    _Arrays = TypeVar("_Arrays")
    _Tensors = TypeVar("_Tensors")
    _Plain = Array | np.generic | complex | str | bytes | Sequence["_Plain"]

    class _Function(CompiledFunction[_Arrays], Generic[_Arrays, _Tensors]):
        """A compiled function whose result is known for a call with tensors too."""

        __name__: str

        @overload  # type: ignore[no-overload-impl]
        def __call__(self, first: Tensor, /, *inputs: Any, **named: Any) -> _Tensors: ...
        @overload
        def __call__(
            self,
            /,
            *inputs: _Plain,
            timeout: float | None = ...,
            trace: Recorder | None = ...,
            **named: _Plain,
        ) -> _Arrays: ...
        @overload
        def __call__(self, /, *inputs: Any, **named: Any) -> Any: ...

    class _Decorator(Protocol):
        """The type of `fx.function(inputs=...)`, which infers results from the return
        annotation.
        """

        @overload
        def __call__(self, fn: Callable[..., Tensor], /) -> _Function[Array, Tensor]: ...
        @overload
        def __call__(
            self, fn: Callable[..., dict[str, Tensor]], /
        ) -> _Function[dict[str, Array], dict[str, Tensor]]: ...
        @overload
        def __call__(self, fn: Callable[..., object], /) -> _Function[Any, Any]: ...


@overload
def function(*, inputs: Iterable[str] = ...) -> _Decorator: ...
@overload
def function(fn: Callable[..., object], /, *, inputs: Iterable[str] = ...) -> CompiledFunction: ...
def function(fn: Callable[..., object] | None = None, /, *, inputs: Iterable[str] = ()) -> Any:
    """Turn a Python function of tensors into a `CompiledFunction`.

    `inputs` has a spec string, such as "x: float32[n, 3]", for each parameter that is an input. An
    input whose parameter has a default is optional. The function is called once, now, and must
    return tensors, alone or in lists, tuples and dicts.
    """
    specs = parse_specs(inputs)

    def define(fn: Callable[..., object]) -> CompiledFunction:
        definition, signature = trace(fn, specs)
        compiled = CompiledFunction(definition)
        compiled._wrap(fn, signature)
        return compiled

    return define if fn is None else define(fn)
