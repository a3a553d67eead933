"""The verifier's phase of a trial."""

from pathlib import Path

from ..errors import SandboxLostError
from ..sandbox.handle import Sandbox
from ..scheduling.resources import Elastic
from .artifacts import download_if_there
from .faults import RewardError, SandboxWreckedError, VerifierTimeoutError
from .guard import TESTS
from .rewards import REWARD_FILES, Rewards, read_rewards
from .site import VERIFIER_LOGS
from .task import Stage
from .task_files import staged


async def verify(box: Sandbox, stage: Stage, cpu: int | Elastic, logs: Path) -> Rewards:
    """Every process in the sandbox is left stopped, so that none can change what is read."""
    if stage.tests:
        async with staged(stage.tests, "test.sh") as files:
            await box.upload(files, TESTS)
    else:
        await box.exec(f"chmod +x {TESTS}/test.sh", user="root", name="setup", verifier=True)
    result = await box.exec(
        f"{TESTS}/test.sh > {VERIFIER_LOGS}/test-stdout.txt 2>&1",
        cpu=cpu,
        timeout=stage.verifier.seconds,
        env=stage.verifier.env,
        user=stage.verifier.user,
        name="verify",
        verifier=True,
    )
    if result.status == "sandbox_lost":
        raise SandboxLostError(result.stderr)
    await box._ask("hold_all")
    # Tests fail on a full disk, and yet their script may end well.
    await box._ask("check_disk")
    await _fetch_logs(box, logs)
    if result.status == "timeout":
        raise VerifierTimeoutError(f"the tests ran for their {stage.verifier.seconds:g} s")
    try:
        return read_rewards(logs)
    except RewardError:
        if result.status == "out_of_memory":
            raise SandboxWreckedError("the tests ran out of memory") from None
        raise


async def _fetch_logs(box: Sandbox, logs: Path) -> None:
    """Logs that are too large or too many must not cost the reward."""
    if await download_if_there(box, VERIFIER_LOGS, logs):
        return
    for name in REWARD_FILES:
        (logs / name).unlink(missing_ok=True)
        await download_if_there(box, f"{VERIFIER_LOGS}/{name}", logs / name)
