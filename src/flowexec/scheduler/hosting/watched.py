"""Wrap a kernel so that its calls report to the watch of their step."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from typing import Any

from flowexec.core.types.dtypes import Array
from flowexec.scheduler.hosting.kernels import HostedCall, HostedKernel, resumed_through
from flowexec.scheduler.watching.watches import FrameWatch, OpenSpan


class WatchedKernel(HostedKernel):
    """A wrapper that records a span for each call. It shares its fields with the wrapped kernel."""

    __slots__ = ("_kernel",)

    def __init__(self, kernel: HostedKernel) -> None:
        self.__dict__ = kernel.__dict__
        self._kernel = kernel

    def begin(self, call: HostedCall, done: Callable[[], None] | None = None) -> Any:
        watch = call.frame.watch
        assert watch is not None
        open_span = call.open_span = watch.begin([self.node], call.inputs)
        if self.style in ("coroutine", "callback"):
            open_span.span._slices = []
        run = functools.partial(_run_slice, watch, open_span)
        result = run(self._kernel.begin, call, done)
        return resumed_through(run, result) if self.style == "coroutine" else result

    def collect(self, call: HostedCall) -> list[Array]:
        assert call.frame.watch is not None
        open_span, call.open_span = call.open_span, None  # The span may refer to the inputs.
        outputs = self._kernel.collect(call)
        call.frame.watch.end(open_span, outputs)
        return outputs

    def zeros(self, index: int, shape: Any) -> Array:
        return self._kernel.zeros(index, shape)

    def unwatched(self) -> HostedKernel:
        return self._kernel

    def note_failure(self, call: HostedCall, error: BaseException) -> None:
        """End the span of a call that has failed or timed out while its step goes on."""
        if call.frame.watch is not None and (open_span := getattr(call, "open_span", None)):
            call.frame.watch.fail(open_span, error)


def _run_slice(
    watch: FrameWatch, open_span: OpenSpan, fn: Callable[..., Any], *arguments: object
) -> Any:
    """Call `fn`, and record that time as a stretch in which the span was running."""
    span, start = open_span.span, time.perf_counter()
    slices = None if span.end else span._slices
    if slices is not None:
        slices.append((start, 0.0))
    try:
        return fn(*arguments)
    except StopIteration:  # A coroutine has returned.
        raise
    except BaseException as error:
        watch.fail(open_span, error)
        raise
    finally:
        if slices is not None:
            slices[-1] = start, time.perf_counter()
