"""Declaring a built-in op."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import ModuleType
from typing import Any, TypeVar

from flowexec.core.ops.attrs import AttrDef
from flowexec.core.ops.emitter import FusionRule, RowFusion
from flowexec.core.ops.inference import ShapeFn, ValueFn
from flowexec.core.ops.kernel import ArrayKernel, KernelDef, StaticShapes
from flowexec.core.ops.lowering import Lowering
from flowexec.core.ops.op_def import OpDef
from flowexec.core.ops.registry import REGISTRY
from flowexec.core.ops.specs import parse_attr
from flowexec.core.types.facts import Facts

INDEX_TYPE = "{int32, int64} = DT_INT32"

_KernelClass = TypeVar("_KernelClass", bound=type)

# Every op is declared on import, and most of their attrs are alike.
_parse_attr = functools.cache(parse_attr)


def builtin(
    name: str,
    *,
    inputs: Sequence[str] = (),
    outputs: Sequence[str] = (),
    attrs: Sequence[str] = (),
    shape_fn: ShapeFn | None = None,
    value_fn: ValueFn | None = None,
    host_memory: Iterable[str] = (),
    kernel_types: frozenset[str] | None = None,
    fusion: Callable[[Mapping[str, Any]], FusionRule | None] | None = None,
    row_fusion: Callable[[Mapping[str, Any], Sequence[Facts]], RowFusion | None] | None = None,
    lowering: Lowering | None = None,
    check_operands: Callable[..., None] | None = None,
    on_sizes: Callable[..., Any] | None = None,
    reads_only_shapes: bool = False,
    is_view: bool = False,
    viewed_input: Callable[[int], int] = ArrayKernel.viewed_input,
    pure: bool = True,
    cost: Callable[[list[tuple[int, ...]], tuple[int, ...]], int] | None = None,
) -> Callable[[Any], Any]:
    """Register an op, and as its kernel either a function or the name of a ufunc.

    The function takes the input arrays, and by keyword whichever of these it names: attrs, `xp`
    (the device's array namespace), `inferred` (its `StaticShapes`) and `sizes` (the step's). It
    gives an array, or a flat sequence of them if the op has several outputs or a list.
    It must raise on all that its shape function would refuse, but need not explain: the shape
    function is asked again, with the real inputs. `kernel_types` narrows `T` for the kernel alone.
    A function that serves several ops gives a default to each attr that some of them lack.
    """
    parsed = map(_parse_attr, attrs)
    op = OpDef.parse(name, inputs, outputs, parsed, pure=pure, shape_fn=shape_fn, value_fn=value_fn)
    REGISTRY.add_op(op)

    def register(fn: Any) -> Any:
        wanted = () if isinstance(fn, str) else _keywords(fn)

        def bind(xp: ModuleType, node_attrs: Mapping[str, Any], inferred: StaticShapes) -> Any:
            if isinstance(fn, str):
                return getattr(xp, fn)
            offered = {**node_attrs, "xp": xp, "inferred": inferred}
            keywords = {key: offered[key] for key in wanted if key in offered}
            return functools.partial(fn, **keywords) if keywords else fn

        kernel = ArrayKernel(
            bind,
            fusion,
            op.gives_several,
            is_view,
            viewed_input,
            needs_sizes="sizes" in wanted,
            cost=cost,
            row_fusion=row_fusion,
            lowering=lowering,
            check_operands=check_operands,
            on_sizes=on_sizes,
            reads_only_shapes=reads_only_shapes,
        )
        constraints = {} if kernel_types is None else {"T": kernel_types}
        REGISTRY.add_kernel(KernelDef(name, kernel, "CPU", constraints, frozenset(host_memory)))
        return fn

    return register


def builtin_class(
    name: str,
    *,
    inputs: Sequence[str] = (),
    outputs: Sequence[str],
    attrs: Sequence[str | AttrDef],
    shape_fn: ShapeFn,
) -> Callable[[_KernelClass], _KernelClass]:
    """As `builtin`, for a kernel with state or subgraphs. Its nodes are never folded or merged."""
    parsed = [_parse_attr(attr) if isinstance(attr, str) else attr for attr in attrs]
    REGISTRY.add_op(OpDef.parse(name, inputs, outputs, parsed, shape_fn=shape_fn))

    def register(kernel: _KernelClass) -> _KernelClass:
        REGISTRY.add_kernel(KernelDef(name, kernel))
        return kernel

    return register


def _keywords(fn: Callable[..., Any]) -> tuple[str, ...]:
    """The names of its keyword-only parameters, in far less time than `inspect.signature` takes."""
    code = inspect.unwrap(fn).__code__
    return tuple(code.co_varnames[code.co_argcount :][: code.co_kwonlyargcount])


def type_attr(name: str, dtype_names: frozenset[str]) -> str:
    return f"{name}: {{{', '.join(sorted(dtype_names))}}}"


def no_cost(inputs: list[tuple[int, ...]], output: tuple[int, ...]) -> int:
    """The cost of an op that reads only the shapes of its inputs."""
    return 0


def output_cost(inputs: list[tuple[int, ...]], output: tuple[int, ...]) -> int:
    """The cost of an op that may read only a little of a large input."""
    return math.prod(output)
