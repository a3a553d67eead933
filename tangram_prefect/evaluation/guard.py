"""Keeps what an agent has left in its sandbox from deciding its reward.

The executor does the work, since the agent could have replaced any program that we might run.
docs/evaluation.md says what this cannot rule out.
"""

from ..sandbox.handle import Sandbox
from .site import VERIFIER_LOGS

TESTS = "/tests"

# A server that the agent's last command launched may not be listening yet.
MOST_SETTLING_ROUNDS = 50
QUIET_ROUNDS = 2
BAIT_SECONDS = 0.3

_BAIT = {f"{VERIFIER_LOGS}/reward.txt": b"0\n", f"{TESTS}/test.sh": b"#!/bin/sh\n"}


async def clear_the_way(box: Sandbox, keep_processes: bool) -> str | None:
    """Stop the agent's processes, servers apart, and empty the verifier's folders.

    Returns a remark for the log, if any process was stopped.
    """
    remark = None
    if await box._ask("has_processes"):
        if not keep_processes:
            await _let_servers_start(box)
            if held := int(await box._ask("hold_strays")):
                remark = f"{held} processes that serve nothing were stopped for the verifier."
        if await _takes_the_bait(box):
            await box._ask("hold_all")
            remark = "Something wrote to the verifier's folders, so every process was stopped."
    await _empty_folders(box)
    return remark


async def _let_servers_start(box: Sandbox) -> None:
    """In commands, because only during those has the sandbox a core, however busy the pool is."""
    quiet = 0
    for _ in range(MOST_SETTLING_ROUNDS):
        strays, busy = map(int, (await box._ask("count_strays")).split())
        quiet = 0 if busy else quiet + 1
        if not strays or quiet > QUIET_ROUNDS:
            return
        await _give_it_a_core(box, 0.2)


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
    await box.exec(f"sleep {seconds}", timeout=10, name="settle", preemptible=False)


async def _empty_folders(box: Sandbox) -> None:
    for folder in (VERIFIER_LOGS, TESTS):
        await box._ask("empty_folder", folder)
