import itertools

import pytest

import flowexec as fx
from flowexec.scheduler.calls.chain import ChainCall
from support.plugins import SOURCES, STRICT, SocketGate

_numbers = itertools.count()


@pytest.fixture(scope="session")
def reports():
    return fx.load_op_library(SOURCES / "reports.c")


@pytest.fixture(scope="session")
def acts():
    return fx.load_op_library(SOURCES / "acts.c")


@pytest.fixture(scope="session")
def cpp():
    # Bazel's builds pass -fno-exceptions, which must not stop a CHECK from throwing.
    return fx.load_op_library(SOURCES / "cpp_api.cc", flags=[*STRICT, "-fno-exceptions"])


@pytest.fixture(scope="session")
def helpers():
    return fx.load_op_library(SOURCES / "helpers.cc", flags=STRICT)


@pytest.fixture(scope="session")
def eigen():
    return fx.load_op_library(SOURCES / "eigen_ops.cc", flags=STRICT)


@pytest.fixture
def new_gate():
    gates = []
    yield lambda: gates.append(SocketGate()) or gates[-1]
    for gate in gates:
        gate.close()


@pytest.fixture
def scripts(monkeypatch):
    """The runs of chains as scripts. Every chain counts as quick, however busy the machine is."""
    runs, run = [], ChainCall._run_script
    monkeypatch.setattr("flowexec.scheduler.calls.chain._QUICK_SECONDS", float("inf"))
    monkeypatch.setattr(ChainCall, "_run_script", lambda *a: runs.append(1) or run(*a))
    return runs


@pytest.fixture
def op_name():
    """A name that no other test registers."""
    return f"Plugin{next(_numbers)}"


@pytest.fixture
def value_of():
    def run(op):
        with fx.Graph() as graph, fx.Session(graph) as session:
            return int(session.run(graph.create_node(op).outputs[0]))

    return run
