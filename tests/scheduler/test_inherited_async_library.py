"""An asyncio task whose context names Trio, because `anyio.run` set that in another thread."""

import asyncio
import threading

import anyio
import pytest

import flowexec as fx


@pytest.fixture
def await_from_trio():
    """Return a function with which Trio hands a coroutine to asyncio's loop in another thread."""
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()

    async def submit(coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, loop)

    yield lambda coroutine: anyio.run(submit, coroutine, backend="trio").result(60)
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


def test_a_failed_step_unwinds_and_raises_its_own_error(graph, session, await_from_trio):
    started, unwound = asyncio.Event(), []

    @fx.op(inputs=["x: int32[]"], outputs=["y: int32[]"])
    async def waits(x):
        try:
            started.set()
            await asyncio.Event().wait()
        finally:
            unwound.append(x)

    @fx.op(inputs=["x: int32[]"], outputs=["y: int32[]"])
    async def fails(x):
        await started.wait()
        raise OSError("disk full")

    with pytest.raises(fx.OpError, match="disk full"):
        await_from_trio(session.run_async([waits(1), fails(2)]))
    assert unwound == [1]


def test_a_session_closes(graph, await_from_trio):
    session = fx.Session(graph)
    await_from_trio(session.aclose())
    with pytest.raises(fx.FailedPreconditionError, match="closed"):
        session.run(fx.constant(1))
