"""The requests that wait for one service in one way, and the batches that are made of them."""

from collections import OrderedDict
from dataclasses import dataclass

from ..line import Waiter
from ..resources import Needs
from .batch_times import BatchTimes


class ServiceQueue:
    """Direct calls have items and can share a grant. Functions' bodies have none, and go alone."""

    def __init__(self, service: str, needs: Needs, times: BatchTimes) -> None:
        self.service, self.needs, self.times = service, needs, times
        # Each with its time of arrival.
        self.waiters: OrderedDict[str, tuple[Waiter, float]] = OrderedDict()
        self.items = 0

    @property
    def order(self) -> int:
        return next(iter(self.waiters.values()))[0].order

    @property
    def since(self) -> float:
        return next(iter(self.waiters.values()))[1]

    def add(self, waiter: Waiter, now: float) -> None:
        self.waiters[waiter.request.id] = waiter, now
        self.items += waiter.request.items

    def remove(self, request_id: str) -> None:
        self.items -= self.waiters.pop(request_id)[0].request.items

    def seconds(self, items: int, width: int) -> float:
        return self.times.seconds(items, width) if items else self.needs.duration(width)

    def seconds_for_first(self, width: int) -> float:
        return self.seconds(next(iter(self.waiters.values()))[0].request.items, width)

    def backlog(self) -> float:
        return self.seconds(self.items, 1) * (1 if self.items else len(self.waiters))

    def next_batch(self, width: int, max_batch: int) -> "Batch":
        most = min(max_batch * width, self.times.best_size(self.items, width))
        batch = Batch(self, [], 0)
        for waiter, _ in self.waiters.values():
            items = waiter.request.items
            if batch.waiters and (not items or batch.items + items > most):
                break
            batch.waiters.append(waiter)
            batch.items += items
        return batch


@dataclass(eq=False)
class Batch:
    queue: ServiceQueue
    waiters: list[Waiter]
    items: int
    node: str = ""
    chunk: int = 0
    began_at: float | None = None
    due: float = 0.0
    unfinished: int = 0
    has_prefetch_behind: bool = False

    @property
    def service(self) -> str:
        return self.queue.service

    def seconds(self, width: int) -> float:
        return self.queue.seconds(self.items, width)
