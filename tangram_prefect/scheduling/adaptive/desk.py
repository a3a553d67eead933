"""Requests that need only a service: which go next, together, where, and what to restore ahead."""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from math import ceil, inf

from ..chunks import positions
from ..events import Prefetch
from ..gpus import ChunkTable, GpuBook
from ..line import Waiter
from ..resources import Needs

# A request that needs a restore is overtaken only by those that came within this long after it.
PATIENCE_SECONDS = 2.0
# A restore counts as this much longer than it is, since what it evicts may have to come back.
RESTORE_WEIGHT = 2.0
ASSUMED_SECONDS_PER_ITEM = 0.05
FADE = 0.9


@dataclass(eq=False)
class Lane:
    """Requests that could share a grant, each with its time of arrival."""

    service: str
    needs: Needs
    waiters: OrderedDict[str, tuple[Waiter, float]] = field(default_factory=OrderedDict)
    items: int = 0

    @property
    def head(self) -> tuple[Waiter, float]:
        return next(iter(self.waiters.values()))


@dataclass(eq=False)
class Batch:
    lane: Lane
    waiters: list[Waiter]
    items: int
    node: str = ""
    chunk: int = 0
    began_at: float | None = None
    due: float = 0.0
    unfinished: int = 0


class Desk:
    def __init__(self, books: dict[str, GpuBook], max_wait: float | None) -> None:
        self._books = {node: book for node, book in books.items() if book.services}
        self._patience = min(PATIENCE_SECONDS, max_wait or inf)
        self._lanes: dict[tuple[Needs, bool], Lane] = {}
        self._lane_of: dict[str, tuple[Needs, bool]] = {}
        self._batch_of: dict[str, Batch] = {}
        # Each running batch, and what is being restored behind it.
        self._running: dict[Batch, str | None] = {}
        # For each service, faded totals of seconds run and of items on one replica.
        self._speeds: dict[str, tuple[float, float]] = {}

    def __bool__(self) -> bool:
        return bool(self._lanes)

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._lane_of

    @property
    def first_order(self) -> float:
        return min((lane.head[0].order for lane in self._lanes.values()), default=inf)

    def add(self, waiter: Waiter, now: float) -> None:
        request = waiter.request
        assert request.needs.service is not None
        key = self._lane_of[request.id] = request.needs, request.items > 0
        lane = self._lanes.setdefault(key, Lane(request.needs.service, request.needs))
        lane.waiters[request.id] = waiter, now
        lane.items += request.items

    def remove(self, request_id: str) -> None:
        if key := self._lane_of.pop(request_id, None):
            lane = self._lanes[key]
            lane.items -= lane.waiters.pop(request_id)[0].request.items
            if not lane.waiters:
                del self._lanes[key]

    def note_beginning(self, request_id: str, now: float) -> None:
        if (batch := self._batch_of.get(request_id)) and batch.began_at is None:
            batch.began_at = now

    def note_ending(self, request_id: str, finished: bool, now: float) -> None:
        if (batch := self._batch_of.pop(request_id, None)) is None:
            return
        batch.unfinished -= 1
        if batch.unfinished:
            return
        del self._running[batch]
        if finished and batch.items and batch.began_at is not None:
            seconds, items = self._speeds.get(batch.lane.service, (0.0, 0.0))
            each = ceil(batch.items / batch.chunk.bit_count())
            self._speeds[batch.lane.service] = (
                seconds * FADE + now - batch.began_at,
                items * FADE + each,
            )

    def next_due(self, now: float) -> float:
        """When a request that has chosen to wait for a warm device loses patience."""
        if not any(book.free for book in self._books.values()):
            return inf
        moments = (lane.head[1] + self._patience for lane in self._lanes.values())
        return min((moment for moment in moments if moment > now), default=inf)

    def plan(self, node: str, now: float) -> list[Batch]:
        """Take the batches that should start on a node now out of the queues."""
        book = self._books.get(node)
        if not (book and book.free):
            return []
        batches = list(self._next_batches(node, book, now))

        def cost(index: int, chunk: int) -> float:
            batch = batches[index]
            setup = book.setup_seconds(batch.lane.service, chunk, now)
            cold = (chunk & ~book.warm(batch.lane.service)).bit_count()
            # Each request waits for the set-up and the run; each cold device costs someone later.
            seconds = setup + self._seconds(batch.lane, batch.items, chunk.bit_count())
            later = cold * RESTORE_WEIGHT * book.restore_seconds[batch.lane.service]
            return len(batch.waiters) * seconds + later

        table = ChunkTable(book, book.free, [batch.lane.needs for batch in batches], cost)
        for batch, chunk in zip(batches, table.chunks(len(table)), strict=False):
            self._start(batch, node, chunk, now)
        return batches[: len(table)]

    def prefetches(self, now: float) -> Iterator[Prefetch]:
        """Put each waiting service that is on no device behind the batch that will end first."""
        for lane in sorted(self._lanes.values(), key=lambda lane: lane.head[1]):
            if any(book.warm(lane.service) for book in self._books.values()):
                continue
            for batch in sorted(self._running, key=lambda batch: batch.due):
                if position := self._room_behind(batch, lane):
                    book = self._books[batch.node]
                    book.expect(position[0], lane.service, now, spared=[batch.lane.service])
                    self._running[batch] = lane.service
                    yield Prefetch(batch.node, book.devices[position[0]], lane.service)
                    break

    def _room_behind(self, batch: Batch, lane: Lane) -> list[int]:
        book = self._books[batch.node]
        service = book.services.get(lane.service)
        if self._running[batch] or service is None or service.devices:
            return []
        spared = [batch.lane.service]
        roomy = (
            n
            for n in positions(batch.chunk)
            if book.residency[n].victims(service.size, spared) is not None
        )
        return list(roomy)

    def _next_batches(self, node: str, book: GpuBook, now: float) -> Iterator[Batch]:
        """In the order of their turns, as many as there are devices for."""
        lanes = [lane for lane in self._lanes.values() if not book.why_never(lane.needs)]
        queues = {lane: _batches(lane, book.services[lane.service].max_batch) for lane in lanes}
        heads = {lane: next(queue) for lane, queue in queues.items()}
        planned, free = dict.fromkeys(lanes, 0), book.free

        def turn(lane: Lane) -> float:
            since = lane.waiters[heads[lane].waiters[0].request.id][1]
            return since if book.warm(lane.service) & free else since + self._patience

        while heads and free:
            lane = min(heads, key=turn)
            is_overdue, batch = turn(lane) <= now, heads.pop(lane)
            chunk = book.place(free, lane.needs, book.widths(lane.needs)[0])
            if not chunk and is_overdue:
                return  # What is free is kept until enough is.
            is_cold = chunk & ~book.warm(lane.service)
            if chunk and not (
                is_cold and not is_overdue and self._is_soon_served(node, lane, planned[lane], now)
            ):
                yield batch
                free ^= chunk
                planned[lane] += 1
                if following := next(queues[lane], None):
                    heads[lane] = following

    def _is_soon_served(self, node: str, lane: Lane, planned: int, now: float) -> bool:
        """Whether the devices that have a service will clear its queue before a restore pays."""
        book = self._books[node]
        warm = book.warm(lane.service)
        ends = [each.due for each in self._running if each.node == node and each.chunk & warm]
        if not (ends or planned):
            return False
        wait = 0.0 if planned else max(0.0, min(ends) - now)
        work = self._seconds(lane, lane.items, 1) * (1 if lane.items else len(lane.waiters))
        shared, helped = (work / (max(1, warm.bit_count()) + extra) for extra in (0, 1))
        return wait + shared - helped < RESTORE_WEIGHT * book.restore_seconds[lane.service]

    def _seconds(self, lane: Lane, items: int, width: int) -> float:
        if not items:
            return lane.needs.duration(width)
        seconds, seen = self._speeds.get(lane.service, (ASSUMED_SECONDS_PER_ITEM, 1))
        return ceil(items / width) * seconds / seen

    def _start(self, batch: Batch, node: str, chunk: int, now: float) -> None:
        setup = self._books[node].setup_seconds(batch.lane.service, chunk, now)
        batch.node, batch.chunk, batch.unfinished = node, chunk, len(batch.waiters)
        batch.due = now + setup + self._seconds(batch.lane, batch.items, chunk.bit_count())
        self._running[batch] = None
        for waiter in batch.waiters:
            self.remove(waiter.request.id)
            self._batch_of[waiter.request.id] = batch


def _batches(lane: Lane, most_items: int) -> Iterator[Batch]:
    """A lane's requests in order. One that is a function's body has no items, and goes alone."""
    batch = Batch(lane, [], 0)
    for waiter, _ in lane.waiters.values():
        items = waiter.request.items
        if batch.waiters and (not items or batch.items + items > most_items):
            yield batch
            batch = Batch(lane, [], 0)
        batch.waiters.append(waiter)
        batch.items += items
    yield batch
