"""Keeps what an agent has left in its sandbox from deciding its reward.

The executor does the work, since the agent could have replaced any program that we might run.
docs/evaluation.md says what this cannot rule out.
"""

import asyncio
from dataclasses import dataclass

from ..sandbox.handle import Sandbox
from .site import VERIFIER_LOGS

TESTS = "/tests"

# A server that the agent's last command launched may not be listening yet.
ROUND_SECONDS, MOST_ROUNDS, QUIET_ROUNDS = 0.2, 50, 3
BAIT_SECONDS = 0.3

_BAIT = {f"{VERIFIER_LOGS}/reward.txt": b"0\n", f"{TESTS}/test.sh": b"#!/bin/sh\n"}


@dataclass(frozen=True)
class Leftovers:
    stopped: int = 0
    running: int = 0


async def clear_the_way(box: Sandbox, verifier: str | None, keep_processes: bool) -> Leftovers:
    """Stop the agent's processes, servers apart, and empty the folders for the user `verifier`."""
    if not int(await box._ask("count_running")):
        await _empty_folders(box)
        return Leftovers()
    stopped = 0
    if not keep_processes:
        await _let_servers_start(box)
        stopped = int(await box._ask("hold_strays", "", True))
    # Each time that the bait is taken, less is left running.
    for request in (("hold_strays", "", False), ("hold_all",)):
        if not (int(await box._ask("count_running")) and await _takes_the_bait(box)):
            break
        stopped = int(await box._ask(*request))
    running = int(await box._ask("count_running"))
    await _empty_folders(box, owner=(verifier or "") if running else None)
    return Leftovers(stopped, running)


async def _let_servers_start(box: Sandbox) -> None:
    quiet = 0
    for _ in range(MOST_ROUNDS):
        strays, busy, servers = map(int, (await box._ask("count_strays")).split())
        quiet = 0 if busy or not servers else quiet + 1
        if not strays or quiet > QUIET_ROUNDS:
            return
        await (_give_it_a_core(box, ROUND_SECONDS) if busy else asyncio.sleep(ROUND_SECONDS))


async def _takes_the_bait(box: Sandbox) -> bool:
    """Whether a process that is still running changes files that look like the verifier's."""
    try:
        await _empty_folders(box)
        for path, content in _BAIT.items():
            await box.write(path, content)
        before = await _fingerprints(box)
        await _give_it_a_core(box, BAIT_SECONDS)
        is_intact = all([await box.read(path) == content for path, content in _BAIT.items()])
        return not is_intact or await _fingerprints(box) != before
    except OSError:
        return True


async def _fingerprints(box: Sandbox) -> list[bytes]:
    return [await box._ask("fingerprint", folder) for folder in (VERIFIER_LOGS, TESTS)]


async def _give_it_a_core(box: Sandbox, seconds: float) -> None:
    """Only during a command is a sandbox sure of one, however busy the pool is."""
    await box.exec(f"sleep {seconds}", timeout=10, name="settle", preemptible=False)


async def _empty_folders(box: Sandbox, owner: str | None = None) -> None:
    for folder in (VERIFIER_LOGS, TESTS):
        await box._ask("empty_folder", folder, owner)
