import pytest

from support.policies import STYLES, WAITING_STYLES


@pytest.fixture(params=STYLES)
def style(request):
    return request.param


@pytest.fixture(params=WAITING_STYLES)
def waiting_style(request):
    return request.param
