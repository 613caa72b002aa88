"""A broken kernel gives an error that names it, never a hang or a wrong value."""

import asyncio
import gc

import numpy as np
import pytest

import flowexec as fx
from support.gates import Gate, Signal

same_shape = fx.register_op(
    "SameShape", inputs=["x: float32"], outputs=["y: float32"], shape_fn=fx.unchanged_shape
)


def node_with(body, kind="inline", x=None):
    """A node called 'broken', whose kernel of the given kind runs `body(ctx)`."""

    class Sync(fx.OpKernel):
        expensive = kind == "thread"

        def compute(self, ctx):
            body(ctx)

    class Coroutine(fx.OpKernel):
        async def compute(self, ctx):
            await asyncio.sleep(0)
            body(ctx)

    class Callback(fx.AsyncOpKernel):
        def compute_async(self, ctx, done):
            body(ctx, done) if kind == "raw" else (body(ctx), done())

    kernels = {"inline": Sync, "thread": Sync, "coroutine": Coroutine}
    fx.register_kernel("SameShape")(kernels.get(kind, Callback))
    return same_shape([1.0, 2.0] if x is None else x, name="broken")


@pytest.mark.parametrize("kind", ["inline", "thread", "coroutine", "callback"])
@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        (lambda ctx: None, r"output 0 \('y'\).*unset"),
        (lambda ctx: ctx.set_output(0, np.zeros(2)), "float64, but must be float32"),
        (lambda ctx: ctx.allocate_output(0, [3]), r"\[3\] does not fit \[2\]"),
        (lambda ctx: ctx.set_output(0, None), "got None"),
    ],
)
async def test_a_bad_output_is_refused(session, start, kind, body, complaint):
    with pytest.raises(fx.InternalError, match=f"node 'broken'.*{complaint}"):
        await start(session, node_with(body, kind) + 1)


def test_a_declared_shape_binds_even_where_the_static_one_is_unknown(session):
    x = fx.placeholder("float32")
    y = node_with(lambda ctx: ctx.allocate_output(0, [3]), x=x)
    assert session.run(y, {x: [1, 2, 3]}).shape == (3,)
    with pytest.raises(fx.InternalError, match=r"\[3\] does not fit \[2\]"):
        session.run(y, {x: [1, 2]})


def test_inputs_are_held_to_their_declared_shapes(session):
    @fx.op(inputs=["a: float32[n]", "b: float32[n]"])
    def pair(a, b):
        pass

    a, b = fx.placeholder("float32", ["p"]), fx.placeholder("float32", ["q"])
    with pytest.raises(fx.InvalidArgumentError, match="n is 1"):
        session.run(pair(a, b), {a: [1], b: [1, 2]})


def test_outputs_must_agree_on_a_new_dimension(session):
    @fx.op(outputs=["ids: int32[k]", "scores: float32[k]"])
    def search():
        return [1, 2], [0.5]

    with pytest.raises(fx.InternalError, match=r"'scores'.*search\.k is 2"):
        session.run(search())


def test_a_name_from_a_shape_function_is_held_to_the_feeds(session):
    @fx.op(outputs=["y: int32"], shape_fn=lambda c: c.set_output(0, ["batch"]))
    def three():
        return [1, 2, 3]

    x = fx.placeholder("int32", ["batch"])
    with pytest.raises(fx.InternalError, match="batch is 1"):
        session.run(three() + x, {x: [1]})


@pytest.mark.parametrize(
    ("result", "complaint"),
    [((1,), "must return 2 outputs"), (np.ones(2, int), "one ndarray"), ((1, 2.5), "without loss")],
)
def test_a_function_must_return_what_it_declares(session, result, complaint):
    two = fx.op(outputs=["a: int32", "b: int32"])(lambda: result)
    with pytest.raises(fx.InternalError, match=complaint):
        session.run(two())


def test_a_plain_function_that_returns_a_coroutine_is_refused(session):
    forgot_async = fx.op(outputs=["y: object"])(lambda: asyncio.sleep(0))
    with pytest.raises(fx.InternalError, match="async def"):
        session.run(forgot_async())


async def test_done_dropped_at_once(session, start):
    with pytest.raises(fx.InternalError, match=r"node 'broken'.*dropped `done`"):
        await start(session, node_with(lambda ctx, done: None, "raw"))


async def test_done_dropped_later_in_a_cycle(session, start):
    held, started = [], Signal()

    def body(ctx, done):
        cycle = [done]
        cycle.append(cycle)
        held.append(cycle)
        asyncio.get_running_loop().call_soon(started.set)

    step = start(session, node_with(body, "raw"))
    await started
    held.clear()
    gc.collect()
    with pytest.raises(fx.InternalError, match="dropped `done`"):
        await step


async def test_a_second_done_raises_and_changes_nothing(session, start):
    kept = []

    def body(ctx, done):
        ctx.set_output(0, ctx.input(0))
        done()
        with pytest.raises(fx.FailedPreconditionError, match=r"'broken'.*twice"):
            done()
        kept.append(done)

    assert (await start(session, node_with(body, "raw"))).tolist() == [1, 2]
    with pytest.raises(fx.FailedPreconditionError):
        kept[0]()


async def test_a_second_done_that_escapes_the_kernel_is_only_logged(session, start, caplog):
    def body(ctx, done):
        ctx.set_output(0, ctx.input(0))
        done()
        done()

    assert (await start(session, node_with(body, "raw"))).tolist() == [1, 2]
    assert "called twice" in caplog.text


async def test_raising_ends_a_callback_kernels_call(session, start):
    kept = []

    def body(ctx, done):
        kept.extend([ctx, done])
        raise ValueError("bad request")

    with pytest.raises(fx.UnknownError, match="bad request"):
        await start(session, node_with(body, "raw"))
    ctx, done = kept
    with pytest.raises(fx.FailedPreconditionError):
        ctx.input(0)
    done()


@pytest.mark.parametrize("kind", ["inline", "thread", "coroutine", "callback"])
async def test_a_context_dies_with_its_call(session, start, kind):
    kept = []
    await start(
        session, node_with(lambda ctx: (kept.append(ctx), ctx.allocate_output(0, [2])), kind)
    )
    for use in (
        lambda c: c.set_output(0, [1, 2]),
        lambda c: c.step_id,
        lambda c: c.fail(OSError()),
    ):
        with pytest.raises(fx.FailedPreconditionError, match="'broken' is dead"):
            use(kept[0])


@pytest.mark.parametrize(
    "body",
    [
        lambda ctx: ctx.input(1),
        lambda ctx: ctx.input(-1),
        lambda ctx: ctx.set_output(1, 0),
        lambda ctx: ctx.expected_output_dtype(1),
    ],
)
def test_a_bad_index_is_out_of_range(session, body):
    with pytest.raises(fx.OutOfRangeError, match="node 'broken'"):
        session.run(node_with(body))


@pytest.mark.parametrize("kind", ["thread", "coroutine", "callback"])
@pytest.mark.parametrize("error", [SystemExit(3), StopIteration(), GeneratorExit()])
async def test_no_exception_can_hang_a_step(session, start, kind, error):
    def body(ctx):
        raise error

    with pytest.raises(fx.UnknownError, match="node 'broken'"):
        await start(session, node_with(body, kind), timeout=60)


async def test_a_timeout_lists_the_nodes_still_running(session, one, start, clock):
    @fx.op(inputs=["x: float32"])
    async def expire(x):
        clock.skipped += 60

    first, second, quick = Gate("callback"), Gate("coroutine"), Gate("callback")
    fetches = [
        first(one, name="first"),
        expire(quick(one, name="quick")),
        second(one, name="second"),
    ]
    step = start(session, fetches, timeout=60)
    await asyncio.gather(first.started, second.started)
    quick.finish()
    with pytest.raises(
        fx.DeadlineExceededError, match="still running: 'first', 'second'"
    ) as caught:
        await step
    assert "'quick'" not in str(caught.value)
    first.finish()
