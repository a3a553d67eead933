"""What a backend provides: a place for the executor to run, and the means to control it."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Literal

from ..managers.cgroups import Cgroup
from ..managers.cpu import CpuControl
from .channel import Channel
from .messages import SandboxSpec

# Why an executor has gone. The first two are the agent's doing; the last is a fault.
Death = Literal["out_of_memory", "wrecked", "killed"]

SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


class Enclosure(ABC):
    """One sandbox, as its backend sees it."""

    backend: str
    can_switch_user = False

    # Set by `start`.
    channel: Channel
    cpu: CpuControl
    env: dict[str, str]
    workdir: str
    user = ""

    def __init__(self, sandbox_id: str, spec: SandboxSpec, cores: Collection[int]) -> None:
        self.id = sandbox_id
        self.spec = spec
        self.cores = cores
        self.image = spec.image
        self.cgroup = Cgroup(2, {})

    @abstractmethod
    async def start(self) -> None:
        """Launch the executor and open the channel. `destroy` follows even if this fails."""

    @abstractmethod
    async def cause_of_death(self) -> tuple[Death, str]:
        """Once the channel has closed: why, and the evidence in words."""

    @abstractmethod
    async def destroy(self) -> None:
        """Return when nothing of the sandbox is left."""

    async def oom_kills(self) -> int:
        """How many processes have been killed at the sandbox's memory limit so far."""
        return self.cgroup.oom_kills() or 0
