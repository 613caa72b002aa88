"""This module lets users define ops from spec strings, and register kernel classes for them."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.inference import ShapeFn
from flowexec.core.ops.kernel import AsyncOpKernel, KernelDef, OpKernel
from flowexec.core.ops.op_def import OpDef, regroup, spec_list
from flowexec.core.ops.policies import Batch, Cache, ErrorTypes, Limit, parse_policies
from flowexec.core.ops.registry import REGISTRY
from flowexec.core.system.source import user_module
from flowexec.core.types.dtypes import DTypeLike, as_dtype, name_of
from flowexec.devices import canonical_device, device_kind
from flowexec.graph.building import build
from flowexec.graph.node import builder_error
from flowexec.graph.scopes import checked_name
from flowexec.graph.tensor import Tensor

KernelClass = TypeVar("KernelClass", bound=type[OpKernel])


class OpBuilder:
    """A callable that adds a node of one op.

    Pass the inputs by position or by name, the attrs by name, and optionally a `name=` for the
    node. An input or attr that is called `name`, or is a Python keyword, takes a trailing
    underscore, as in `name_` and `in_`.

    The call returns the op's output, a tuple if the op has several, or the node if it has none.
    Each output is a tensor, or a list of tensors if it is declared as a list.
    """

    def __init__(self, op: str) -> None:
        self._op = op

    def _definition(self) -> OpDef:
        return REGISTRY.op(self._op)

    def __call__(self, /, *inputs: Any, name: str | None = None, **attrs: Any) -> Tensor | Any:
        """Add the node and return its outputs. A type checker assumes a single tensor."""
        op = self._definition()
        names = [arg.name for arg in op.inputs]
        for key in [*names, *op.attrs]:
            if f"{key}_" in attrs and f"{key}_" not in [*names, *op.attrs] and key not in attrs:
                attrs[key] = attrs.pop(f"{key}_")
        operands = [*inputs, *(attrs.pop(key) for key in names[len(inputs) :] if key in attrs)]
        if len(operands) != len(op.inputs):
            reason = InvalidArgumentError(
                f"the op takes inputs ({', '.join(names)}), but got {len(operands)};"
                " attrs go by keyword"
            )
            raise builder_error(reason, op.name, name)
        node = build(op, operands, attrs, name)
        results = regroup(op.outputs, node._attrs, node.outputs)
        return node if not results else results[0] if len(results) == 1 else tuple(results)

    def __repr__(self) -> str:
        return f"<builder of op {self._op}>"


def register_op(
    name: str,
    *,
    inputs: Iterable[str] = (),
    outputs: Iterable[str] = (),
    attrs: Iterable[str] = (),
    shape_fn: ShapeFn | None = None,
    pure: bool = False,
    doc: str | None = None,
) -> OpBuilder:
    """Define an op from spec strings, and return its builder. Implement it with `register_kernel`.

    An input or output is written like `"x: T[n, 3]"`, and an attr like `"T: type"`. `shape_fn`
    takes an `InferenceContext`, and sets the shapes of the outputs.

    `pure=True` promises that the op has no side effects, and that equal inputs give equal outputs.
    Its nodes may then be merged, and computed only once if their inputs are constant.
    """
    op = OpDef.parse(
        checked_name(name),
        inputs,
        outputs,
        attrs,
        module=user_module(),
        pure=pure,
        shape_fn=shape_fn,
    )
    REGISTRY.add_op(op)
    builder = OpBuilder(name)
    builder.__doc__ = doc or OpBuilder.__doc__
    return builder


def register_kernel(
    op: str,
    *,
    device: str = "CPU",
    type_constraints: Mapping[str, DTypeLike | Iterable[DTypeLike]] | None = None,
    host_memory: Iterable[str] = (),
    limit: int | Limit | None = None,
    retries: int | None = None,
    retry_on: ErrorTypes | None = None,
    timeout: float | None = None,
    fallback: Callable[..., Any] | None = None,
    fallback_on: ErrorTypes | None = None,
    budget: float | None = None,
    reserve: float | None = None,
    batch: Batch | None = None,
    cache: int | Cache | None = None,
) -> Callable[[KernelClass], KernelClass]:
    """Decorate an `OpKernel` or `AsyncOpKernel` class to make it a kernel of the op named `op`.

    The kernel serves the nodes on `device` whose type attrs meet `type_constraints`. `host_memory`
    names the inputs and outputs that stay in the host's memory on any device. The keywords from
    `limit` on are policies, which `fx.op` describes.
    """
    if not isinstance(op, str):
        raise InvalidArgumentError(f'name the op, as in @fx.register_kernel("Scale"), not {op!r}')
    policies = parse_policies(
        limit, retries, retry_on, timeout, fallback, fallback_on, budget, reserve, batch, cache
    ).or_none()
    constraints = {attr: _dtype_names(types) for attr, types in (type_constraints or {}).items()}
    kind, on_host = device_kind(canonical_device(device)), frozenset(spec_list(host_memory))

    def register(cls: KernelClass) -> KernelClass:
        check_kernel_class(cls)
        kernel = KernelDef(op, cls, kind, constraints, on_host, user_module(), policies=policies)
        REGISTRY.add_kernel(kernel)
        return cls

    return register


def _dtype_names(types: Any) -> frozenset[str]:
    several = isinstance(types, Iterable) and not isinstance(types, str)
    return frozenset(name_of(as_dtype(dtype)) for dtype in (types if several else [types]))


def check_kernel_class(cls: Any) -> None:
    if not (isinstance(cls, type) and issubclass(cls, OpKernel)):
        raise InvalidArgumentError(
            f"{cls!r} is not a subclass of fx.OpKernel or fx.AsyncOpKernel;"
            " for a function, use @fx.op"
        )
    if not issubclass(cls, AsyncOpKernel):
        if cls.compute is OpKernel.compute:
            raise InvalidArgumentError(f"kernel {cls.__name__} must define compute(self, ctx)")
    elif cls.compute_async is AsyncOpKernel.compute_async:
        raise InvalidArgumentError(
            f"kernel {cls.__name__} must define compute_async(self, ctx, done)"
        )
    elif inspect.iscoroutinefunction(cls.compute_async):
        raise InvalidArgumentError(
            f"{cls.__name__}.compute_async must be a plain def; for a coroutine, subclass"
            " fx.OpKernel and write async def compute(self, ctx)"
        )
