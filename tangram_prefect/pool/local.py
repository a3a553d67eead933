"""A pool in this process: the door with no socket behind it."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from contextvars import Context
from functools import partial
from typing import Any, TypeVar

from ..errors import RefusedError
from ..loops import LoopThread
from ..managers.gpu.device import Restore
from ..managers.worker_wire import Call, CallResult, LogLine
from ..sandbox.messages import Command, ExecResult, SandboxInfo, SandboxSpec
from ..scheduling.events import (
    ApiDeclared,
    DeviceSettled,
    Origin,
    Prefetch,
    Request,
    Restored,
    TrajectoryEnded,
)
from ..scheduling.quotas import ApiLimit
from ..scheduling.resources import Grant, NodeSpec
from ..scheduling.scheduler import Scheduler
from .dispatcher import Dispatcher
from .door import Outcome, Usage, Verdict
from .errand import Errand
from .keeper import Keeper
from .node import Node
from .outcomes import outcome_of
from .recorder import Recorder
from .spares import Spares
from .status import StatusSocket, describe_pool
from .ticket import Ticket

T = TypeVar("T")


class LocalPool:
    """Implements `Door`, which documents each method."""

    def __init__(
        self,
        nodes: list[Node],
        make_scheduler: Callable[[list[NodeSpec]], Scheduler],
        recorder: Recorder,
    ) -> None:
        self._nodes = {node.spec.name: node for node in nodes}
        self._recorder = recorder
        self._thread = LoopThread("tangram-pool")
        try:
            for node in nodes:
                self._thread.block_on(node.open(self._on_restore, self._on_device_settled))
            scheduler = make_scheduler([node.spec for node in nodes])
        except BaseException:
            self._thread.stop(last_words=self._close_nodes)
            raise
        self._dispatcher = Dispatcher(scheduler, self._nodes, recorder, self._thread.loop)
        self.began = self._dispatcher.began
        self.release = self._dispatcher.finish
        self._keeper = Keeper(self._nodes, self._dispatcher, recorder)
        self._spares = Spares(self._keeper, self._dispatcher, self._thread.spawn)
        self._dispatcher.on_memory_wait = self._spares.make_room
        self._dispatcher.on_prefetch = self._prefetch_service
        self._status = StatusSocket(self._describe)
        self._thread.block_on(self._status.open())

    async def acquire(self, request: Request) -> Grant:
        ticket, decided = self._dispatcher.queue(request)
        await decided
        grant = ticket.grant
        assert grant is not None
        if grant.devices and (node := self._nodes[grant.node]).has_services:
            await self._hand_over(partial(node.prepare_devices, grant))
        return grant

    def call_service(self, request: Request, items: list[Any]) -> Coroutine[Any, Any, list[Any]]:
        return self._schedule(request, Node.serve, items)

    async def use_service(self, action_id: str, items: list[Any]) -> list[Any]:
        if not ((ticket := self._dispatcher.tickets.get(action_id)) and (grant := ticket.grant)):
            raise RefusedError("the action that held this service has ended")
        return await self._hand_over(partial(self._nodes[grant.node].run_service, ticket, items))

    def call(
        self, request: Request, call: Call, log: Callable[[LogLine], None]
    ) -> Coroutine[Any, Any, CallResult]:
        return self._schedule(request, Node.call, call, log)

    def exec(self, request: Request, command: Command) -> Coroutine[Any, Any, ExecResult]:
        return self._schedule(request, Node.exec, command)

    async def open_sandbox(self, request: Request, spec: SandboxSpec) -> SandboxInfo:
        async def work() -> SandboxInfo:
            await self._keeper.open(request, spec, self._spares.take(request, spec))
            return self._keeper.describe(request.id)

        return await self._hand_over(work)

    async def file_request(self, sandbox: str, operation: str, path: str, *rest: object) -> bytes:
        session = partial(self._keeper.session, sandbox)
        return await self._hand_over(lambda: session().file_request(operation, path, *rest))

    async def kill_processes(self, sandbox: str) -> None:
        await self._hand_over(lambda: self._keeper.session(sandbox).kill_processes())

    async def set_paused(self, sandbox: str, paused: bool) -> None:
        await self._hand_over(lambda: self._keeper.session(sandbox).set_paused(paused))

    async def close_sandbox(self, sandbox: str) -> None:
        async def work() -> None:
            await self._keeper.close(sandbox)
            self._spares.refill()

        if sandbox in self._dispatcher.tickets:
            await self._hand_over(work)

    async def list_sandboxes(self) -> list[SandboxInfo]:
        async def work() -> list[SandboxInfo]:
            return self._keeper.describe_all()

        return await self._hand_over(work)

    async def snapshot(self, sandbox: str) -> str:
        return await self._hand_over(partial(self._keeper.snapshot, sandbox))

    async def delete_snapshot(self, snapshot: str) -> None:
        await self._hand_over(partial(self._keeper.delete_snapshot, snapshot))

    async def keep_warm(self, request: Request, spec: SandboxSpec, count: int) -> int:
        return await self._hand_over(partial(self._spares.keep, request, spec, count))

    async def prefetch(self, spec: SandboxSpec) -> None:
        async def work() -> None:
            for node in self._nodes.values():
                await (await node.backends.resolve(spec)).release()

        await self._hand_over(work)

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
        for node in self._nodes.values():
            self._thread.call(node.stop_services)
        self._thread.stop(last_words=self._shut_down)
        for action_id in list(self._dispatcher.tickets):
            self.release(action_id, Outcome("cancelled"))

    async def _shut_down(self) -> None:
        self._status.close()
        await self._keeper.close_all()
        await self._close_nodes()

    async def _close_nodes(self) -> None:
        await asyncio.gather(*(node.close() for node in self._nodes.values()))

    def _on_restore(self, node: str, restore: Restore) -> None:
        self._recorder.restore(node, restore)
        if restore.copy_seconds is not None:
            self._dispatcher.tell(Restored(node, restore.service, restore.copy_seconds))

    def _on_device_settled(self, event: DeviceSettled) -> None:
        self._dispatcher.tell(event)

    def _prefetch_service(self, order: Prefetch) -> None:
        if not self._thread.stopping:
            self._thread.spawn(self._nodes[order.node].prefetch_service(order), Context())

    def _describe(self) -> dict[str, Any]:
        specs = [node.spec for node in self._nodes.values()]
        return {
            "scheduler": self._recorder.scheduler,
            "cpus": sum(len(spec.cores) for spec in specs),
            "memory_bytes": sum(spec.memory for spec in specs),
            **describe_pool(self._dispatcher, self._keeper),
        }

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
