"""End the waits that nothing else would end.

Policy. There are two causes. A step is *stranded* if its event loop has closed, and is then ended
from outside. A run that a kernel makes from a *plain thread*, which inherits no context variables,
does not know that it is nested, so it may wait for a worker, slot, permit or loop that its own
caller holds. `thread_waits` traces such a run to its kernel, and it is then treated as nested.

State. A session's watchdog thread calls `resolve_stalls` while anything waits for a worker, a slot
or a permit, so a step that does not wait pays nothing. The only fields that tracing changes are a
step's `context` and the session's `late_nestings`.
"""

from __future__ import annotations

import contextvars
import threading
import time
from collections.abc import Callable

from flowexec.core.ops.context import running_call
from flowexec.core.system import workers
from flowexec.core.system.workers import Job
from flowexec.scheduler.loops import (
    SessionLoops,
    above_level,
    blocked_threads,
    levels_by_thread,
    lowest_free_level,
    waiting_thread,
    with_value,
)
from flowexec.scheduler.scope import Scope, SessionState
from flowexec.scheduler.thread_waits import ThreadWaits
from flowexec.scheduler.waiting import complete, wait_until
from flowexec.scheduler.wakers import ThreadWaker

_POLL_SECONDS = 0.01
# A thread that has just handed out work gets this long to begin waiting for it.
_PARENT_SECONDS = 0.002


def end_stranded(state: SessionState) -> None:
    """End the steps, and the calls that steps left behind, whose event loop has closed."""
    for scope in list(state.scopes):
        if (loop := scope.waker.loop) is not None and loop.is_closed():
            scope.strand(is_left_behind=scope.is_over)


def resolve_stalls(state: SessionState) -> None:
    """End stranded steps, and unblock the runs that kernels have made from plain threads."""
    end_stranded(state)
    by_thread: dict[int, list[Scope]] = {}
    for step in state.unfinished_steps():
        if thread := _plain_thread(step):
            by_thread.setdefault(thread, []).append(step)
    if not by_thread:
        return
    waits, untraced = ThreadWaits(), list[Scope]()
    for thread, steps in by_thread.items():
        _mark_nested(steps, *waits.trace(thread))
        if any(step.enclosing_call for step in steps):
            state.workers.exempt_one(_serves(steps))
        else:
            untraced += steps
    # The workers may be waiting for one of these threads, in a way that cannot be traced.
    state.workers.exempt_one_if_stuck(_serves(untraced), waits.is_blocked)


def find_waiting_parent(step: Scope) -> bool:
    """Trace a blocking step's thread now, and return whether a thread or kernel waits for it."""
    if step.waker.is_awaited or not (thread := _plain_thread(step)):
        return False
    time.sleep(_PARENT_SECONDS)
    return _mark_nested([step], *ThreadWaits().trace(thread))


def _mark_nested(steps: list[Scope], waiters: list[int], call: object) -> bool:
    """Record in the steps' contexts who waits for them, and return whether anyone does."""
    for step in steps if waiters or call else ():
        if (context := _nested_context(step.context, waiters, call)) is not step.context:
            step.context = context
            step.runtime.late_nestings += 1
    return bool(waiters or call)


def _plain_thread(step: Scope) -> int | None:
    """Return the thread that waits for a step, if a kernel could be waiting for that thread."""
    thread = step.waker.thread
    if step.waker.is_awaited and thread in levels_by_thread:
        thread = step.context.get(waiting_thread)
    return None if thread == threading.main_thread().ident else thread


def _nested_context(
    context: contextvars.Context, waiters: list[int], call: object
) -> contextvars.Context:
    """Return `context` as it would be, had it been inherited from the waiting threads and call."""
    if call is not None and context.get(running_call) is None:
        context = with_value(context, running_call, call)
        context = above_level(context, call.scope.level - 1)  # type: ignore[attr-defined]
    if not context.get(blocked_threads, frozenset()).issuperset(waiters):
        context = with_value(context, blocked_threads, frozenset(waiters))
        for level in filter(lambda x: x is not None, map(levels_by_thread.get, waiters)):
            context = above_level(context, level)  # type: ignore[arg-type]
    return context


def _serves(steps: list[Scope]) -> Callable[[Job], bool]:
    """Return a test of whether a job works for any of these steps."""
    wanted = set(steps)

    def serves(job: Job) -> bool:
        return isinstance(job.owner, Scope) and not wanted.isdisjoint(job.owner.steps_served())

    return serves


def avoid_blocked_loop(
    loops: SessionLoops, context: contextvars.Context, deadline: float | None
) -> contextvars.Context:
    """Return the context for a blocking step, with a higher level if its loop is waiting for it.

    A kernel on the session's loop may be blocked on this very thread. A task cannot move to another
    loop, so that has to be found out before the step begins. If the loop answers a ping, it is
    free. Until it does, this looks for a chain of waits from the loop to this thread.
    """
    level = context.get(lowest_free_level, 0)
    found = loops.by_level.get(level)
    if found is None or not found.is_in_a_kernel() or context.get(running_call) is not None:
        return context
    if (thread := threading.get_ident()) == threading.main_thread().ident:
        return context
    waker, answers = ThreadWaker(), list[None]()

    def answer() -> None:
        answers.append(None)
        waker.wake()

    found.loop.call_soon_threadsafe(answer)
    stalled_at = time.monotonic() + workers.STALL_SECONDS
    while True:
        complete(wait_until(waker, lambda: bool(answers), time.monotonic() + _POLL_SECONDS))
        if answers or (deadline is not None and time.monotonic() >= deadline):
            return context
        waits = ThreadWaits()
        context = _nested_context(context, *waits.trace(thread))
        if context.get(lowest_free_level, 0) > level:
            return context
        if time.monotonic() >= stalled_at:
            if not waits.is_blocked(found.ident or 0):
                return context
            return avoid_blocked_loop(loops, above_level(context, level), deadline)
