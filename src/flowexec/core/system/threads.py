"""Start threads and pass them messages, in a process that gevent may patch at any time.

Once gevent has patched the process, a `threading.Thread` is a greenlet. That suits a worker, whose
kernel may use gevent's sockets. But an event loop needs a real *OS thread*, because asyncio allows
only one running loop on each. So does a thread that waits in C, which never yields to other
greenlets.
"""

from __future__ import annotations

import contextlib
import functools
import queue
import sys
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any, Generic, Protocol, TypeVar, cast

from flowexec.core.errors import ResourceExhaustedError

T = TypeVar("T")

_os_thread = threading.local()


class Thread(Protocol):
    def is_alive(self) -> bool: ...


class Inbox(Protocol[T]):
    """A mailbox that passes one message at a time to one reader, from any thread or a finalizer.

    Only a wake-up, which is `None`, may be put while another message is pending. The two may then
    arrive as one. `get` raises `queue.Empty` if it times out.
    """

    def put(self, item: T) -> None: ...
    def get(self, *, timeout: float | None = None) -> T: ...
    def empty(self) -> bool: ...


def is_patched_by_gevent() -> bool:
    monkey = sys.modules.get("gevent.monkey")
    return monkey is not None and bool(monkey.is_module_patched("threading"))


def new_inbox() -> Inbox[Any]:
    return _GeventInbox() if is_patched_by_gevent() else _LockInbox()


def start_thread(
    name: str, target: Callable[..., object], *arguments: object, needs_os_thread: bool = False
) -> Thread:
    """Start a daemon thread, or raise `ResourceExhaustedError`.

    Under gevent the thread is a greenlet, unless `needs_os_thread` is true.
    """
    if not is_patched_by_gevent():
        target, arguments = _run_without_gevent, (target, *arguments)
    thread = threading.Thread(target=target, args=arguments, name=name, daemon=True)
    try:
        if not is_patched_by_gevent():
            thread.start()
        elif needs_os_thread or getattr(_os_thread, "is_without_gevent", False):
            return _OsThread(thread.run)
        elif (hub := getattr(_os_thread, "home_hub", None)) is not None:
            # A greenlet on this OS thread would block it, and could not use the application's
            # sockets. So it starts on the application's hub.
            hub.loop.run_callback_threadsafe(sys.modules["gevent"].spawn, thread.start)
        else:
            thread.start()
    except RuntimeError as error:
        raise ResourceExhaustedError(f"cannot start a {name} thread: {error}") from None
    return thread


def _run_without_gevent(target: Callable[..., object], *arguments: object) -> None:
    """Run a thread's code, and have any threads that it starts be OS threads.

    A thread that began before gevent's patching may block on a real lock, or exit, at any time. A
    greenlet on it would then never run again.
    """
    _os_thread.is_without_gevent = True
    target(*arguments)


class GreenletExecutor(Executor):
    """The default executor of an event loop under gevent, which starts a greenlet for each call.

    A `ThreadPoolExecutor` would hang at exit, waiting for greenlets that belong to another OS
    thread.
    """

    def submit(self, fn: Callable[..., T], /, *arguments: Any, **keywords: Any) -> Future[T]:
        def run() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(fn(*arguments, **keywords))
                except BaseException as error:
                    future.set_exception(error)

        future: Future[T] = Future()
        start_thread("flowexec-executor", run)
        return future


class _OsThread:
    """A real OS thread under gevent. It remembers the application's hub, for `start_thread`."""

    def __init__(self, run: Callable[[], object]) -> None:
        gevent = sys.modules["gevent"]
        self._is_alive = True
        if getattr(_os_thread, "is_without_gevent", False):
            run, home_hub = functools.partial(_run_without_gevent, run), None
        else:
            home_hub = getattr(_os_thread, "home_hub", None) or gevent.get_hub()
        gevent.monkey.get_original("_thread", "start_new_thread")(self._run, (run, home_hub))

    def _run(self, run: Callable[[], object], home_hub: object) -> None:
        _os_thread.home_hub = home_hub
        try:
            run()
        finally:
            self._is_alive = False

    def is_alive(self) -> bool:
        return self._is_alive


class _LockInbox(Generic[T]):
    """An inbox that waits on a bare lock, which is held while no message is pending.

    `SimpleQueue` is not used, because its `get` can wait for ever if the timeout expires while its
    thread is preempted or is in a signal handler.
    """

    __slots__ = ("_item", "_lock")

    def __init__(self) -> None:
        self._item: T | None = None
        self._lock = threading.Lock()
        self._lock.acquire()

    def put(self, item: T) -> None:
        self._item = item
        with contextlib.suppress(RuntimeError):  # A wake-up is pending already.
            self._lock.release()

    def get(self, *, timeout: float | None = None) -> T:
        if not self._lock.acquire(timeout=-1 if timeout is None else timeout):
            raise queue.Empty
        item, self._item = self._item, None
        return cast("T", item)

    def empty(self) -> bool:
        return self._lock.locked()


class _GeventInbox(Generic[T]):
    """An inbox for use under gevent, whose own queues work only within one OS thread."""

    def __init__(self) -> None:
        self._items: deque[T] = deque()
        # While the reader waits, this holds its hub and the event that it waits for.
        self._reader: tuple[Any, Any] | None = None

    def put(self, item: T) -> None:
        self._items.append(item)
        if (reader := self._reader) is not None:
            reader[0].loop.run_callback_threadsafe(reader[1].set)

    def get(self, *, timeout: float | None = None) -> T:
        gevent = sys.modules["gevent"]
        # With no timer, gevent would take a wait for another thread to be a deadlock.
        seconds = threading.TIMEOUT_MAX if timeout is None else timeout
        self._reader = gevent.get_hub(), (event := gevent.event.Event())
        try:
            with gevent.Timeout(seconds, False):
                while not self._items:
                    event.wait()
                    event.clear()
        finally:
            self._reader = None
        if not self._items:
            raise queue.Empty
        return self._items.popleft()

    def empty(self) -> bool:
        return not self._items
