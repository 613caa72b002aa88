"""These tests run on the test device, or with FLOWEXEC_REAL_GPU set, on CuPy and a real GPU."""

import importlib
import os
import sys

import pytest

import flowexec as fx
from flowexec.devices import find_gpu
from support import gpu_load, simulated_cupy

IS_REAL = bool(os.environ.get("FLOWEXEC_REAL_GPU"))


def pytest_collection_modifyitems(items):
    if IS_REAL:  # A machine with a GPU need not have the test device's compilers.
        items[:] = [item for item in items if "machine" not in item.fixturenames]


@pytest.fixture
def machine(monkeypatch):
    """The test device, for the tests that look inside it."""
    monkeypatch.setitem(sys.modules, "cupy", simulated_cupy)
    monkeypatch.setattr(simulated_cupy, "machine", simulated_cupy.Machine())
    find_gpu.cache_clear()
    yield simulated_cupy.machine
    find_gpu.cache_clear()


@pytest.fixture
def cupy(request):
    if not IS_REAL:
        request.getfixturevalue("machine")
    return importlib.import_module("cupy")


@pytest.fixture
def load(cupy):
    return gpu_load.Real(cupy) if IS_REAL else gpu_load.Simulated(simulated_cupy.machine)


@pytest.fixture
def on_gpu(graph, cupy):
    with fx.Session(graph, device="GPU") as session:
        yield session
