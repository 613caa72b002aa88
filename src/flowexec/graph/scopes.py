"""Track the `with` blocks that new nodes are built under. Each thread and task has its own."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from flowexec.core.errors import InvalidArgumentError
from flowexec.devices import UNPLACED, canonical_device

if TYPE_CHECKING:
    from flowexec.graph.graph import Graph
    from flowexec.graph.node import Node


class Scope(NamedTuple):
    """The settings that the enclosing `with` blocks apply to new nodes."""

    graphs: tuple[Graph, ...] = ()  # The innermost graph is last.
    prefix: str = ""
    device: str = UNPLACED
    control_inputs: tuple[Node, ...] = ()


_OUTERMOST = Scope()
current_scope = contextvars.ContextVar("flowexec_scope", default=_OUTERMOST)


@contextlib.contextmanager
def scope_with(**changes: Any) -> Iterator[None]:
    """Replace some fields of the current scope for the length of a block."""
    token = current_scope.set(current_scope.get()._replace(**changes))
    try:
        yield
    finally:
        current_scope.reset(token)


def empty_scope() -> contextlib.AbstractContextManager[None]:
    """Hide the caller's graph, name prefix, device and control inputs for the length of a block.

    Use it to build a graph of your own. The `with` blocks around the caller belong to another
    graph, and would otherwise rename and place the new nodes.
    """
    return scope_with(**_OUTERMOST._asdict())


@contextlib.contextmanager
def name_scope(name: str) -> Iterator[None]:
    """Prefix the names of the nodes built in this block with `name/`. Scopes nest."""
    with scope_with(prefix=f"{current_scope.get().prefix}{checked_name(name).rstrip('/')}/"):
        yield


@contextlib.contextmanager
def device(name: str) -> Iterator[None]:
    """Place the nodes built in this block on a device, which decides the kernels they get."""
    with scope_with(device=canonical_device(name)):
        yield


def checked_name(name: object) -> str:
    if not isinstance(name, str) or not name:
        raise InvalidArgumentError(f"a name is a non-empty string, not {name!r}")
    return name
