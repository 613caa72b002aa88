"""Generate the quickest ways into a plan, with the checks of its feeds unrolled.

On a few floats, a general loop over the feeds costs more than the arithmetic. A shortcut takes only
arrays that need no conversion and whose shapes have passed before. For anything else it does
nothing and returns None, and the caller takes the general way.
"""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

import numpy as np

from flowexec.core.errors import CancelledError
from flowexec.core.types.dims import Symbolic
from flowexec.functions.definition import Definition
from flowexec.graph.tensor import Tensor
from flowexec.scheduler.runtime import Runtime, cancelled_by_close
from flowexec.scheduler.straight import StraightStep
from flowexec.scheduler.wakers import AsyncioWaker, is_on_asyncio
from flowexec.session.executable import Executable
from flowexec.session.feeds import FeedChecker
from flowexec.session.reporting import note_failure

# This kind runs and counts a whole step, and returns the function's result.
Shortcut = Callable[[Sequence[Any]], Any]
# This kind also takes a deadline, and returns the coroutine of an awaited step.
AwaitedShortcut = Callable[[Sequence[Any], float | None], Coroutine[Any, Any, Any] | None]

_SOURCE = """
def shortcut(inputs):
    if len(inputs) == {count} and not runtime.closed:
        [{names}] = inputs{quick_first}
        if {are_arrays} ({shapes}) in accepted:
            try:
                next(begun)
                try:
                    if (results := run([{names}], None, cancellation)) is not None:
                        return {result}
                except CancelledError:
                    pass
                raise cancelled_by_close()
            except BaseException as error:
                note_failure(runtime.counters, error)
                raise
            finally:
                next(ended)
"""
# The quick entry of compiled code checks the arrays itself. It keeps the GIL throughout, so no
# other thread can see its step in flight, and the step can be counted afterwards.
_QUICK_FIRST = """
        if results := quick({names}):
            next(whole_steps)
            return {result}"""

_AWAITED_SOURCE = """
def shortcut(inputs, deadline):
    [{names}] = inputs
    if {are_arrays} (sizes := accepted.get(({shapes}))):
        if "sniffio" not in modules or is_on_asyncio():
            waker = AsyncioWaker(get_running_loop())
            return StraightStep(runtime, straight, inputs, sizes, deadline, waker).run()
"""


def no_shortcut(inputs: Sequence[Any], deadline: float | None = None) -> None:
    return None


def _is_checked_by_a_call(feed: Tensor) -> bool:
    """Return whether compiled code checks all that a feed's dtype and shape require.

    It checks constant sizes and equal names, but not an expression such as `2*n`.
    """
    dims = feed._facts.tracked_shape.dims or ()
    return not feed.dtype.hasobject and all(not isinstance(x, Symbolic) or x.name for x in dims)


def make_shortcut(executable: Executable, definition: Definition, runtime: Runtime) -> Shortcut:
    """Return the shortcut for blocking calls, if the plan is one region that can be called bare."""
    plan, feeds = executable.plan, executable.feeds
    if (
        plan.direct is None
        or plan.direct.uses_a_gpu
        or plan.direct.needs_sizes
        or plan.guards
        or not definition.tensors
    ):
        return no_shortcut
    names = [f"x{index}" for index in range(len(feeds.tensors))]
    region, counters = plan.direct, runtime.counters
    call, order = region.sole_call or (None, [])
    quick = call.quick if call and all(map(_is_checked_by_a_call, feeds.tensors)) else None
    in_order = ", ".join(names[index] for index in order)
    result = "results[0]" if definition.gives_one_tensor else "repack(results)"
    quick_first = _QUICK_FIRST.format(names=in_order, result=result) if quick else ""
    fields = {"result": result, "quick_first": quick_first, "count": len(names)}
    namespace: dict[str, Any] = {
        "CancelledError": CancelledError,
        "begun": counters.begun,
        "cancellation": runtime.cancellation,
        "cancelled_by_close": cancelled_by_close,
        "ended": counters.ended,
        "quick": quick,
        "note_failure": note_failure,
        "repack": definition.repack,
        "run": region.run,
        "runtime": runtime,
        # One `next` moves both counters, and Ctrl-C cannot come between them.
        "whole_steps": zip(counters.begun, counters.ended, strict=False),
    }
    return _generate(_SOURCE, fields, namespace, feeds)  # type: ignore[no-any-return]


def make_awaited_shortcut(executable: Executable, runtime: Runtime) -> AwaitedShortcut:
    """Return the shortcut for awaited calls, if the plan has straight-line code."""
    if executable.straight is None or executable.plan.guards:
        return no_shortcut
    namespace = {
        "AsyncioWaker": AsyncioWaker,
        "StraightStep": StraightStep,
        "get_running_loop": asyncio.get_running_loop,
        "is_on_asyncio": is_on_asyncio,
        "modules": sys.modules,
        "runtime": runtime,
        "straight": executable.straight,
    }
    return _generate(_AWAITED_SOURCE, {}, namespace, executable.feeds)  # type: ignore[no-any-return]


def _generate(
    template: str, fields: dict[str, Any], namespace: dict[str, Any], feeds: FeedChecker
) -> Any:
    """Fill in a template for these feeds, compile it in `namespace`, and return its function."""
    names = [f"x{index}" for index in range(len(feeds.tensors))]
    source = template.format(
        **fields,
        names=", ".join(names),
        are_arrays="".join(f"type({x}) is ndarray and {x}.dtype is {x}_dtype and " for x in names),
        shapes="".join(f"{x}.shape, " for x in names),
    )
    namespace |= {"accepted": feeds.accepted, "ndarray": np.ndarray}
    namespace |= {f"{x}_dtype": y.dtype for x, y in zip(names, feeds.tensors, strict=True)}
    exec(compile(source, "<flowexec shortcut>", "exec"), namespace)
    return namespace.pop("shortcut")
