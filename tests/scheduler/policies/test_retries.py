import time

import numpy as np
import pytest

import flowexec as fx
from support.gates import start_step
from support.policies import LONG, Held, begun, cancel, op_from, user


def failing(*errors):
    def fn(x):
        fn.calls += 1
        if fn.calls <= len(errors):
            raise errors[fn.calls - 1]
        return x + 1

    fn.calls = 0
    return fn


async def test_only_the_node_that_failed_runs_again(session, x, style, mode):
    before, flaky = failing(), failing(ConnectionError(), ConnectionResetError())
    y = op_from(style, flaky, retries=2, retry_on=(ConnectionError,))(op_from("inline", before)(x))
    assert await start_step(mode, session, y, {x: [1]}) == 3
    assert (before.calls, flaky.calls, session.stats()["retries"]) == (1, 3, 2)


async def test_the_last_error_is_the_steps(session, x, style, mode):
    fn = failing(OSError("first"), last := OSError("last"))
    with pytest.raises(fx.UnknownError, match=r"node 'flaky' .*OSError: last") as caught:
        await start_step(mode, session, op_from(style, fn, retries=1)(x, name="flaky"), {x: [1]})
    assert caught.value.__cause__ is last
    assert caught.value.step_id > 0


@pytest.mark.parametrize(
    ("error", "retry_on", "calls"),
    [
        (KeyError(), ConnectionError, 1),
        (fx.UnavailableError("down"), [fx.UnavailableError], 2),
        (fx.InternalError("HTTP 500"), None, 2),
        (fx.InvalidArgumentError("wrong shape"), None, 1),
    ],
)
def test_which_errors_are_retried(session, x, error, retry_on, calls):
    fn = failing(error, error)
    with pytest.raises(fx.OpError):
        session.run(op_from("inline", fn, retries=1, retry_on=retry_on)(x), {x: [1]})
    assert fn.calls == calls


@pytest.mark.parametrize("wrong", [np.zeros(2, "float32"), np.zeros(1, "int8")])
def test_wrong_outputs_are_never_retried(session, x, style, wrong):
    with pytest.raises(fx.InternalError, match="output 0"):
        session.run(op_from(style, lambda x: wrong, retries=3)(x), {x: [1]})
    assert session.stats()["retries"] == 0


def test_inputs_that_do_not_fit_are_neither_retried_nor_covered(session):
    fn, anything = failing(), fx.placeholder("float32", None)
    with pytest.raises(fx.InvalidArgumentError, match=r"must be \[n\]"):
        session.run(op_from("inline", fn, retries=3, fallback=fn)(anything), {anything: 1})
    assert fn.calls == 0


def test_a_pause_that_would_pass_the_deadline_is_not_taken(session, x):
    fn = failing(*[OSError("down")] * 1000)
    y = op_from("inline", fn, retries=999)(x)
    with pytest.raises(fx.OpError, match=r"down|timed out"):
        session.run(y, {x: [1]}, timeout=0.2)
    # The pauses are at least 5, 10, 20, 40, 80 and 160 ms.
    assert fn.calls <= 6


async def test_cancelling_a_step_ends_its_retries(session, x):
    op = Held("callback", retries=5)
    step = await begun(session, op(x), {x: [1]})
    op.calls[0].fail(OSError())
    await cancel(step)
    await session.aclose()
    assert op.closed.done()
    assert len(op.calls) == 1


async def test_an_attempt_that_times_out_is_told_and_retried(session, x, waiting_style, mode):
    op = Held(waiting_style, timeout=0.5, retries=20, retry_on=ConnectionError)
    user.set("ann")
    step = start_step(mode, session, op(x), {x: [1]}, timeout=LONG)
    first = await op.call(0)
    assert first.deadline <= time.monotonic() + 0.5
    await first.told
    second = await op.call(1)
    first.fail(OSError("too late to matter"))
    second.finish()
    assert await step == 2
    assert first.step_id == second.step_id
    assert mode == "blocking" or first.user == second.user == "ann"


async def test_a_timeout_with_no_retry_left_fails_the_node(session, x, waiting_style, mode):
    op = Held(waiting_style, timeout=0.05)
    with pytest.raises(fx.DeadlineExceededError, match=r"node 'slow' .*the attempt timed out"):
        await start_step(mode, session, op(x, name="slow"), {x: [1]})
    for call in op.calls:
        call.finish()


def test_what_a_kernel_returns_once_it_has_been_cancelled_is_dropped(session, x):
    def give_up(x):
        while not fx.current_context().cancelled:
            pass
        return x

    with pytest.raises(fx.DeadlineExceededError):
        session.run(op_from("inline", give_up, timeout=0.01)(x), {x: [1]})


def test_a_failed_attempt_leaves_no_size_behind(session):
    answers = [([1, 2, 3], [1]), ([1, 2], [3, 4])]

    @fx.op(outputs=["a: int32[k]", "b: int32[k]"], fallback=lambda: answers[1])
    def search():
        return answers[0]

    assert [result.tolist() for result in session.run(search())] == [[1, 2], [3, 4]]


def test_a_callback_kernel_that_fails_and_never_ends_is_retried(session, x):
    kept = []
    build = fx.register_op("FailsAndStays", inputs=["x: float32[n]"], outputs=["y: float32[n]"])

    @fx.register_kernel("FailsAndStays", retries=1)
    class Kernel(fx.AsyncOpKernel):
        def compute_async(self, ctx, done):
            kept.append(done)
            if len(kept) == 1:
                ctx.fail(OSError())
            else:
                ctx.set_output(0, ctx.input(0))
                done()

    assert session.run(build(x), {x: [5]}) == 5
    kept[0]()
