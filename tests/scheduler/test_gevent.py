"""Functions that were loaded before gevent patched the process go on working."""

import socket
import subprocess
import sys
import textwrap
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.processes import run_python

# Two sessions have loops, and one of them a nested loop. A worker's kernel waits as gevent does.
MODEL = textwrap.dedent("""
    import asyncio, time
    import flowexec as fx

    INT = {"inputs": ["x: int32[]"], "outputs": ["y: int32[]"]}

    @fx.op(**INT, expensive=True)
    def score(x):
        time.sleep(0.001)
        return x + 1

    @fx.op(**INT, limit=2, timeout=60)
    async def look_up(x):
        await asyncio.to_thread(time.sleep, 0.001)
        return 2 * x

    @fx.op(**INT)
    async def nest(x):
        return inner(x)

    @fx.function(inputs=["x: int32[]"])
    def inner(x):
        return look_up(x)

    @fx.function(inputs=["x: int32[]"])
    def model(x):
        return fx.batched(fx.abs, [fx.reshape(score(look_up(nest(x))), [1])])[0]
""")


@pytest.mark.parametrize("before", ["", "model.session", "model(0)"])
def test_greenlets_share_a_function(before):
    output = run_python(
        MODEL
        + before
        + textwrap.dedent("""
            import gevent.monkey
            gevent.monkey.patch_all(ssl=False)
            calls = [gevent.spawn(model, i, timeout=60) for i in range(20)]
            print([int(call.get()) for call in calls] + list(map(int, model.map([20, 21]))))
        """)
    )
    assert output == str([4 * i + 1 for i in range(22)])


def test_a_preloaded_app_serves_under_gunicorn(tmp_path):
    app = """
        model(0)

        def app(environ, start_response):
            start_response("200 OK", [])
            return [b"%d" % model(int(environ["QUERY_STRING"]), timeout=60)]
    """
    (tmp_path / "served.py").write_text(MODEL + textwrap.dedent(app))
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(number):
        with opener.open(f"http://127.0.0.1:{port}/?{number}", timeout=60) as response:
            return int(response.read())

    with socket.create_server(("127.0.0.1", 0)) as listener:
        port, descriptor = listener.getsockname()[1], listener.fileno()
        options = ["--preload", "-k", "gevent", "-w", "2", "-b", f"fd://{descriptor}"]
        command = [sys.executable, "-m", "gunicorn", *options, "--no-control-socket", "served:app"]
        with subprocess.Popen(command, cwd=tmp_path, pass_fds=[descriptor]) as server:
            try:
                with ThreadPoolExecutor(8) as clients:
                    assert list(clients.map(ask, range(40))) == [4 * i + 1 for i in range(40)]
            finally:
                server.terminate()
