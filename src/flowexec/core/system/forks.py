"""Repair state in a forked child, where the parent's threads are gone and their locks stay held."""

from __future__ import annotations

import itertools
import os
import threading
import weakref


class ForkAware:
    """A base class that calls `_reset_threads` on construction, and again in each forked child."""

    def __init__(self) -> None:
        self._reset_threads()
        _INSTANCES.add(self)

    def _reset_threads(self) -> None:
        """Create all of this object's locks and thread state afresh."""
        raise NotImplementedError


class ForkIdentity:
    """An identifier that differs between forked processes, but not between runs of a program.

    `path` is empty in the process that created the object. A child appends a number that says which
    of its parent's forks it came from.
    """

    def __init__(self) -> None:
        self.path: tuple[int, ...] = ()
        self._forks = itertools.count(1)
        # The number of the latest fork is kept by thread, since several threads may fork at once.
        self._latest: dict[int, int] = {}
        _IDENTITIES.add(weakref.ref(self, _IDENTITIES.discard))

    def _count_fork(self) -> None:
        self._latest[threading.get_ident()] = next(self._forks)

    def _descend(self) -> None:
        # A server that forks in C may run only the child's hook. The pid is used in that case.
        self.path += (self._latest.get(threading.get_ident(), os.getpid()),)
        self._latest.clear()


_INSTANCES: weakref.WeakSet[ForkAware] = weakref.WeakSet()
# This is not a WeakSet, because a WeakSet cannot be iterated while another thread adds to it.
_IDENTITIES: set[weakref.ref[ForkIdentity]] = set()


def _live_identities() -> list[ForkIdentity]:
    return [identity for reference in _IDENTITIES.copy() if (identity := reference())]


def _before_fork() -> None:
    for identity in _live_identities():
        identity._count_fork()


def _reset_all() -> None:
    for identity in _live_identities():
        identity._descend()
    for instance in list(_INSTANCES):
        instance._reset_threads()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_reset_all)
