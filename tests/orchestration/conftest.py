import pytest


@pytest.fixture(autouse=True)
def _server(server):
    pass


@pytest.fixture(params=[True, False], ids=["tracked", "light"])
def track(request):
    return request.param
