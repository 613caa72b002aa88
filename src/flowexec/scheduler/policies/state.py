"""Keep the slots, batchers and caches of one session."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

import numpy as np

from flowexec.core.ops.attrs import fingerprint
from flowexec.core.ops.policies import Policies
from flowexec.core.types.shapes import Shape
from flowexec.graph.node import Node
from flowexec.scheduler.hosting.kernels import HostedFunction, HostedKernel
from flowexec.scheduler.policies.batching import Batcher
from flowexec.scheduler.policies.caching import ResultCache
from flowexec.scheduler.policies.limits import Slots
from flowexec.scheduler.scope import SessionState

T = TypeVar("T")


class PolicyState:
    """A session's stateful stages, each made when a node first needs it.

    The nodes of one op share them.
    """

    def __init__(self, session: SessionState, checks_numerics: bool) -> None:
        self.session, self.checks_numerics = session, checks_numerics
        # Any planning thread may add a part, with an atomic `setdefault`.
        self._parts: dict[Hashable, Any] = {}
        self._token = object()  # This is put in the keys of results that no other session may use.

    def slots(self, node: Node, policies: Policies) -> Slots:
        assert policies.limit is not None
        return self._part(_limit_key(node, policies), Slots, policies.limit.size)

    def batcher(self, node: Node, policies: Policies) -> Batcher:
        return self._part(_key(node, "batch", policies.batch), Batcher, policies.batch)

    def cache(self, node: Node, policies: Policies) -> ResultCache:
        return self._part(_key(node, "cache", policies.cache), ResultCache, policies.cache)

    def share_with(self, other: PolicyState, nodes: Iterable[tuple[Node, Policies]]) -> None:
        """Use another session's own slots and caches for the ops of these nodes.

        Nothing else of that session is kept, so it can still be freed with its graph.
        """
        for node, policies in nodes:
            is_op = not node._def.function_attrs
            if policies.limit and (is_op or policies.shares_limit):
                self._parts[_limit_key(node, policies)] = other.slots(node, policies)
            if policies.cache and is_op:
                self._parts[_key(node, "cache", policies.cache)] = other.cache(node, policies)

    def kernel_key(self, kernel: HostedKernel) -> Hashable:
        """Return a key that is the same for the nodes of an op that compute the same function."""
        attrs = kernel.node._attrs
        if not isinstance(kernel, HostedFunction):  # An instance may have state.
            return self._token, kernel.node.name, id(kernel.node)
        own = kernel.node._def.own_kernel
        is_the_ops_own = own is not None and own.implementation is kernel.definition
        # An object's fingerprint is its id, which is unique only while this session's graph lives.
        is_portable = is_the_ops_own and _is_plain(list(attrs.values()))
        prints = [(name, fingerprint(value)) for name, value in attrs.items()]
        return frozenset(prints if is_portable else [self._token, *prints])

    def _part(self, key: Hashable, make: Callable[[Any], T], declaration: object) -> T:
        part: T = self._parts.get(key) or self._parts.setdefault(key, make(declaration))
        return part


def _key(node: Node, policy: str, declaration: Hashable) -> Hashable:
    """Return the key of a part, which is per node for a subgraph and per op for a kernel."""
    return (node, policy) if node._def.function_attrs else (node._def, declaration)


def _limit_key(node: Node, policies: Policies) -> Hashable:
    return policies.limit if policies.shares_limit else _key(node, "limit", policies.limit)


def _is_plain(value: object) -> bool:
    """Return whether an attr's value is plain data, whose fingerprint holds in any session."""
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    if isinstance(value, np.ndarray):
        return not value.dtype.hasobject
    return value is None or isinstance(value, str | bytes | int | float | np.dtype | Shape)
