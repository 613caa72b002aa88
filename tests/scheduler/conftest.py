import pytest

import flowexec as fx
from support.policies import MODES, STYLES, WAITING_STYLES


@pytest.fixture(params=MODES)
def mode(request):
    return request.param


@pytest.fixture(params=STYLES)
def style(request):
    return request.param


@pytest.fixture(params=WAITING_STYLES)
def waiting_style(request):
    return request.param


@pytest.fixture
def x(graph):
    return fx.placeholder("float32", ["n"], name="x")
