import pytest

import flowexec as fx


@fx.op(inputs=["x: T[...]"], outputs=["y: T[...]"], attrs=["T: type"])
def sync_identity(x):
    return x


@fx.op(inputs=["x: T[...]"], outputs=["y: T[...]"], attrs=["T: type"], expensive=True)
def thread_identity(x):
    return x


@fx.op(inputs=["x: T[...]"], outputs=["y: T[...]"], attrs=["T: type"])
async def coroutine_identity(x):
    return x


@pytest.fixture(
    params=[fx.identity, sync_identity, thread_identity, coroutine_identity, fx.async_identity],
    ids=["built-in", "sync", "thread", "coroutine", "callback"],
)
def through(request):
    """An identity with each kind of kernel, since that decides how a subgraph is run."""
    return request.param


@pytest.fixture
def calls():
    """`calls.note(x)` is an op that passes `x` on, and adds it to this list."""

    class Calls(list):
        pass

    seen = Calls()

    @fx.op(inputs=["x: T[...]"], outputs=["y: T[...]"], attrs=["T: type"])
    def note(x):
        seen.append(x.tolist())
        return x

    seen.note = note
    return seen
