"""200 actions of 50 ms on a limit of 4, against the ideal and Prefect's own concurrency limit."""

import asyncio
import time

from .harness import measure, medians, report

COUNT, SECONDS, LIMIT = 200, 0.05, 4
IDEAL = COUNT * SECONDS / LIMIT
PEER_SECONDS = 30


def ours(track: bool) -> float:
    from prefect import flow

    from tangram_prefect import Pool, TangramTaskRunner, action

    @action(api="service", track=track)
    async def call(number: int) -> None:
        await asyncio.sleep(SECONDS)

    @flow(task_runner=TangramTaskRunner(Pool(apis={"service": {"concurrency": LIMIT}})))
    def run() -> float:
        call.map(range(LIMIT)).result()
        start = time.perf_counter()
        call.map(range(COUNT)).result()
        return time.perf_counter() - start

    return run()


def prefect_limit() -> int:
    """How many finish before the cut-off."""
    from prefect import get_client
    from prefect.client.schemas.actions import GlobalConcurrencyLimitCreate
    from prefect.concurrency.asyncio import concurrency

    async def call() -> None:
        async with concurrency("service", strict=True):
            await asyncio.sleep(SECONDS)

    async def run() -> int:
        async with get_client() as client:
            limit = GlobalConcurrencyLimitCreate(name="service", limit=LIMIT)
            await client.create_global_concurrency_limit(limit)
        calls = [asyncio.ensure_future(call()) for _ in range(COUNT)]
        done, _ = await asyncio.wait(calls, timeout=PEER_SECONDS)
        return sum(each.exception() is None for each in done)

    return asyncio.run(run())


if __name__ == "__main__":
    title = f"{COUNT} x 50 ms on a limit of {LIMIT}"
    light, tracked = medians(
        3, lambda: measure(ours, False, server=True), lambda: measure(ours, True, server=True)
    )
    for kind, seconds, target in (("light", light, 1.1), ("tracked", tracked, 1.4)):
        verdict = f"{seconds / IDEAL:.2f}x the ideal (target {target}x)"
        report(f"{title} ({kind})", f"{seconds:.2f} s; ideal {IDEAL} s", verdict)
    finished = measure(prefect_limit, server=True)
    report(f"{title} (Prefect's limit)", f"{finished} of {COUNT} done in {PEER_SECONDS} s")
