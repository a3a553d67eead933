"""Two bursty jobs, each in its own process: on one served pool of two cores, and on a core each.

A job sends a burst of CPU-bound commands, waits for them, and thinks for a random time. On a core
of its own it is busy a third of the time. The two jobs' times are drawn independently.
"""

import asyncio
import os
import subprocess
import sys
from contextlib import ExitStack
from random import Random
from statistics import fmean

from tests.support.observe import query
from tests.support.served import served_pool

from .harness import measure, report

SEEDS = (1, 2, 3)
BURSTS, COMMANDS, CPU_SECONDS = 12, 6, 0.15
THINK_SECONDS = 2 * COMMANDS * CPU_SECONDS

_BURN = f"python3 -Sc 'import time\nwhile time.process_time() < {CPU_SECONDS}: pass'"


def job(seed: str, core: str = "") -> None:
    from tangram_prefect import Pool, Sandbox

    async def run() -> None:
        rng = Random(seed)
        boxes = [await Sandbox.create(backend="bubblewrap") for _ in range(COMMANDS)]
        for _ in range(BURSTS):
            await asyncio.sleep(rng.expovariate(1 / THINK_SECONDS))
            results = await asyncio.gather(*(box.exec(_BURN) for box in boxes))
            assert all(result.exit_code == 0 for result in results)

    with Pool(cpuset=core) if core else Pool(address=os.environ["TANGRAM_POOL"]):
        asyncio.run(run())


def mean_act(seed: int, shared: bool) -> float:
    cores = sorted(os.sched_getaffinity(0))[:2]
    program = "import sys; from benchmarks.two_jobs import job; job(*sys.argv[1:])"
    with ExitStack() as stack:
        if shared:
            os.environ["TANGRAM_POOL"] = stack.enter_context(served_pool("--cpus", 2)).address
        arguments = [(f"{seed}-{core}", "" if shared else str(core)) for core in cores]
        jobs = [subprocess.Popen([sys.executable, "-c", program, *each]) for each in arguments]
        assert [each.wait() for each in jobs] == [0, 0]
    return query("SELECT avg(act_s) AS mean FROM actions")[0]["mean"]


if __name__ == "__main__":
    pairs = [[measure(mean_act, seed, shared) for shared in (False, True)] for seed in SEEDS]
    apart, together = map(fmean, zip(*pairs, strict=True))
    each = ", ".join(f"{a / b:.2f}" for a, b in pairs)
    report(
        "two bursty jobs' mean ACT",
        f"shared {together:.3f} s; a core each {apart:.3f} s",
        f"{apart / together:.2f}x (target 1.5x); by seed {each}",
    )
