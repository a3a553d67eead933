"""A node: one machine's cores, workers and sandboxes. It lives on the pool's loop."""

import asyncio
import socket
import time
from collections.abc import Callable

from ..errors import ConfigError, InfrastructureError
from ..managers import machine
from ..managers.clock import TimeoutClock
from ..managers.worker_wire import Call, CallResult, LogLine
from ..managers.workers import Workers
from ..notices import tell_once
from ..sandbox.backends import Backends
from ..sandbox.messages import Command, ExecResult, SandboxSpec
from ..sandbox.session import Execution, Session
from ..sandbox.source import Source
from ..scheduling.resources import NodeSpec
from ..units import format_cores
from .config import PoolConfig
from .door import Outcome
from .ticket import Ticket


def describe_machine(config: PoolConfig) -> tuple[NodeSpec, tuple[int, ...]]:
    """This machine as the scheduler should see it, and the real cores behind that."""
    allowed = machine.allowed_cores()
    if stray := set(config.cpuset or ()) - set(allowed):
        raise ConfigError(
            f"cpuset: this process may not use core {format_cores(stray)}; "
            f"it has {format_cores(allowed)}"
        )
    available = config.cpuset or allowed
    cpus = config.cpus or min(len(available), machine.usable_cpus())
    cores = [core for domain in machine.numa_domains(available) for core in domain][:cpus]
    numa = machine.numa_domains(cores) if cpus == len(cores) else (tuple(range(cpus)),)
    memory = config.memory or machine.usable_memory()
    return NodeSpec(socket.gethostname(), numa, memory, config.gpus), tuple(sorted(cores))


class Node:
    def __init__(self, spec: NodeSpec, cores: tuple[int, ...], config: PoolConfig) -> None:
        self.spec = spec
        self.sessions: dict[str, Session] = {}
        self._cores = cores
        self._oversubscribed = len(spec.cores) > len(cores)
        self._workers = Workers()
        self.backends = Backends(cores, config.image_budget)
        # Starting hundreds at once is the commonest way to bring an engine down.
        self._starts = asyncio.Semaphore(config.max_starts or min(32, 2 * len(cores) + 2))
        self._regrants: set[asyncio.Future[None]] = set()
        if self._oversubscribed:
            tell_once(
                f"The pool has {len(spec.cores)} cpus on {len(cores)} cores, so grants will share "
                "cores, and load can cause timeouts."
            )

    def real_cores(self, cores: tuple[int, ...]) -> tuple[int, ...]:
        if not self._oversubscribed:
            return cores
        return tuple(sorted({self._cores[slot % len(self._cores)] for slot in cores}))

    async def call(
        self, ticket: Ticket, began: Callable[[], None], call: Call, log: Callable[[LogLine], None]
    ) -> tuple[CallResult, Outcome]:
        grant, clock = ticket.grant, TimeoutClock(call.timeout)
        assert grant is not None
        worker = await self._workers.take(grant)

        def apply_grant() -> None:
            clock.set_pace(ticket.pace)
            worker.confine(grant.cores)

        try:
            ticket.on_regrant = apply_grant
            apply_grant()
            result = await worker.run(ticket.request.name, call, grant, clock, began, log)
        except OSError as error:
            raise InfrastructureError(f"could not pin a worker process: {error}") from error
        finally:
            ticket.on_regrant = None
            self._workers.give_back(worker)
        return result, Outcome(result.status, result.error, result.exec_seconds, result.cpu_seconds)

    async def exec(
        self, ticket: Ticket, began: Callable[[], None], command: Command
    ) -> tuple[ExecResult, Outcome]:
        assert ticket.grant is not None
        session = self.session(ticket.request.sandbox)
        execution = Execution(ticket.grant, TimeoutClock(command.timeout), began)

        def apply_grant() -> None:
            execution.clock.set_pace(ticket.pace)
            change = asyncio.ensure_future(session.regrant(execution))
            self._regrants.add(change)
            change.add_done_callback(self._regrants.discard)

        execution.clock.set_pace(ticket.pace)
        ticket.on_regrant = apply_grant
        try:
            result = await session.run(command, execution)
        finally:
            ticket.on_regrant = None
        seconds = execution.clock.wall_seconds
        return result, Outcome(
            result.status, None, seconds, execution.cpu_seconds, result.exit_code
        )

    async def start_sandbox(self, ticket: Ticket, spec: SandboxSpec, source: Source) -> Session:
        ticket.preparing = "start"
        if self._starts.locked():
            ticket.waited_for = ticket.waited_for or "start"
        async with self._starts:
            ticket.preparing, ticket.boot_at = "boot", time.monotonic()
            return await self.backends.start(ticket.request.id, spec, source)

    def session(self, sandbox_id: str | None) -> Session:
        if sandbox_id not in self.sessions:
            raise InfrastructureError("the sandbox was closed while in use")
        return self.sessions[sandbox_id]

    async def close(self) -> None:
        await self._workers.close()
        await self.backends.close()
