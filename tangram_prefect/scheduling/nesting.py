"""Refuses a request whose wait could deadlock on what its caller holds.

Each waiting request adds edges from the resources its caller holds to those it wants. While
these edges form no cycle, every chain of waits ends at an action that is running.
"""

from collections import Counter
from collections.abc import Iterable

from .counting import count_down
from .events import Request
from .ledger import Ledger

SANDBOX = "a sandbox"

Edge = tuple[str, str]


class NestingGuard:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._edges: Counter[Edge] = Counter()
        self._edges_of: dict[str, list[Edge]] = {}
        self._children: set[str] = set()

    @property
    def parents_wait(self) -> bool:
        """Whether any action holds a grant while its child waits."""
        return bool(self._children)

    def add(self, request: Request) -> str | None:
        """Note a nested request, or say why it must not wait."""
        wanted = request.needs.resources
        edges = []
        for ancestor in self._ancestors(request):
            if shared := wanted & ancestor.needs.resources:
                return (
                    f"needs {min(shared)} while its caller {ancestor.name!r} holds some, so a full "
                    f"pool would deadlock. Call it outside {ancestor.name!r}, or let only one of "
                    f"the two ask for {min(shared)}"
                )
            edges += _pairs(ancestor.needs.resources, wanted)
            if request.is_sandbox:
                edges += _pairs(ancestor.needs.resources, [SANDBOX])
        is_child = bool(edges)
        if request.holding:
            edges += _pairs([SANDBOX], wanted)
        # The memory gate sees to sandboxes that wait on sandboxes.
        if is_child or self._children:
            for held, needed in edges:
                if self._leads(needed, held):
                    return (
                        f"needs {needed} while its caller holds {held}, and another request waits "
                        "the other way round, so a full pool would deadlock. Take the two in the "
                        "same order everywhere"
                    )
        self._edges.update(edges)
        self._edges_of[request.id] = edges
        if is_child:
            self._children.add(request.id)
        return None

    def forget(self, request_id: str) -> None:
        if edges := self._edges_of.pop(request_id, None):
            self._children.discard(request_id)
            for edge in edges:
                count_down(self._edges, edge)

    def _ancestors(self, request: Request) -> Iterable[Request]:
        while request.parent and (holding := self._ledger.held.get(request.parent)):
            request = holding.request
            yield request

    def _leads(self, start: str, goal: str) -> bool:
        reached, frontier = {start}, [start]
        while frontier:
            here = frontier.pop()
            further = {needed for held, needed in self._edges if held == here} - reached
            reached |= further
            frontier += further
        return goal in reached


def _pairs(held: Iterable[str], wanted: Iterable[str]) -> list[Edge]:
    return [(one, other) for one in sorted(held) for other in sorted(wanted)]
