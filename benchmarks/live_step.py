"""A step of real commands on two cores, under adaptive and four peers, beside the simulator."""

import asyncio
import sys
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, nullcontext
from statistics import fmean, median
from typing import Any

from tangram_prefect import Elastic, Pool, Sandbox, trajectory
from tangram_prefect.simulation.engine import Setup, simulate
from tangram_prefect.simulation.figures import SHORT_SECONDS, p99
from tangram_prefect.simulation.workload import Turn
from tests.support.private_ray import LOOPBACK_ONLY, private_ray

from .harness import measure, report
from .live_workload import (
    TRAJECTORIES,
    Execute,
    play,
    run_on_host,
    script_for,
    workload,
)

CPUS = 2
SYSTEMS = ("adaptive", "reserve-1", "share-1", "Ray tasks", "ThreadPoolTaskRunner")


@asynccontextmanager
async def _in_sandbox() -> AsyncIterator[Execute]:
    async def execute(turn: Turn, script: str, timeout: float | None) -> bool:
        cpu = Elastic(1, CPUS) if turn.final else 1
        options = {"name": turn.kind, "verifier": turn.final, "timeout": timeout}
        return (await box.exec(script, cpu=cpu, **options)).exit_code == 0

    async with trajectory() as current, Sandbox(backend="bubblewrap") as box:
        yield execute
        current.reward = 0.0


def ours(scheduler: str, seed: int, timeouts: list[float] | None) -> dict[str, Any]:
    with Pool(cpus=CPUS, scheduler=scheduler):
        return asyncio.run(play(workload(seed), timeouts, _in_sandbox))


def unloaded(seed: int) -> list[tuple[float, bool]]:
    """Each verifier's seconds and reward on an idle pool."""

    async def alone(turn: Turn) -> tuple[float, bool]:
        async with _in_sandbox() as execute:
            start = time.perf_counter()
            passed = await execute(turn, script_for(turn), None)
            return time.perf_counter() - start, passed

    with Pool(cpus=CPUS):
        return [asyncio.run(alone(script.steps[-1])) for script in workload(seed)]


def ray_tasks(seed: int, timeouts: list[float] | None) -> dict[str, Any]:
    """A task of one core for each command, with warm workers and no sandbox."""

    async def execute(turn: Turn, script: str, timeout: float | None) -> bool:
        return await task.remote(script, 1, timeout)

    with private_ray() as ray:
        task = ray.remote(num_cpus=1)(run_on_host)
        ray.get([task.remote("sleep 1", 1, None) for _ in range(2 * CPUS)])
        return asyncio.run(play(workload(seed), timeouts, lambda: nullcontext(execute)))


def thread_pool(seed: int, timeouts: list[float] | None) -> dict[str, Any]:
    """A task for each command, a thread for each trajectory, and no sandbox."""
    from prefect import flow, task
    from prefect.task_runners import ThreadPoolTaskRunner

    command = task(run_on_host)

    async def execute(turn: Turn, script: str, timeout: float | None) -> bool:
        future = command.submit(script, CPUS if turn.final else 1, timeout)
        return await asyncio.to_thread(future.result)

    @flow(task_runner=ThreadPoolTaskRunner(max_workers=TRAJECTORIES))
    async def step() -> dict[str, Any]:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(2 * TRAJECTORIES))
        command.submit("true", 1, None).result()
        return await play(workload(seed), timeouts, lambda: nullcontext(execute))

    return asyncio.run(step())


def _run(system: str, *arguments: object) -> dict[str, Any]:
    if system == "Ray tasks":
        return measure(ray_tasks, *arguments, wrapper=LOOPBACK_ONLY)
    if system == "ThreadPoolTaskRunner":
        return measure(thread_pool, *arguments, server=True)
    return measure(ours, system, *arguments)


def _mean_act(run: dict[str, Any]) -> float:
    return fmean(act for _, act in run["acts"])


def _compare_speed(seeds: range) -> None:
    runs: dict[str, list[dict[str, Any]]] = {system: [] for system in SYSTEMS}
    for seed in seeds:
        for system in SYSTEMS:
            runs[system].append(_run(system, seed, None))
        live, foreseen = runs["adaptive"][-1], simulate(workload(seed), Setup(CPUS))
        report(
            f"seed {seed}: simulated against live",
            f"ACT {foreseen.mean_act:.2f} against {_mean_act(live):.2f} s",
            f"step {foreseen.step_seconds:.1f} against {live['step']:.1f} s (target 15%)",
        )
    for system, its in runs.items():
        short = p99([act for run in its for work, act in run["acts"] if work < SHORT_SECONDS])
        step, act = median(run["step"] for run in its), median(map(_mean_act, its))
        report(system, f"step {step:.1f} s, mean ACT {act:.2f} s", f"short p99 {short:.2f} s")


def _compare_rewards(seed: int) -> None:
    seconds, expected = zip(*measure(unloaded, seed), strict=True)
    for system in SYSTEMS:
        rewards = _run(system, seed, [3 * each for each in seconds])["rewards"]
        changed = sum(got != wanted for got, wanted in zip(rewards, expected, strict=True))
        report(system, f"{changed} of {len(rewards)} rewards differ from an unloaded run")


if __name__ == "__main__":
    _compare_speed(range(1, 1 + int(sys.argv[1] if sys.argv[1:] else 5)))
    _compare_rewards(seed=1)
