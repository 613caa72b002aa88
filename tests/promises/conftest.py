import functools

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
