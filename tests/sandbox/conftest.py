import pytest

from tangram_prefect import Pool, Sandbox


@pytest.fixture
def pool():
    with Pool() as pool:
        yield pool


@pytest.fixture
def box(pool, backend):
    with Sandbox(backend=backend, memory="128MiB", max_output="64KiB", max_transfer="8MiB") as box:
        yield box
