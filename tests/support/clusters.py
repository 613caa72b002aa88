"""Real clusters on loopback, and a desk at which their kernels report and wait."""

import asyncio
import contextlib
import importlib
import os
import socket
from unittest import mock

import dask
from distributed import Client, LocalCluster

import flowexec as fx

SETTINGS = {
    # Workers start and restart with Dask imported already.
    "distributed.worker.multiprocessing-method": "forkserver",
    "distributed.scheduler.allowed-failures": 1,
    # Or a worker is retired if it happens to be dead again 15 seconds after it first died.
    "distributed.deploy.lost-worker-timeout": "1h",
}


@contextlib.contextmanager
def local_cluster(workers, **options):
    with (
        # Dask sets OMP_NUM_THREADS=1 in this process too, which would hold for all later tests.
        mock.patch.dict(os.environ),
        dask.config.set(SETTINGS),
        LocalCluster(
            n_workers=workers,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            silence_logs=50,
            **options,
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


def warm_up():
    """Load all that a step needs, so that no test's timeout is spent on imports."""
    importlib.import_module("flowexec.cluster.worker_plugin")
    with fx.Graph() as graph, fx.Session(graph) as session:
        x = fx.placeholder("float32", [])
        session.compile(x * x + x, [x])(1)


class Visitor:
    """A kernel that has arrived, and goes on when it is let."""

    def __init__(self, connection):
        self._connection = connection
        connection.settimeout(60)
        with connection.makefile() as lines:
            pid, _, self.says = lines.readline().rstrip("\n").partition(" ")
        self.pid = int(pid)

    def let_go(self):
        self._connection.close()


class Desk:
    def __init__(self):
        self._server = socket.create_server(("127.0.0.1", 0), backlog=128)
        self._server.settimeout(60)
        self._visitors = []
        self.port = self._server.getsockname()[1]

    def next(self):
        self._visitors.append(visitor := Visitor(self._server.accept()[0]))
        return visitor

    def rest(self):
        """What those who have come, and have not been seen yet, say."""
        self._server.setblocking(False)
        said = []
        with contextlib.suppress(BlockingIOError):
            while True:
                said.append(self.next().says)
        self._server.settimeout(60)
        return said

    def close(self):
        self._server.close()
        for visitor in self._visitors:
            visitor.let_go()


def tell(port, text, wait=False):
    with socket.create_connection(("127.0.0.1", port)) as connection:
        connection.sendall(f"{os.getpid()} {text}\n".encode())
        if wait:
            connection.recv(1)


async def visit(port, text):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        writer.write(f"{os.getpid()} {text}\n".encode())
        await reader.read(1)
    finally:
        writer.close()


def held_op(port, only=None, **options):
    """Doubles its input after a visit to the desk, and reports being cancelled there."""

    @fx.op(inputs=["x: int64[]"], outputs=["y: int64[]"], **options)
    async def held(x):
        if only is None or x in only:
            try:
                await visit(port, x)
            except asyncio.CancelledError:
                tell(port, f"unwound {x}")
                raise
        return 2 * x

    return held


def compiled(client, op, **options):
    """A function of one integer, and its session."""
    with fx.Graph() as graph:
        x = fx.placeholder("int64", [])
        y = op(x, name="it")
    session = fx.Session(graph, cluster=client, **options)
    return session.compile(y, [x]), session
