"""Ops with policies, in each style of kernel."""

import asyncio
import collections
import contextvars
import threading
import time

import flowexec as fx
from flowexec.scheduler.offloading import WaitingStep
from support.gates import Signal, until
from support.ops import unique_op_name

STYLES = ["inline", "thread", "coroutine", "callback"]
WAITING_STYLES = STYLES[1:]
MODES = ["blocking", "awaited"]
# A wait that no test sits out.
LONG = 600

user = contextvars.ContextVar("user", default=None)


def _define(pure):
    name = unique_op_name()
    specs = {"inputs": ["x: float32[n]"], "outputs": ["y: float32[n]"]}
    return name, fx.register_op(name, pure=pure, **specs)


def op_from(style, fn, pure=False, **policies):
    """An op from `float32[n]` to `float32[n]`, whose kernel calls the plain function `fn`."""
    name, builder = _define(pure)

    class Sync(fx.OpKernel):
        expensive = style == "thread"

        def compute(self, ctx):
            ctx.set_output(0, fn(ctx.input(0)))

    class Coroutine(fx.OpKernel):
        async def compute(self, ctx):
            await asyncio.sleep(0)
            ctx.set_output(0, fn(ctx.input(0)))

    class Callback(fx.AsyncOpKernel):
        def compute_async(self, ctx, done):
            def work():
                try:
                    ctx.set_output(0, fn(ctx.input(0)))
                except Exception as error:
                    ctx.fail(error)
                done()

            threading.Thread(target=contextvars.copy_context().run, args=[work]).start()

    kernel = {"coroutine": Coroutine, "callback": Callback}.get(style, Sync)
    fx.register_kernel(name, **policies)(kernel)
    return builder


class HeldCall:
    """A call that ends when the test says so. By default it gives its input plus one."""

    def __init__(self, ctx):
        self.x, self.step_id, self.deadline = ctx.input(0), ctx.step_id, ctx.deadline
        self.user = user.get()
        self.told, self.ended, self.outcome = Signal(), Signal(), Signal()
        ctx.on_cancel(self.told.set)

    def finish(self):
        self.outcome.set(None)

    def fail(self, error):
        self.outcome.set(error)

    def conclude(self, ctx):
        if error := self.outcome.result():
            ctx.fail(error)
        else:
            ctx.set_output(0, self.x + 1)


class Held:
    """An op whose calls all wait for the test. `await op.call(i)` gives the i-th to start."""

    def __init__(self, style, pure=False, **policies):
        self.calls, self.closed = [], Signal()
        self._started = collections.defaultdict(Signal)
        self._lock = threading.Lock()
        name, self._builder = _define(pure)
        fx.register_kernel(name, **policies)(self._kernel(style))

    def __call__(self, x, name=None):
        return self._builder(x, name=name)

    def call(self, index):
        with self._lock:
            return self._started[index]

    def _begin(self, ctx):
        call = HeldCall(ctx)
        with self._lock:
            self.calls.append(call)
            started = self._started[len(self.calls) - 1]
        started.set(call)
        return call

    def _kernel(self, style):
        begin, closed = self._begin, self.closed

        class Closing:
            def close(self):
                closed.set()

        class Thread(Closing, fx.OpKernel):
            expensive = True

            def compute(self, ctx):
                call = begin(ctx)
                call.conclude(ctx)
                call.ended.set()

        class Coroutine(Closing, fx.OpKernel):
            async def compute(self, ctx):
                call = begin(ctx)
                try:
                    await call.outcome
                    call.conclude(ctx)
                finally:
                    call.ended.set()

        class Callback(Closing, fx.AsyncOpKernel):
            def compute_async(self, ctx, done):
                def on_outcome(_):
                    call.conclude(ctx)
                    done()
                    call.ended.set()

                call = begin(ctx)
                call.outcome.add_done_callback(on_outcome)

        return {"thread": Thread, "coroutine": Coroutine, "callback": Callback}[style]


async def begun(session, *args, **kwargs):
    """An awaited step that has been planned, and whose kernels have run to their first waits."""
    step = asyncio.ensure_future(session.run_async(*args, **kwargs))
    await asyncio.sleep(0)
    steps = session._runtime.unfinished_steps
    await until(lambda: not any(isinstance(x, WaitingStep) for x in steps()))
    await asyncio.sleep(0)
    return step


async def cancel(step):
    step.cancel()
    await asyncio.wait([step])


def wait_until_past(deadline):
    time.sleep(max(deadline - time.monotonic(), 0) + 0.001)
