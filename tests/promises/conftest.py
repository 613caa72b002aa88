import functools
import time
import types

import pytest

import flowexec as fx
from support.gates import STYLES, start_step


@pytest.fixture(params=["blocking", "awaited"])
def start(request):
    return functools.partial(start_step, request.param)


@pytest.fixture(params=STYLES)
def style(request):
    return request.param


@pytest.fixture
def one(graph):
    return fx.constant(1.0)


@pytest.fixture
def clock(monkeypatch):
    """The clock that steps check their deadlines by. Adding to `skipped` moves it on."""
    clock = types.SimpleNamespace(skipped=0, monotonic=lambda: time.monotonic() + clock.skipped)
    monkeypatch.setattr("flowexec.scheduler.step.time", clock)
    monkeypatch.setattr("flowexec.scheduler.scope.time", clock)
    return clock
