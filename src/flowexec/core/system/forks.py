"""Threads do not survive `fork`, and nor does a lock that one of them held."""

from __future__ import annotations

import itertools
import os
import threading
import weakref


class ForkAware:
    """Its `_reset_threads` is called when it is made, and again in each forked child."""

    def __init__(self) -> None:
        self._reset_threads()
        _INSTANCES.add(self)

    def _reset_threads(self) -> None:
        """Make all locks and thread state anew."""
        raise NotImplementedError


class Lineage:
    """Tells apart the copies of itself that `fork` makes, the same way in each run of a program.

    `path` is empty in the process that made it. A child appends which of its parent's forks it is.
    """

    def __init__(self) -> None:
        self.path: tuple[int, ...] = ()
        self._forks = itertools.count(1)
        self._latest: dict[int, int] = {}  # by thread, since several may fork at once
        _LINEAGES.add(weakref.ref(self, _LINEAGES.discard))

    def _count_fork(self) -> None:
        self._latest[threading.get_ident()] = next(self._forks)

    def _descend(self) -> None:
        # A server that forks in C may run only the child's hooks.
        self.path += (self._latest.get(threading.get_ident(), os.getpid()),)
        self._latest.clear()


_INSTANCES: weakref.WeakSet[ForkAware] = weakref.WeakSet()
# Not a WeakSet, which cannot be listed while another thread adds to it.
_LINEAGES: set[weakref.ref[Lineage]] = set()


def _live_lineages() -> list[Lineage]:
    return [lineage for reference in _LINEAGES.copy() if (lineage := reference())]


def _before_fork() -> None:
    for lineage in _live_lineages():
        lineage._count_fork()


def _reset_all() -> None:
    for lineage in _live_lineages():
        lineage._descend()
    for instance in list(_INSTANCES):
        instance._reset_threads()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_reset_all)
