"""A pool in this process: the door with no socket behind it."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any, TypeVar

from ..errors import InfrastructureError
from ..loops import LoopThread, settle, to_the_end
from ..managers.worker_wire import Call, CallResult, LogLine
from ..notices import logger
from ..sandbox.messages import Command, ExecResult, SandboxSpec
from ..sandbox.session import Session
from ..scheduling.events import ApiDeclared, Origin, Request, TrajectoryEnded
from ..scheduling.quotas import ApiLimit
from ..scheduling.resources import Grant
from ..scheduling.scheduler import Scheduler
from .dispatcher import Dispatcher
from .door import Outcome, SandboxInfo, Usage, Verdict
from .errand import Errand
from .node import Node
from .outcomes import outcome_of
from .recorder import Recorder
from .ticket import Ticket

T = TypeVar("T")


class LocalPool:
    """Implements `Door`, which documents each method."""

    def __init__(self, nodes: list[Node], scheduler: Scheduler, recorder: Recorder) -> None:
        self._nodes = {node.spec.name: node for node in nodes}
        self._recorder = recorder
        self._thread = LoopThread("tangram-pool")
        self._dispatcher = Dispatcher(scheduler, self._nodes, recorder, self._thread.loop)
        self.began = self._dispatcher.began
        self.release = self._dispatcher.finish

    async def acquire(self, request: Request) -> Grant:
        decided: asyncio.Future[None] = asyncio.get_running_loop().create_future()

        def on_decision(_: Ticket, error: Exception | None) -> None:
            if not settle(decided, error):
                self.release(request.id, Outcome("cancelled"))

        ticket = self._dispatcher.submit(request, on_decision)
        await decided
        assert ticket.grant is not None
        return ticket.grant

    def call(
        self, request: Request, call: Call, log: Callable[[LogLine], None]
    ) -> Coroutine[Any, Any, CallResult]:
        return self._schedule(request, Node.call, call, log)

    def exec(self, request: Request, command: Command) -> Coroutine[Any, Any, ExecResult]:
        return self._schedule(request, Node.exec, command)

    async def open_sandbox(self, request: Request, spec: SandboxSpec) -> SandboxInfo:
        return await self._hand_over(lambda: self._open_sandbox(request, spec))

    async def write(self, sandbox: str, path: str, data: bytes) -> None:
        await self._hand_over(lambda: self._session(sandbox).write(path, data))

    async def read(self, sandbox: str, path: str) -> bytes:
        return await self._hand_over(lambda: self._session(sandbox).read(path))

    async def kill_processes(self, sandbox: str) -> None:
        await self._hand_over(lambda: self._session(sandbox).kill_processes())

    async def close_sandbox(self, sandbox: str) -> None:
        if sandbox in self._dispatcher.tickets:
            await self._hand_over(lambda: to_the_end(self._close_sandbox(sandbox)))

    def declare_api(self, name: str, limit: ApiLimit) -> None:
        self._dispatcher.tell(ApiDeclared(name, limit))

    def begin_trajectory(self, origin: Origin) -> None:
        self._recorder.begin_trajectory(origin)

    async def end_trajectory(self, origin: Origin, verdict: Verdict) -> Usage:
        assert origin.trajectory is not None
        self._dispatcher.tell(TrajectoryEnded(origin.trajectory))
        return self._recorder.end_trajectory(origin, verdict)

    def close(self) -> None:
        """Return when nothing that the pool started is left."""
        self._dispatcher.close()
        self._thread.stop(last_words=self._shut_down)
        for action_id in list(self._dispatcher.tickets):
            self.release(action_id, Outcome("cancelled"))

    async def _shut_down(self) -> None:
        tickets = list(self._dispatcher.tickets.values())
        sandboxes = [ticket.request.id for ticket in tickets if ticket.request.is_sandbox]
        await asyncio.gather(*map(self._close_sandbox, sandboxes))
        await asyncio.gather(*(node.close() for node in self._nodes.values()))

    async def _hand_over(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        errand: Errand[T] = Errand(self._thread)
        errand.start(work)
        return await errand.result()

    async def _schedule(
        self,
        request: Request,
        work: Callable[..., Awaitable[tuple[T, Outcome]]],
        *arguments: object,
    ) -> T:
        """Have a node do some work once the request is granted."""
        errand: Errand[T] = Errand(self._thread)
        try:
            self._dispatcher.submit(request, partial(self._start_errand, errand, work, arguments))
            return await errand.result()
        except BaseException as error:
            self.release(request.id, outcome_of(error))
            raise

    def _start_errand(
        self,
        errand: Errand[T],
        work: Callable[..., Awaitable[tuple[T, Outcome]]],
        arguments: tuple[object, ...],
        ticket: Ticket,
        refusal: Exception | None,
    ) -> None:
        action_id = ticket.request.id

        # The grant goes back from here, as the client's loop may be busy or blocked.
        async def carry_out() -> T:
            assert ticket.grant is not None
            node = self._nodes[ticket.grant.node]
            try:
                result, outcome = await work(
                    node, ticket, partial(self.began, action_id), *arguments
                )
            except BaseException as error:
                self.release(action_id, outcome_of(error))
                raise
            self.release(action_id, outcome)
            return result

        if refusal:
            errand.fail(refusal)
        else:
            errand.start(carry_out)

    async def _open_sandbox(self, request: Request, spec: SandboxSpec) -> SandboxInfo:
        try:
            grant = await self.acquire(request)
            box = (await self._nodes[grant.node].open_sandbox(request.id, spec)).enclosure
        except BaseException as error:
            await to_the_end(self._close_sandbox(request.id, outcome_of(error)))
            raise
        self.began(request.id)
        return SandboxInfo(request.id, grant.node, box.backend, box.workdir)

    async def _close_sandbox(self, sandbox: str, outcome: Outcome | None = None) -> None:
        node = self._node_of(sandbox)
        session = node.sessions.pop(sandbox, None) if node else None
        if session:
            try:
                await session.close()
            except InfrastructureError as error:
                logger.warning("A sandbox is left for a later run to clear: %s", error)
        # Its memory goes back only now that its processes are gone.
        ticket, now = self._dispatcher.withdraw(sandbox)
        if ticket:
            death = session and session.death
            outcome = outcome or (Outcome(*death) if death else Outcome("closed"))
            self._recorder.sandbox(ticket, outcome, session, now)

    def _node_of(self, sandbox: str) -> Node | None:
        return next((node for node in self._nodes.values() if sandbox in node.sessions), None)

    def _session(self, sandbox: str) -> Session:
        return (self._node_of(sandbox) or next(iter(self._nodes.values()))).session(sandbox)
