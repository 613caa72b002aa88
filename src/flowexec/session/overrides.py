"""Replace the implementations of some ops in one session, for `Session(overrides=)`."""

from __future__ import annotations

import copy
import dataclasses
import reprlib
from collections.abc import Mapping
from typing import Any

from flowexec.core.errors import InvalidArgumentError, NotFoundError
from flowexec.core.ops.functions import check_function, check_parameters
from flowexec.core.ops.kernel import FunctionKernel, KernelDef, OpKernel
from flowexec.core.ops.op_def import OpDef
from flowexec.core.ops.registry import REGISTRY
from flowexec.devices import CPU, device_kind
from flowexec.graph.function_ops import FunctionOp
from flowexec.graph.graph import Graph
from flowexec.graph.node import Node
from flowexec.graph.subgraph import all_nodes
from flowexec.graph.user_ops import OpBuilder, check_kernel_class
from flowexec.kernels.control.subgraph_ops import EMIT
from flowexec.kernels.state.variables import OPS as VARIABLE_OPS


class Overrides:
    """The functions and kernel classes that take the place of ops' own kernels."""

    def __init__(self, graph: Graph, given: Mapping[Any, Any] | None) -> None:
        if not isinstance(given, Mapping | None):
            raise InvalidArgumentError(
                f"overrides is a dict of ops to implementations, not a {type(given).__name__}"
            )
        self._graph = graph
        self._by_name: dict[str, Any] = {}
        # Closures of one function share a name, so an `@fx.op` is identified by its definition.
        self._by_definition: dict[OpDef, Any] = {}
        for key, override in (given or {}).items():
            op = _op_of(key)
            if isinstance(key, FunctionOp):
                self._by_definition[op] = _checked(override, op)
            else:
                self._by_name[op.name] = _checked(override, op)

    def with_kernel(self, op: str, kernel: type[OpKernel]) -> Overrides:
        """Return a copy of these overrides, with one more that flowexec itself supplies."""
        more = copy.copy(self)
        more._by_name = {**self._by_name, op: kernel}
        return more

    def kernel_for(self, node: Node) -> KernelDef | None:
        """Return the node's kernel definition with the override in it, or None if there is none.

        The override runs on the CPU, and keeps the policies of the kernel that it replaces.
        """
        if (override := self._override_for(node._def)) is None:
            return None
        device = device_kind(node.device)
        try:
            own = REGISTRY.kernel(node._def, device, node._attrs, node._generation)
        except NotFoundError:
            own = KernelDef(node.op, OpKernel, device)
        if not isinstance(override, type):
            override = FunctionKernel(
                override, getattr(own.implementation, "expensive", False) is True
            )
        return dataclasses.replace(
            own,
            implementation=override,
            device=CPU,
            module="overrides",
            is_plugin=False,
            takes_objects=True,
        )

    def _override_for(self, op: OpDef) -> Any:
        if op in self._by_definition:
            return self._by_definition[op]
        for other, override in self._by_definition.items():
            # A notebook cell was run again after the graph was built, so the user could only name
            # the new op.
            if other.name == op.name and all(x._def is not other for x in all_nodes(self._graph)):
                return _checked(override, op)
        return self._by_name.get(op.name)


def _op_of(key: object) -> OpDef:
    if not isinstance(key, OpBuilder | str):
        raise InvalidArgumentError(
            f"cannot override {reprlib.repr(key)}; give what @fx.op or fx.register_op returned,"
            " or an op's name"
        )
    op = REGISTRY.op(key) if isinstance(key, str) else key._definition()
    if op.function_attrs or op.name in ("Placeholder", EMIT, *VARIABLE_OPS):
        raise InvalidArgumentError(f"cannot override {op.name}, which is part of the engine")
    return op


def _checked(override: Any, op: OpDef) -> Any:
    """Return the function or kernel class of an override, or raise if it cannot implement `op`."""
    override = override.fn if isinstance(override, FunctionOp) else override
    try:
        if isinstance(override, type):
            check_kernel_class(override)
        elif not callable(override) or isinstance(override, OpBuilder):
            raise InvalidArgumentError(f"{reprlib.repr(override)} is no function or kernel class")
        else:
            check_function("it", override)
            check_parameters("the function", override, op)
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"the override of op {op.name}: {error}") from None
    return override
