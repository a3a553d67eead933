"""Light no-op actions a second, against Ray tasks. Each holds one core, as a Ray task does."""

import asyncio
import time
from collections.abc import Callable
from statistics import median

from tests.support.private_ray import LOOPBACK_ONLY, private_ray

from .harness import measure, report

COUNT = 2000


def _rate(batch: Callable[[], object]) -> float:
    rates = []
    for _ in range(6):
        start = time.perf_counter()
        batch()
        rates.append(COUNT / (time.perf_counter() - start))
    return median(rates[1:])


def ray_tasks() -> float:
    with private_ray() as ray:
        nothing = ray.remote(lambda number: number)
        return _rate(lambda: ray.get([nothing.remote(n) for n in range(COUNT)]))


def ours(form: str) -> float:
    from prefect import flow

    from tangram_prefect import Pool, TangramTaskRunner, action

    @action(cpu=1, track=False)
    async def inline(number: int) -> int:
        return number

    @action(cpu=1, track=False)
    def in_worker(number: int) -> int:
        return number

    async def gathered() -> None:
        await asyncio.gather(*map(inline, range(COUNT)))

    @flow(task_runner=TangramTaskRunner())
    def submitted() -> float:
        chosen = in_worker if form == "worker" else inline
        return _rate(lambda: [each.result() for each in list(map(chosen.submit, range(COUNT)))])

    with Pool():
        return _rate(lambda: asyncio.run(gathered())) if form == "called" else submitted()


if __name__ == "__main__":
    peer = measure(ray_tasks, wrapper=LOOPBACK_ONLY)
    forms = {"called": "async, called", "async": "async, submitted", "worker": "sync, in workers"}
    for form, title in forms.items():
        own = measure(ours, form, server=form != "called")
        report(
            f"light no-op actions ({title})",
            f"{own:,.0f} a second; Ray {peer:,.0f}",
            f"{own / peer:.1f}x (target 3x)",
        )
