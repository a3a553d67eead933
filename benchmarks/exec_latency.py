"""`box.exec("true")` on Docker, against the Engine API's update and exec, as the paper does it."""

import asyncio
import time
from statistics import median

import docker

from tangram_prefect import Pool, Sandbox
from tangram_prefect.managers.machine import allowed_cores

from .harness import measure, medians, report

IMAGE = "tangram-base"


def ours(backend: str) -> float:
    async def run() -> float:
        times = []
        async with Sandbox(backend=backend) as box:
            for _ in range(500):
                start = time.perf_counter()
                result = await box.exec("true")
                times.append(time.perf_counter() - start)
                assert result.exit_code == 0
        return median(times)

    with Pool():
        return asyncio.run(run())


def engine_api() -> float:
    client, cores, times = docker.from_env(), allowed_cores(), []
    box = client.containers.run(IMAGE, ["sleep", "600"], detach=True, network_mode="none")
    try:
        for turn in range(30):
            start = time.perf_counter()
            box.update(cpuset_cpus=str(cores[turn % len(cores)]))
            result = box.exec_run(["true"])
            times.append(time.perf_counter() - start)
            assert result.exit_code == 0
    finally:
        box.remove(force=True)
    return median(times)


if __name__ == "__main__":
    peer, own = medians(3, lambda: measure(engine_api), lambda: measure(ours, "docker"))
    report(
        'exec("true") on Docker',
        f"{own * 1e3:.2f} ms; Engine API {peer * 1e3:.1f} ms",
        f"{peer / own:.1f}x faster (target 20x)",
    )
