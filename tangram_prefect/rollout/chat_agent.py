"""A multi-turn agent for any OpenAI-compatible endpoint."""

from collections.abc import Mapping
from itertools import combinations
from typing import Any

import httpx

from ..errors import ConfigError
from ..notices import tell_once
from ..sandbox.handle import Sandbox
from .endpoint import Completion, Endpoint, RejectedError
from .tools import TOOLS, Toolbox, fenced_commands
from .trajectories import Trajectory

SYSTEM_PROMPT = """\
You work in a Linux sandbox, through a shell. To run a command, call a tool if you have been \
given any, or write the command in a fenced block like this one:

```bash
cat solution.py
```

You will be shown its output. When the work is done, reply with no command."""

# Asked for until a server turns one down.
_OPTIONAL = {"return_token_ids": True, "logprobs": True, "tools": TOOLS}
_MAX_COMMANDS_A_TURN = 16


class ChatAgent:
    """Runs a model's tool calls or fenced commands until it gives none. Trajectories can share one.

    Its calls count against the pool's `llm` API, which allows 32 at once unless the pool says
    otherwise.

    Args:
        url: Such as http://localhost:8000/v1.
        model: It can be left out if the server has only one.
        api_key: By default, OPENAI_API_KEY.
        max_turns: The most replies in a trajectory.
        command_timeout: Seconds for each shell command.
        request_timeout: Seconds for each reply.
        sampling: Sent with every request, such as `{"temperature": 0.7, "max_tokens": 512}`.
    """

    def __init__(
        self,
        url: str,
        model: str | None = None,
        *,
        api_key: str | None = None,
        max_turns: int = 10,
        command_timeout: float = 60,
        request_timeout: float = 600,
        sampling: Mapping[str, Any] | None = None,
    ) -> None:
        if max_turns < 1:
            raise ConfigError(f"max_turns must be at least 1, not {max_turns}")
        self._endpoint = Endpoint(url, api_key, request_timeout)
        self._model = model
        self._max_turns = max_turns
        self._command_timeout = command_timeout
        self._sampling = dict(sampling or {})
        self._accepted: dict[str, Any] | None = None

    async def check(self) -> None:
        """Raise unless the endpoint answers, and has only one model if none was named."""
        served = await self._endpoint.served_models()
        if self._model is None:
            if len(served) != 1:
                listed = f"; the server has {', '.join(served[:10])}" if served else ""
                raise ConfigError(f"name a model for the endpoint, with --model{listed}")
            self._model = served[0]

    async def run(self, instruction: str, box: Sandbox, trajectory: Trajectory) -> None:
        if self._model is None:
            await self.check()
        toolbox = Toolbox(box, self._command_timeout)
        history: list[dict[str, Any]] = []
        news = [
            {"role": "system", "content": SYSTEM_PROMPT},
            {"role": "user", "content": instruction},
        ]
        async with self._endpoint.client() as client:
            for turn in range(self._max_turns):
                try:
                    completion = await self._ask(client, history + news)
                except RejectedError:
                    if not turn:
                        raise
                    # If the server still takes the first request, what it refuses is the agent's
                    # own doing, such as a full context. Then it stops here, and is scored.
                    await self._ask(client, history[:2], max_tokens=1)
                    return
                trajectory.record_turn(**completion.turn, input=news, output=completion.message)
                history += [*news, _for_history(completion.message)]
                if not (news := await _act(completion.message, toolbox)):
                    return

    async def _ask(
        self, client: httpx.AsyncClient, messages: list[dict[str, Any]], **overrides: Any
    ) -> Completion:
        choices = [self._accepted] if self._accepted is not None else _fewer_and_fewer_options()
        while True:
            optional = choices.pop(0)
            request = {"model": self._model, "messages": messages, **optional, **self._sampling}
            try:
                completion = await self._endpoint.complete(client, {**request, **overrides})
                break
            except RejectedError as error:
                if not choices:
                    raise
                named = {name for name in optional if name.removesuffix("s") in str(error).lower()}
                choices.sort(key=lambda choice: not named.isdisjoint(choice))
        if self._accepted is None:
            self._accepted = optional
            if dropped := ", ".join(name for name in _OPTIONAL if name not in optional):
                tell_once(f"The model endpoint does not take {dropped}; going on without.")
        return completion


def _fewer_and_fewer_options() -> list[dict[str, Any]]:
    sizes = range(len(_OPTIONAL), -1, -1)
    return [dict(kept) for size in sizes for kept in combinations(_OPTIONAL.items(), size)]


async def _act(message: dict[str, Any], toolbox: Toolbox) -> list[dict[str, Any]]:
    """The messages that answer the model's commands. None means that it has finished."""
    answers = []
    for number, call in enumerate(message.get("tool_calls") or ()):
        allowed = number < _MAX_COMMANDS_A_TURN
        content = await toolbox.use(call.get("function")) if allowed else "Error: too many calls."
        answers.append({"role": "tool", "tool_call_id": call.get("id"), "content": content})
    if answers or not isinstance(text := message.get("content"), str):
        return answers
    commands = fenced_commands(text)[:_MAX_COMMANDS_A_TURN]
    outputs = [await toolbox.shell(command) for command in commands]
    return [{"role": "user", "content": "\n\n".join(outputs)}] if outputs else []


def _for_history(message: dict[str, Any]) -> dict[str, Any]:
    """Servers send fields that they will not take back."""
    calls = {"tool_calls": message["tool_calls"]} if message.get("tool_calls") else {}
    return {"role": "assistant", "content": message.get("content") or "", **calls}
