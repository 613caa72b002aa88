"""`flowexec.testing`."""

import asyncio

import numpy as np
import pytest

import flowexec as fx
from flowexec.testing import ManualKernel, check_shape_fn
from support.gates import in_thread


@fx.op(inputs=["x: int32[]"], outputs=["y: int32[]"])
def remote(x):
    raise AssertionError("the real kernel ran")


@pytest.fixture
def manual():
    return ManualKernel()


@pytest.fixture
def session(graph, manual):
    with fx.Session(graph, overrides={remote: manual}) as session:
        yield session


async def test_a_test_chooses_the_order_in_which_calls_end(session, manual, start):
    step = start(session, [remote(1, name="a"), remote(2, name="b")])
    first, second = await manual.next_call_async(), await manual.next_call_async()
    assert [(x.node_name, x.inputs) for x in (first, second)] == [("a", (1,)), ("b", (2,))]
    assert first.step_id == second.step_id
    second.finish(20)
    first.finish(10)
    assert await step == [10, 20]
    with pytest.raises(fx.FailedPreconditionError, match="has ended"):
        first.finish(11)


async def test_a_failed_call_fails_its_step_and_cancels_the_other(session, manual, start):
    step = start(session, [remote(1, name="a"), remote(2)])
    first, second = await manual.next_call_async(), await manual.next_call_async()
    first.fail(cause := TimeoutError("no answer"))
    with pytest.raises(fx.UnknownError, match="node 'a'") as caught:
        await step
    assert caught.value.__cause__ is cause
    assert (first.cancelled, second.cancelled) == (False, True)
    second.finish(1)


def test_it_makes_an_op_of_its_own_for_a_blocking_test(session, manual):
    pair = fx.op(outputs=["a: int32[]", "b: string"])(manual)
    step = in_thread(session.run, pair())
    manual.next_call().finish(1, "two")
    assert step.result() == (1, "two")


async def test_waiting_for_a_call_that_never_comes_fails(manual):
    with pytest.raises(TimeoutError, match="not called"):
        manual.next_call(0)
    with pytest.raises(TimeoutError, match="not called"):
        await manual.next_call_async(0)


def joining(shape_fn):
    @fx.op(inputs=["a: float32", "b: float32"], outputs=["y: float32"], shape_fn=shape_fn)
    async def join(a, b):
        await asyncio.sleep(0)
        return np.concatenate([a, b])

    return join


def right(c):
    (a,), (b,) = c.input(0).with_rank(1), c.input(1).with_rank(1)
    c.set_output(0, [None if None in (a, b) else a + b])


def always_wrong(c):
    c.set_output(0, c.input(0))


def needs_sizes(c):
    c.set_output(0, [c.input(0).as_list()[0] + c.input(1).as_list()[0]])


def wrong_for_names(c):
    (a,), (b,) = c.input(0).with_rank(1), c.input(1).with_rank(1)
    c.set_output(0, [a + b if isinstance(a, int) and isinstance(b, int) else a])


def test_right_shape_functions_pass():
    check_shape_fn(joining(right), [1, 2], [3, 4, 5])
    check_shape_fn(fx.matmul, np.ones((2, 3)), np.ones((3, 4)))
    check_shape_fn(fx.concat, [np.ones((2, 3)), np.ones((1, 3))], axis=0)


@pytest.mark.parametrize(
    ("shape_fn", "message"),
    [
        (always_wrong, r"shape \[5\] does not fit \[2\]"),
        (needs_sizes, r"for inputs \[in0_0\], \[in1_0\]: the kernel runs, but .*TypeError"),
        (wrong_for_names, r"output 0 of shape \[5\] does not fit \[in0_0\]"),
    ],
)
def test_a_wrong_shape_function_is_caught(shape_fn, message):
    with pytest.raises(AssertionError, match=message):
        check_shape_fn(joining(shape_fn), [1, 2], [3, 4, 5])


def test_a_builder_of_several_nodes_is_refused():
    with pytest.raises(fx.InvalidArgumentError, match="must add one node"):
        check_shape_fn(lambda x: fx.exp(fx.tanh(x)), [1.0])
