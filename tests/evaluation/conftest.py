import asyncio

import pytest

from tangram_prefect import Pool, evaluate

from ..support.needs import need_backend


@pytest.fixture
def run(tmp_path):
    """Evaluates the tasks that the test has written under `tmp_path`/tasks, on Docker."""
    need_backend("docker")

    def run(agent="oracle", **options):
        with Pool():
            job = evaluate(tmp_path / "tasks", agent=agent, out=tmp_path / "jobs", **options)
            return asyncio.run(job)

    return run
