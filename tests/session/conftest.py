import functools

import pytest

from support.gates import start_step


@pytest.fixture(params=["blocking", "awaited"])
def start(request):
    return functools.partial(start_step, request.param)
