"""A pool's sandboxes and snapshots, from the grant of memory to its return. On the pool's loop."""

import asyncio
from collections.abc import Mapping

from ..context import new_id
from ..errors import ConfigError, InfrastructureError
from ..loops import to_the_end
from ..notices import logger
from ..sandbox.messages import SandboxInfo, SandboxSpec
from ..sandbox.session import Session
from ..sandbox.snapshots import take_snapshot
from ..sandbox.source import Source
from ..scheduling.events import Request
from .dispatcher import Dispatcher
from .door import Outcome
from .node import Node
from .outcomes import outcome_of
from .recorder import Recorder


class NoRoomError(Exception):
    """A spare sandbox never waits for memory."""


class Keeper:
    def __init__(
        self, nodes: Mapping[str, Node], dispatcher: Dispatcher, recorder: Recorder
    ) -> None:
        self._nodes, self._dispatcher, self._recorder = nodes, dispatcher, recorder
        self._snapshots: dict[str, tuple[str, Source]] = {}
        self._closing: dict[str, asyncio.Future[None]] = {}

    async def open(self, request: Request, spec: SandboxSpec, spare: str | None = None) -> None:
        """Start a sandbox, or give the request a spare one that is running already."""
        session = source = None
        try:
            if spec.snapshot:
                request.node, source = self._snapshot(spec.snapshot)
                source.retain()
            if spare:
                request.node, session = self._hand_over(spare)
            ticket, decided = self._dispatcher.queue(request)
            if request.spare and not (ticket.grant or decided.done()):
                self._dispatcher.withdraw(request.id)
                raise NoRoomError
            if session and not ticket.grant:
                # Others were ahead of it for the memory.
                await session.close()
                session = None
            await decided
            assert ticket.grant is not None
            node = self._nodes[ticket.grant.node]
            if session is None:
                source = source or await node.backends.resolve(spec)
                session = await node.start_sandbox(ticket, spec, source)
            node.sessions[request.id] = session
            self._dispatcher.began(request.id)
        except BaseException as error:
            if session:
                await session.close()
            await self.close(request.id, outcome_of(error))
            raise
        finally:
            if source:
                await to_the_end(source.release())

    async def close(self, sandbox: str, outcome: Outcome | None = None) -> None:
        """All who ask return only once it is gone."""
        if sandbox not in self._closing:
            self._closing[sandbox] = asyncio.ensure_future(self._close(sandbox, outcome))
            self._closing[sandbox].add_done_callback(lambda _: self._closing.pop(sandbox))
        await to_the_end(self._closing[sandbox])

    def session(self, sandbox: str) -> Session:
        return (self._node_of(sandbox) or next(iter(self._nodes.values()))).session(sandbox)

    def describe(self, sandbox: str) -> SandboxInfo:
        session, ticket = self.session(sandbox), self._dispatcher.tickets[sandbox]
        box, grant = session.enclosure, ticket.grant
        assert grant is not None
        return SandboxInfo(
            id=sandbox,
            node=grant.node,
            backend=box.source.backend,
            image=box.source.image,
            workdir=box.workdir,
            state="lost" if box.channel.closed else "paused" if session.paused else "running",
            trajectory=ticket.request.origin.trajectory,
            memory_bytes=grant.memory_bytes,
            spec=box.spec,
        )

    def describe_all(self, spares: bool = False) -> list[SandboxInfo]:
        open_now = (sandbox for node in self._nodes.values() for sandbox in node.sessions)
        tickets = self._dispatcher.tickets
        return [self.describe(each) for each in open_now if tickets[each].request.spare == spares]

    async def snapshot(self, sandbox: str) -> str:
        node = self.describe(sandbox).node
        self._snapshots[snapshot := new_id()] = node, await take_snapshot(self.session(sandbox))
        return snapshot

    async def delete_snapshot(self, snapshot: str) -> None:
        """Its files go once the last sandbox forked from it has closed."""
        if known := self._snapshots.pop(snapshot, None):
            await to_the_end(known[1].release())

    async def close_all(self) -> None:
        tickets = list(self._dispatcher.tickets.values())
        await asyncio.gather(*(self.close(t.request.id) for t in tickets if t.request.is_sandbox))
        for snapshot in list(self._snapshots):
            await self.delete_snapshot(snapshot)

    def _snapshot(self, snapshot: str) -> tuple[str, Source]:
        if snapshot not in self._snapshots:
            raise ConfigError("the snapshot has been deleted, or its pool has been closed")
        return self._snapshots[snapshot]

    def _hand_over(self, spare: str) -> tuple[str, Session]:
        node = self._node_of(spare)
        assert node is not None
        session = node.sessions.pop(spare)
        self._release(spare, Outcome("handed_over"), session)
        return node.spec.name, session

    async def _close(self, sandbox: str, outcome: Outcome | None) -> None:
        node = self._node_of(sandbox)
        session = node.sessions.pop(sandbox) if node else None
        try:
            if session:
                await session.close()
        except InfrastructureError as error:
            logger.warning("A sandbox will be removed later: %s", error)
        finally:
            # Its memory goes back only now that its processes are gone.
            death = session.death if session else None
            self._release(sandbox, outcome or Outcome(*death or ("closed",)), session)

    def _release(self, sandbox: str, outcome: Outcome, session: Session | None) -> None:
        ticket, now = self._dispatcher.withdraw(sandbox)
        if ticket:
            self._recorder.sandbox(ticket, outcome, session, now)

    def _node_of(self, sandbox: str) -> Node | None:
        return next((node for node in self._nodes.values() if sandbox in node.sessions), None)
