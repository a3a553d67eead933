"""The agent of `many_trials`."""

import asyncio
from collections.abc import Awaitable, Callable

TURNS, CPU_SECONDS = 2, 0.6

_BURN = f"python3 -Sc 'import time\nwhile time.process_time() < {CPU_SECONDS}: pass'"


async def work(instruction: str, run: Callable[[str], Awaitable[object]]) -> None:
    for _ in range(TURNS):
        await asyncio.sleep(2 * CPU_SECONDS)
        await run(_BURN)
    await run("touch done" if int(instruction) % 3 else "true")
