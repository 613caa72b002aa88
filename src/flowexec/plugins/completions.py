"""This module receives the completions of plugins' async calls.

A library's threads never enter Python, which may be exiting. They write to a pipe, and one daemon
thread reads it for the whole process. An event loop could not do that job, since it may close
first.
"""

from __future__ import annotations

import ctypes
import itertools
import os
import struct
import threading
from collections.abc import Callable

from flowexec.core.errors import Code, OpError, error_class
from flowexec.core.system.forks import ForkAware
from flowexec.core.system.threads import start_thread

# `notify_host` in runtime/calls.c writes a token, a status code, the call, and a message.
_MESSAGE = struct.Struct("qqPP")


class _Completions(ForkAware):
    """The callbacks of the async calls in flight, and the thread that runs them."""

    def _reset_threads(self) -> None:
        self._listeners: dict[int, tuple[Callable[[int], None], Callable[[OpError], None]]] = {}
        self._tokens = itertools.count(1)
        self._lock = threading.Lock()
        self._pipe: int | None = None

    def listen(
        self, on_end: Callable[[int], None], on_failure: Callable[[OpError], None]
    ) -> tuple[int, int]:
        """Register the callbacks of a call that is about to start, and return its token and the
        pipe.

        `on_end` gets the address of the ended call. `on_failure` gets a failure that is reported
        before the call has ended.
        """
        with self._lock:
            if self._pipe is None:
                source, pipe = os.pipe()
                try:
                    start_thread("flowexec-plugin", self._read, source, needs_os_thread=True)
                except OpError:
                    os.close(source)
                    os.close(pipe)
                    raise
                self._pipe = pipe
            self._listeners[token := next(self._tokens)] = on_end, on_failure
            return token, self._pipe

    def forget(self, token: int) -> None:
        """Drop the callbacks of a call whose completion will not come through the pipe."""
        del self._listeners[token]

    def _read(self, source: int) -> None:
        # Writes this small are atomic, so a read never ends inside one.
        while messages := os.read(source, 256 * _MESSAGE.size):
            for message in _MESSAGE.iter_unpack(messages):
                self._deliver(*message)

    def _deliver(self, token: int, code: int, call: int, text: int) -> None:
        if code == Code.OK:
            self._listeners.pop(token)[0](call)
        elif listener := self._listeners.get(token):
            listener[1](error_class(code)(ctypes.string_at(text).decode(errors="replace")))


COMPLETIONS = _Completions()
