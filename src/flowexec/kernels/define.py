"""Declare built-in ops, with `builtin` for a function of arrays and `builtin_class` for a class.

An op needs a signature, a shape function and a kernel. Most ops also get a builder:

    def _matvec_shape(c: InferenceContext) -> None:
        (rows, columns), (length,) = c.input(0).with_rank(2), c.input(1).with_rank(1)
        if provably_differ(columns, length):
            raise InvalidArgumentError(f"a has {columns} columns but b has {length} elements")
        c.set_output(0, [rows])

    @builtin(
        "fx.MatVec",
        inputs=["a: T", "b: T"],
        outputs=["product: T"],
        attrs=[type_attr("T", FLOATS)],
        shape_fn=_matvec_shape,
    )
    def _matvec(a: Array, b: Array, *, xp: ModuleType) -> Array:
        require_rank(a.shape, "a", 2)
        require_rank(b.shape, "b", 1)
        return xp.matmul(a, b)

    def matvec(a: TensorLike, b: TensorLike, *, name: str | None = None) -> Tensor:
        '''Multiply an [m, k] matrix by a [k] vector.'''
        return add_node("fx.MatVec", a, b, name=name)

A size in a shape function may be an int, symbolic or unknown, so a shape function refuses only a
clash that it can prove.
"""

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

# Many ops have the same attrs, so parsing each spec once makes them load faster.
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
    """Register an op, and return a decorator that registers its kernel.

    `inputs`, `outputs` and `attrs` are spec strings, which docs/writing-ops.md describes.

    The kernel is a function, or the name of a NumPy ufunc. A function takes the input arrays by
    position, and must not write to them. It returns an array, or a flat sequence of arrays if the
    op has several outputs or a list of them. It is also given whichever of these it has as
    keyword-only parameters:

    - any attr of the node. A function that serves several ops gives a default to each attr that
      some of those ops lack;
    - `xp`, the array namespace of the device, which is NumPy or CuPy;
    - `inferred`, the node's `StaticShapes`;
    - `sizes`, the step's `Sizes`.

    The kernel must raise on every input that the shape function would refuse, but need not explain
    why. When it raises, the shape function runs again on the real inputs to word the error.

    These options describe the op and its kernel:

    - `value_fn` gives inference the value of a small output of ints or bools. See
      `value_functions`.
    - `host_memory` names the inputs and outputs that stay on the CPU when the node is on a GPU,
      such as axes and sizes.
    - `kernel_types` narrows the dtypes of `T` for the kernel alone.
    - `is_view` must be set if an output may share memory with an input. `viewed_input` maps the
      index of an output to the index of that input, which is 0 by default.
    - `pure=False` marks an op with effects, whose nodes must not be folded or merged.
    - `cost(input_shapes, output_shape)` estimates the work in elementwise operations. The default
      is the size of the largest of those shapes.

    These options let a back end compile the op. Without them, a new op runs on its NumPy kernel:

    - `fusion(attrs)` returns the rule `rule(emitter, *elements)` for one element of an elementwise
      op, or None. If the op broadcasts less than NumPy does, `check_operands(tape, *extents)`
      states what it requires of its operands.
    - `row_fusion(attrs, inputs)` returns the op's form within a loop over rows, or None.
    - `lowering` holds a rule on abstract arrays, for an op that is not elementwise.
    - `on_sizes(site, *inputs)` computes the op on small arrays of symbolic integers. If the op
      `reads_only_shapes`, that rule is given the shapes of the inputs instead.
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
    """Register an op, and return a decorator that registers a class as its kernel.

    Use this for a kernel that has state or subgraphs. The op's nodes are never folded or merged.
    """
    parsed = [_parse_attr(attr) if isinstance(attr, str) else attr for attr in attrs]
    REGISTRY.add_op(OpDef.parse(name, inputs, outputs, parsed, shape_fn=shape_fn))

    def register(kernel: _KernelClass) -> _KernelClass:
        REGISTRY.add_kernel(KernelDef(name, kernel))
        return kernel

    return register


def _keywords(fn: Callable[..., Any]) -> tuple[str, ...]:
    """Return the names of the keyword-only parameters of `fn`.

    `inspect.signature` would take far longer, and this runs for every op that is loaded.
    """
    code = inspect.unwrap(fn).__code__
    return tuple(code.co_varnames[code.co_argcount :][: code.co_kwonlyargcount])


def type_attr(name: str, dtype_names: frozenset[str]) -> str:
    """Return the spec string of a type attr that allows the given dtypes."""
    return f"{name}: {{{', '.join(sorted(dtype_names))}}}"


def no_cost(inputs: list[tuple[int, ...]], output: tuple[int, ...]) -> int:
    """Return the cost of an op that reads only the shapes of its inputs."""
    return 0


def output_cost(inputs: list[tuple[int, ...]], output: tuple[int, ...]) -> int:
    """Return the cost of an op that may read only a little of a large input."""
    return math.prod(output)
