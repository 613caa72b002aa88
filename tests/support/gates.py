"""Kernels that end only when a test tells them to, so that it can choose the order of events."""

import asyncio
import itertools
import threading
import weakref
from concurrent.futures import Future

import flowexec as fx

STYLES = ["coroutine", "callback", "thread"]
_gates = weakref.WeakValueDictionary()
_keys = itertools.count()


class Signal(Future):
    """A one-off event that any thread can set, and any loop can await."""

    def set(self, value=None):
        if not self.done():
            self.set_result(value)

    def __await__(self):
        return asyncio.shield(asyncio.wrap_future(self)).__await__()


class Gate:
    """One node, `gate(x)`, and its one call. By default it gives its input plus one."""

    def __init__(self, style):
        self.style = style
        self.started, self.told, self.ended, self.closed = Signal(), Signal(), Signal(), Signal()
        self.outcome = Signal()
        self.calls = self.closes = 0
        self.key = next(_keys)
        _gates[self.key] = self

    def __call__(self, x, name=None):
        return _BUILDERS[self.style](x, key=self.key, name=name)

    def finish(self):
        self.outcome.set(None)
        return self

    def fail(self, error):
        self.outcome.set(error)
        return self


class _Gated:
    def __init__(self, ctx):
        self.gate = _gates[ctx.get_attr("key")]

    def begin(self, ctx):
        self.gate.calls += 1
        ctx.on_cancel(self.gate.told.set)
        self.gate.started.set(ctx.step_id)

    def conclude(self, ctx):
        if error := self.gate.outcome.result():
            ctx.fail(error)
        else:
            ctx.set_output(0, ctx.input(0) + 1)

    def close(self):
        self.gate.closes += 1
        self.gate.closed.set()


_BUILDERS = {
    style: fx.register_op(
        f"Gated_{style}", inputs=["x: T[...]"], outputs=["y: T[...]"], attrs=["T: type", "key: int"]
    )
    for style in STYLES
}


@fx.register_kernel("Gated_coroutine")
class _Coroutine(_Gated, fx.OpKernel):
    async def compute(self, ctx):
        self.begin(ctx)
        try:
            await self.gate.outcome
            self.conclude(ctx)
        finally:
            self.gate.ended.set()


@fx.register_kernel("Gated_thread")
class _Thread(_Gated, fx.OpKernel):
    expensive = True

    def compute(self, ctx):
        self.begin(ctx)
        self.conclude(ctx)
        self.gate.ended.set()


@fx.register_kernel("Gated_callback")
class _Callback(_Gated, fx.AsyncOpKernel):
    def compute_async(self, ctx, done):
        def on_outcome(_):
            self.conclude(ctx)
            done()
            self.gate.ended.set()

        self.begin(ctx)
        self.gate.outcome.add_done_callback(on_outcome)


def in_thread(fn, *args, **kwargs):
    """Call `fn` on a daemon thread, and give a signal with its result or exception."""
    result = Signal()

    def work():
        try:
            result.set_result(fn(*args, **kwargs))
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return result


def start_step(mode, session, *args, **kwargs):
    """Begin a "blocking" or an "awaited" step, and give something to await for its result."""
    if mode == "blocking":
        return in_thread(session.run, *args, **kwargs)
    return asyncio.ensure_future(session.run_async(*args, **kwargs))


async def until(condition):
    """Wait for a state that nothing signals."""
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.001)
