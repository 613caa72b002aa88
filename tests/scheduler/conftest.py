import pytest

import flowexec as fx
from support.policies import MODES


@pytest.fixture(params=MODES)
def mode(request):
    return request.param


@pytest.fixture
def x(graph):
    return fx.placeholder("float32", ["n"], name="x")
