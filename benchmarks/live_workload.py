"""A small workload of real CPU-bound commands, and a driver that plays it through any system."""

import asyncio
import os
import signal
import subprocess
import time
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from random import Random
from typing import Any

from tangram_prefect.simulation.workload import Script, Turn

TRAJECTORIES = 16
COMMANDS = 4
ACTING = 0.4
SERIAL = 0.05

# Runs a turn's script with a timeout, and says whether it ended well.
Execute = Callable[[Turn, str, float | None], Awaitable[bool]]


def workload(seed: int) -> list[Script]:
    """Two thirds of the commands are short. The rest, and the verifiers, fill the acting time."""
    rng = Random(seed)
    thinks = [[rng.uniform(1, 1.2) for _ in range(COMMANDS + 1)] for _ in range(TRAJECTORIES)]
    shorts = [
        [rng.uniform(0.01, 0.08) if rng.random() < 2 / 3 else 0 for _ in range(COMMANDS)] + [0]
        for _ in thinks
    ]
    weights = [
        [0 if short else rng.lognormvariate(0, 0.8) for short in row[:-1]]
        + [rng.lognormvariate(1, 0.6)]
        for row in shorts
    ]
    acting = sum(map(sum, thinks)) * ACTING / (1 - ACTING)
    scale = (acting - sum(map(sum, shorts))) / sum(map(sum, weights))
    scripts = []
    for index, columns in enumerate(zip(thinks, shorts, weights, strict=True)):
        *commands, last = (
            {"think": think, "work": short + weight * scale}
            for think, short, weight in zip(*columns, strict=True)
        )
        verifier = Turn(**last, kind="verify", cpus=(1, 2), serial=SERIAL, final=True)
        steps = (*(Turn(**each, kind="shell") for each in commands), verifier)
        scripts.append(Script(id=f"t{index}", steps=steps))
    return scripts


def script_for(turn: Turn) -> str:
    if not turn.final:
        return _burn(f"{turn.work}")
    serial = turn.work * turn.serial
    worker = _burn(f"{turn.work - serial} / $TANGRAM_CPUS")
    return f"{_burn(f'{serial}')}; for ((n = TANGRAM_CPUS; n--;)); do {worker} & done; wait"


def _burn(cpu_seconds: str) -> str:
    """So much CPU time, not so many instructions: a virtual machine's speed drifts by a third."""
    loop = f"import time\nwhile time.process_time() < {cpu_seconds}: sum(range(9999))"
    return f'/usr/bin/python3 -SIc "{loop}"'


def run_on_host(script: str, workers: int, timeout: float | None) -> bool:
    env = {**os.environ, "TANGRAM_CPUS": str(workers)}
    process = subprocess.Popen(["bash", "-c", script], env=env, start_new_session=True)
    try:
        return process.wait(timeout) == 0
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        return False


async def play(
    scripts: list[Script],
    timeouts: list[float] | None,
    session: Callable[[], AbstractAsyncContextManager[Execute]],
) -> dict[str, Any]:
    """All trajectories at once, from when every session is open. Times are the caller's."""
    acts, rewards, ends = [], {}, []
    all_open = asyncio.Barrier(len(scripts) + 1)

    async def one(index: int, script: Script) -> None:
        async with session() as execute:
            await all_open.wait()
            for turn in script.steps:
                await asyncio.sleep(turn.think)
                timeout = timeouts[index] if timeouts and turn.final else None
                start = time.perf_counter()
                rewards[index] = await execute(turn, script_for(turn), timeout)
                acts.append((turn.work, time.perf_counter() - start))
            ends.append(time.perf_counter())

    async with asyncio.TaskGroup() as group:
        for index, script in enumerate(scripts):
            group.create_task(one(index, script))
        await all_open.wait()
        start = time.perf_counter()
    step = max(ends) - start
    return {"step": step, "acts": acts, "rewards": [rewards[n] for n in range(len(scripts))]}
