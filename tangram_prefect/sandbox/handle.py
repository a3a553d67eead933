"""`Sandbox`: the user's handle on a sandbox, which lives on one of the pool's nodes."""

import asyncio
import copy
import errno
import os
from collections.abc import Callable, Coroutine, Mapping
from contextlib import suppress
from functools import lru_cache, wraps
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from ..context import note_fault, open_sandboxes
from ..errors import ConfigError, InfrastructureError, blame_agent
from ..loops import block_on, settle, to_the_end
from ..pool.declared import ActionSpec, Apis, declared_memory_sizes, make_needs, new_request
from ..pool.door import Door, SandboxInfo
from ..pool.pool import current_door
from ..scheduling.resources import Elastic, Needs, format_bytes, is_count
from ..units import check_seconds, parse_named_size
from .messages import BACKENDS, Command, ExecResult, SandboxSpec

P = ParamSpec("P")
T = TypeVar("T")

DEFAULT_TIMEOUT = 600.0
# The executor alone takes about half of this.
MIN_MEMORY = 16 * 2**20


class Sandbox:
    """Keeps files and processes from command to command, and holds cores only while one runs.

    Open it with `async with`, or with `with` for the same methods in blocking form.

    Args:
        backend: "docker", "bubblewrap", "process" (no isolation), or "auto": Docker if an image
            is named, else bubblewrap, else Docker with the base image.
        image: A Docker image that has /bin/sh and Python 3.7 or later.
        memory: The limit, past which a command ends as "out_of_memory".
        memory_request: What the pool reserves for it. By default, the limit.
        network: Whether it can reach the network.
        read_only: Leave only the working folder and /tmp writable.
        env: Variables for every command. None of the host's are passed on.
        workdir: Where commands and relative paths start. By default the image's, or /workspace.
        pids: The most processes and threads.
        max_output: How much of each of a command's two streams is kept.
        max_transfer: The largest file or standard input that can be moved.
    """

    def __init__(
        self,
        *,
        backend: str = "auto",
        image: str | None = None,
        memory: str | int = "1GiB",
        memory_request: str | int | None = None,
        network: bool = False,
        read_only: bool = False,
        env: Mapping[str, str] | None = None,
        workdir: str | None = None,
        pids: int = 1024,
        max_output: str | int = "1MiB",
        max_transfer: str | int = "100MiB",
    ) -> None:
        self._spec = SandboxSpec(
            backend=backend,
            image=image,
            memory=parse_named_size("memory", memory),
            network=network,
            read_only=read_only,
            env=_checked_env(env),
            workdir=workdir and os.fspath(workdir),
            pids=pids,
            max_output=parse_named_size("max_output", max_output),
            max_transfer=parse_named_size("max_transfer", max_transfer),
        )
        request = memory if memory_request is None else memory_request
        self._reserved = parse_named_size("memory_request", request)
        _check_spec(self._spec, self._reserved)
        self._open: tuple[Door, SandboxInfo] | None = None
        self._calls: dict[asyncio.Task[Any] | None, asyncio.Future[None] | None] = {}

    @property
    def id(self) -> str:
        return self._opened()[1].id

    @property
    def backend(self) -> str:
        """The backend in use, with "auto" resolved."""
        return self._opened()[1].backend

    @property
    def workdir(self) -> str:
        return self._opened()[1].workdir

    async def exec(
        self,
        command: str,
        *,
        cpu: int | Elastic = 1,
        timeout: float | None = DEFAULT_TIMEOUT,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        user: str | int | None = None,
        stdin: str | bytes | None = None,
        name: str = "exec",
        api: Apis = None,
        verifier: bool = False,
        preemptible: bool = True,
    ) -> ExecResult:
        """Run a shell command (in bash, if there is one) as a scheduled action.

        It returns when the foreground command ends; what that started in the background runs on.
        `timeout` counts from the start of execution, and kills all that the command started.
        Raises InfrastructureError for a fault that the agent cannot have caused.
        """
        door, info = self._opened()
        if not isinstance(command, str):
            raise ConfigError(f"exec takes a shell command as one string, not {command!r:.80}")
        spec = _command_spec(name, cpu, verifier, preemptible, _as_pairs(api))
        message = Command(
            command,
            check_seconds("timeout", timeout),
            cwd and os.fspath(cwd),
            _checked_env(env),
            None if user is None else str(user),
            self._within_limit(stdin or b"", "stdin"),
        )
        request = new_request(spec)
        request.node, request.sandbox = info.node, info.id
        return await self._track(door.exec(request, message))

    async def write(self, path: str | os.PathLike[str], data: str | bytes) -> None:
        """Write a file, and any folders above it. Raises OSError as `open` would."""
        door, info = self._opened()
        content = self._within_limit(data, os.fspath(path))
        await self._track(door.write(info.id, os.fspath(path), content))

    async def read(self, path: str | os.PathLike[str]) -> bytes:
        """Read a regular file. Raises OSError as `open` would."""
        door, info = self._opened()
        return await self._track(door.read(info.id, os.fspath(path)))

    async def kill_processes(self) -> None:
        """Kill everything that runs in the sandbox. Its files stay, and it stays usable."""
        door, info = self._opened()
        await self._track(door.kill_processes(info.id))

    async def __aenter__(self) -> Self:
        await self._start()
        self._mark_open()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self._mark_closed()
        await to_the_end(self._close())

    def __enter__(self) -> "BlockingSandbox":
        try:
            block_on(self._start())
        except KeyboardInterrupt:
            block_on(self._close())
            raise
        self._mark_open()
        return BlockingSandbox(self)

    def __exit__(self, *exc_info: object) -> None:
        self._mark_closed()
        block_on(to_the_end(self._close()))

    async def _start(self) -> None:
        if self._open:
            raise RuntimeError("this sandbox is already open")
        door = current_door()
        request = new_request(_command_spec("sandbox", 1, False, False, ()))
        request.needs = Needs(memory=self._reserved)
        request.is_sandbox, request.later_memory = True, declared_memory_sizes()
        try:
            self._open = door, await door.open_sandbox(request, self._spec)
        except BaseException:
            with suppress(InfrastructureError):
                await to_the_end(door.close_sandbox(request.id))
            raise
        self._id = request.id

    async def _close(self) -> None:
        if opened := self._open:
            await self._revoke()
            with suppress(InfrastructureError):  # A closed pool has closed its sandboxes.
                await opened[0].close_sandbox(opened[1].id)

    def _mark_open(self) -> None:
        open_sandboxes.set((*open_sandboxes.get(), self._id))

    def _mark_closed(self) -> None:
        open_sandboxes.set(tuple(each for each in open_sandboxes.get() if each != self._id))

    def _lend(self) -> "Sandbox":
        """A second handle on the same sandbox, which can be revoked by itself."""
        lent = copy.copy(self)
        lent._calls = {}
        return lent

    async def _revoke(self) -> None:
        """Refuse further calls, cancel those in flight, and return once they have stopped."""
        self._open = None
        loop = asyncio.get_running_loop()
        for task in list(self._calls):
            if task is None or task.get_loop().is_closed():
                continue
            stopped = loop.create_future()
            task.get_loop().call_soon_threadsafe(self._cancel_call, task, stopped)
            await stopped

    def _cancel_call(self, task: asyncio.Task[Any], stopped: asyncio.Future[None]) -> None:
        if task in self._calls:
            self._calls[task] = stopped
            task.cancel()
        else:
            settle(stopped, None)

    async def _track(self, call: Coroutine[Any, Any, T]) -> T:
        task = asyncio.current_task()
        self._calls[task] = None
        try:
            return await call
        except InfrastructureError as error:
            note_fault(error)
            raise
        finally:
            if stopped := self._calls.pop(task):
                settle(stopped, None)

    def _opened(self) -> tuple[Door, SandboxInfo]:
        if self._open is None:
            raise RuntimeError("the sandbox is not open; use it inside `async with` or `with`")
        return self._open

    def _within_limit(self, data: str | bytes, name: str) -> bytes:
        content = (
            data.encode(errors="replace") if isinstance(data, str) else bytes(memoryview(data))
        )
        if len(content) > (limit := self._spec.max_transfer):
            reason = f"Larger than max_transfer ({format_bytes(limit)})"
            raise blame_agent(OSError(errno.EFBIG, reason, name))
        return content


def _blocking(
    method: Callable[Concatenate[Sandbox, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate["BlockingSandbox", P], T]:
    @wraps(method)
    def call(self: "BlockingSandbox", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return block_on(method(self._sandbox, *args, **kwargs))

    return call


class BlockingSandbox:
    """What `with Sandbox()` gives: the same methods, for sync code."""

    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox
        self.id, self.backend, self.workdir = sandbox.id, sandbox.backend, sandbox.workdir

    exec = _blocking(Sandbox.exec)
    write = _blocking(Sandbox.write)
    read = _blocking(Sandbox.read)
    kill_processes = _blocking(Sandbox.kill_processes)


@lru_cache(maxsize=256, typed=True)
def _command_spec(
    name: str,
    cpu: int | Elastic,
    verifier: bool,
    preemptible: bool,
    apis: tuple[tuple[str, int], ...],
) -> ActionSpec:
    needs = make_needs(cpu, api=dict(apis))
    if not needs.min_cpus:
        raise ConfigError(f"a command needs at least one cpu, not {cpu!r}")
    return ActionSpec(str(name), needs, verifier, preemptible)


def _as_pairs(api: Apis) -> tuple[tuple[str, int], ...]:
    return make_needs(api=api).apis if api else ()


def _checked_env(env: Mapping[str, object] | None) -> dict[str, str]:
    checked = {str(name): str(value) for name, value in (env or {}).items()}
    for name, value in checked.items():
        if not name or "=" in name or "\0" in name + value:
            raise ConfigError(f"env: {name!r} cannot be an environment variable")
    return checked


def _check_spec(spec: SandboxSpec, reserved: int) -> None:
    if spec.backend not in BACKENDS:
        raise ConfigError(f"{spec.backend!r} is not a backend; use one of {', '.join(BACKENDS)}")
    if spec.image is not None and not (isinstance(spec.image, str) and spec.image.strip()):
        raise ConfigError(f"image must be an image's name, not {spec.image!r}")
    if spec.image and spec.backend in ("bubblewrap", "process"):
        raise ConfigError(f"the {spec.backend} backend runs the host's programs, not an image")
    if spec.memory < MIN_MEMORY:
        least, given = format_bytes(MIN_MEMORY), format_bytes(spec.memory)
        raise ConfigError(f"memory: a sandbox needs at least {least}, not {given}")
    if reserved > spec.memory:
        raise ConfigError("memory_request cannot be more than memory, which is the limit")
    if not isinstance(spec.network, bool):
        raise ConfigError(f"network must be True or False, not {spec.network!r}")
    if not is_count(spec.pids) or spec.pids < 16:
        raise ConfigError(f"pids must be a whole number of at least 16, not {spec.pids!r}")
    if spec.workdir and not spec.workdir.startswith("/"):
        raise ConfigError(f"workdir must be an absolute path, not {spec.workdir!r}")
