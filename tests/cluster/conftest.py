import contextlib

import pytest

import flowexec as fx
from support.clusters import Desk, compiled, local_cluster, warm_up


# Not for longer, or its threads would be at work while other tests count memory and threads.
@pytest.fixture(scope="module")
def shared_client():
    with local_cluster(2) as client:
        yield client


@pytest.fixture
def client(shared_client):
    shared_client.wait_for_workers(2, timeout=60)  # An earlier test may have killed one.
    shared_client.run(warm_up)
    return shared_client


@pytest.fixture
def session(graph, client):
    with fx.Session(graph, cluster=client) as session:
        yield session


@pytest.fixture
def desk():
    with contextlib.closing(Desk()) as desk:
        yield desk


@pytest.fixture
def function_of(client):
    with contextlib.ExitStack() as stack:

        def function_of(op, **options):
            function, session = compiled(client, op, **options)
            stack.callback(session.close, drain=0)
            return function

        yield function_of
