"""Threads do not survive `fork`, and nor does a lock that one of them held."""

from __future__ import annotations

import os
import weakref


class ForkAware:
    """Its `_reset_threads` is called when it is made, and again in each forked child."""

    def __init__(self) -> None:
        self._reset_threads()
        _INSTANCES.add(self)

    def _reset_threads(self) -> None:
        """Make all locks and thread state anew."""
        raise NotImplementedError


_INSTANCES: weakref.WeakSet[ForkAware] = weakref.WeakSet()


def _reset_all() -> None:
    for instance in list(_INSTANCES):
        instance._reset_threads()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_all)
