"""A sandbox's whole life on bubblewrap, and taking a warm one on Docker, against docker-py."""

import asyncio
import time
from statistics import median

import docker

from tangram_prefect import Pool, Sandbox

from .exec_latency import IMAGE
from .harness import measure, report

TIMES = 20


def docker_py() -> tuple[float, float]:
    """Until the first command has run, and until the container is gone."""
    client, ready, gone = docker.from_env(), [], []
    for _ in range(TIMES):
        start = time.perf_counter()
        box = client.containers.run(IMAGE, ["sleep", "600"], detach=True, network_mode="none")
        assert box.exec_run(["true"]).exit_code == 0
        ready.append(time.perf_counter() - start)
        box.remove(force=True)
        gone.append(time.perf_counter() - start)
    return median(ready), median(gone)


def ours(backend: str, warm: bool) -> tuple[float, float]:
    async def run() -> tuple[float, float]:
        ready, gone = [], []
        for _ in range(TIMES):
            if warm:
                await Sandbox.keep_warm(2, backend=backend)
            start = time.perf_counter()
            async with Sandbox(backend=backend) as box:
                assert (await box.exec("true")).exit_code == 0
                ready.append(time.perf_counter() - start)
            gone.append(time.perf_counter() - start)
        return median(ready), median(gone)

    with Pool():
        return asyncio.run(run())


if __name__ == "__main__":
    peer = measure(docker_py)
    cycle, warm = measure(ours, "bubblewrap", False)[1], measure(ours, "docker", True)[0]
    for what, own, theirs, target in (
        ("create, command, destroy on bubblewrap", cycle, peer[1], 8),
        ("take a warm Docker sandbox, command", warm, peer[0], 20),
    ):
        figures = f"{own * 1e3:.1f} ms; docker-py {theirs * 1e3:.0f} ms"
        report(what, figures, f"{theirs / own:.1f}x faster (target {target}x)")
