"""`run` works anywhere, and coroutines run on the loop that they should."""

import asyncio
import contextvars
import functools
from concurrent.futures import ThreadPoolExecutor

import pytest

import flowexec as fx
from support.gates import in_thread
from support.processes import run_python


@fx.op(outputs=["loop: object[]"])
async def running_loop():
    return asyncio.get_running_loop()


@fx.op(inputs=["x: int32[]"], outputs=["y: int32[]"])
async def doubled(x):
    await asyncio.sleep(0)
    return 2 * x


async def test_awaited_steps_use_the_callers_loop_and_others_one_lasting_loop(session):
    loop = running_loop()
    assert (await session.run_async(loop)).item() is asyncio.get_running_loop()
    lasting = session.run(loop).item()
    assert lasting is not asyncio.get_running_loop()
    assert (await in_thread(session.run, loop)).item() is lasting


async def test_a_callback_kernel_has_a_running_loop_either_way(session, start):
    soon = fx.register_op("Soon")

    @fx.register_kernel("Soon")
    class Soon(fx.AsyncOpKernel):
        def compute_async(self, ctx, done):
            asyncio.get_running_loop().call_soon(done)

    assert await start(session, soon()) is None


async def test_many_threads_and_loops_share_a_session(session):
    x = fx.placeholder("int32", [])
    y = doubled(fx.async_identity(x + 1)) - 2

    def blocking(base):
        return [session.run(y, {x: base + i}) for i in range(50)]

    async def awaited(base):
        return await asyncio.gather(*(session.run_async(y, {x: base + i}) for i in range(50)))

    work = [in_thread(blocking, 100 * k) for k in range(4)]
    work += [in_thread(asyncio.run, awaited(100 * k)) for k in range(4, 8)]
    assert await asyncio.gather(*work) == [[2 * (100 * k + i) for i in range(50)] for k in range(8)]


@pytest.mark.parametrize("kinds", ["iii", "ttt", "ccc", "ctc", "cic", "tct"])
async def test_runs_nest_through_inline_thread_and_coroutine_kernels(session, start, kinds):
    def wrap(inner, kind):
        def nested():
            return session.run(inner, timeout=60) + 1

        async def nested_coroutine():
            return nested()

        fn = nested_coroutine if kind == "c" else nested
        return fx.op(outputs=["y: int32[]"], expensive=kind == "t")(fn)()

    y = doubled(5)
    for kind in kinds:
        y = wrap(y, kind)
    assert await start(session, y) == 13


@pytest.mark.parametrize("own_executor", [False, True])
def test_a_run_in_an_executor_within_a_nested_run_avoids_the_blocked_loop(session, own_executor):
    @fx.op(outputs=["y: int32[]"])
    async def in_executor():
        run = functools.partial(session.run, innermost, timeout=20)
        return await asyncio.get_running_loop().run_in_executor(pool if own_executor else None, run)

    @fx.op(outputs=["y: int32[]"])
    async def blocks_its_loop():
        return session.run(middle)

    innermost, middle = doubled(5), in_executor()
    with ThreadPoolExecutor(1) as pool:
        assert session.run(blocks_its_loop()) == 10


async def test_more_nested_runs_than_workers(session):
    @fx.op(outputs=["y: int32[]"], expensive=True)
    def inner():
        return 1

    @fx.op(outputs=["y: int32[]"], expensive=True)
    def outer():
        return session.run(child, timeout=60)

    child = inner()
    assert await session.run_async([outer() for _ in range(200)]) == [1] * 200


async def test_an_awaited_run_nests_and_its_error_is_told_as_the_outer_nodes(session, start):
    @fx.op()
    async def inner():
        raise fx.NotFoundError("gone")

    @fx.op()
    async def outer():
        await session.run_async(child)

    child = inner(name="child")
    with pytest.raises(fx.NotFoundError, match=r"node 'parent'.*node 'child'.*gone") as caught:
        await start(session, outer(name="parent"))
    assert caught.value.node_name == "parent"
    assert caught.value.__cause__.step_id > caught.value.step_id


async def test_context_variables_reach_kernels_and_do_not_come_back(session):
    user = contextvars.ContextVar("user")

    def swap():
        seen = user.get()
        user.set("a kernel")
        return seen

    async def swap_later():
        await asyncio.sleep(0)
        return swap()

    build = fx.register_op("Swap", outputs=["user: string"])

    @fx.register_kernel("Swap")
    class Swap(fx.AsyncOpKernel):
        def compute_async(self, ctx, done):
            ctx.set_output(0, swap())
            done()

    spec = {"outputs": ["user: string"]}
    builders = [
        fx.op(**spec)(swap),
        fx.op(**spec, expensive=True)(swap),
        fx.op(**spec)(swap_later),
        build,
    ]
    fetches = [builder() for builder in builders * 2]
    user.set("caller")
    assert session.run(fetches) == await session.run_async(fetches) == ["caller"] * 8
    assert user.get() == "caller"


def test_a_session_works_after_fork():
    output = run_python("""
        import asyncio, os, threading, warnings
        warnings.simplefilter("ignore", DeprecationWarning)

        @fx.op(inputs=["x: float32"], outputs=["y: float32"])
        async def waits(x):
            await asyncio.sleep(0)
            return x

        @fx.op(inputs=["x: float32"], outputs=["y: float32"], expensive=True)
        def works(x):
            return x

        with fx.Graph() as g, fx.Session(g) as s:
            x, big = fx.placeholder("float32", [None]), np.ones(2**21, np.float32)
            f = s.compile(waits(x * 2 + 1) + works(x), [x])
            print(f(big)[-1], flush=True)
            compiling = threading.Thread(target=s.compile, args=(fx.tanh(fx.exp(x) - x), [x]))
            compiling.start()
            if os.fork() == 0:
                print(f(big)[-1], s.compile(-x * x, [x])(big)[-1], flush=True)
                s.close()
                os._exit(0)
            assert os.wait()[1] == 0
            compiling.join()
            print(f(big)[-1])
    """)
    assert output.split() == ["4.0", "4.0", "-1.0", "4.0"]


def test_stuck_kernels_and_an_open_session_do_not_block_exit():
    output = run_python("""
        import asyncio, threading

        @fx.op(expensive=True)
        def blocks():
            threading.Event().wait()

        @fx.op()
        async def blocks_its_loop():
            threading.Event().wait()

        with fx.Graph() as g:
            session = fx.Session(g)
            try:
                session.run([blocks(), blocks_its_loop()], timeout=0.3)
            except TimeoutError:
                print("timed out")
    """)
    assert output == "timed out"
