"""One trajectory from start to reward: set up, let the agent work, stop it, verify."""

from collections.abc import Mapping
from typing import Any, Protocol

from ..errors import ConfigError, InfrastructureError, is_agents_doing
from ..loops import to_the_end
from ..sandbox.handle import Sandbox
from .agents import AgentFactory
from .calling import call_with_box
from .trajectories import Trajectory


class Task(Protocol):
    """It may also have `sandbox`, a mapping of Sandbox arguments; `setup(box)`; and `solve(box)`,
    for the oracle. Each method may be async or blocking."""

    @property
    def id(self) -> str: ...

    @property
    def instruction(self) -> str: ...

    def verify(self, box: Any, /) -> Any:
        """The reward. It is called once the agent has stopped."""


def sandbox_for(task: Task, options: Mapping[str, Any]) -> Sandbox:
    try:
        return Sandbox(**{**getattr(task, "sandbox", {}), **options})
    except TypeError as error:
        raise ConfigError(f"sandbox: {error}") from None


async def attempt(
    task: Task, agents: AgentFactory, t: Trajectory, options: Mapping[str, Any]
) -> None:
    t._source = task
    async with sandbox_for(task, options) as box:
        if setup := getattr(task, "setup", None):
            try:
                await call_with_box(setup, box)
            except Exception as error:
                if is_agents_doing(error):
                    raise InfrastructureError(f"the task's set-up failed: {error}") from error
                raise
        await _let_agent_work(agents.create(), task.instruction, box, t)
        if t.cause is None:
            t.reward = await call_with_box(task.verify, box)


async def _let_agent_work(agent: Any, instruction: str, box: Sandbox, t: Trajectory) -> None:
    lent = box._lend()
    try:
        await call_with_box(agent.run, lent, before=(instruction,), after=(t,))
    except Exception as error:
        # An agent that trips over its own mess has stopped, and is verified like any other.
        if not is_agents_doing(error):
            raise
    finally:
        await to_the_end(lent._revoke())
        # Only the verifier gives rewards.
        t._reward = None
