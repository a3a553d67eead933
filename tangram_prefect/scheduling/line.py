"""The waiting line: first come, first served among the requests that compete for a resource.

A client's requests for the same resources on one node share a lane. Only the lanes' heads are
looked at, so a decision costs the same however many are waiting.
"""

import heapq
from collections import OrderedDict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from .events import Request
from .ledger import Draft
from .resources import CPU, GPU, MEMORY
from .shares import Share, Turns

# A resource and the node it is on. APIs belong to no node.
Claim = tuple[str, str | None]

# A polite waiter that has lost this many turns, each for want of another resource, stops being so.
MOST_MISSED_TURNS = 2


@dataclass(slots=True)
class Waiter:
    request: Request
    order: int
    node: str | None
    # The fewest exclusive cores that it starts on.
    cpus: int = 0
    share: Share | None = None
    waited_for: str | None = None
    lacked: Sequence[str] = ()
    missed_turns: int = 0


@dataclass(slots=True)
class Candidate:
    waiter: Waiter
    node: str
    cpus: int
    chunk: int
    # How many actions, this one included, get the chunk as one batch.
    batch_size: int = 1


class Lane:
    def __init__(self, claims: frozenset[Claim], nested: bool, share: Share | None) -> None:
        self.claims = claims
        self.share = share
        self.nested = nested
        # A plain dict gets slower to iterate with every entry removed from its front.
        self.waiters: OrderedDict[str, Waiter] = OrderedDict()
        self.waits_for: str | None = None


class Line:
    """In a `polite` line, a waiter holds others back only from what it is short of itself."""

    def __init__(self, nodes: Collection[str], polite: bool) -> None:
        """`nodes` may change while nobody is in line."""
        self._nodes = nodes
        self._polite = polite
        self._claimed: dict[Claim, str] = {}
        self._short: dict[Claim, str] = {}
        self._lanes: dict[object, Lane] = {}
        self._lane_key: dict[str, object] = {}

    def __contains__(self, action_id: str) -> bool:
        return action_id in self._lane_key

    def __len__(self) -> int:
        return len(self._lane_key)

    def add(self, waiter: Waiter) -> None:
        request = waiter.request
        resources = request.needs.resources
        nested = request.parent is not None or bool(request.holding)
        key = (resources, waiter.node, nested, request.is_sandbox, waiter.share)
        if key not in self._lanes:
            self._lanes[key] = Lane(self._claims(resources, waiter.node), nested, waiter.share)
        self._lanes[key].waiters[request.id] = waiter
        self._lane_key[request.id] = key

    def remove(self, action_id: str) -> None:
        key = self._lane_key.pop(action_id)
        del self._lanes[key].waiters[action_id]
        if not self._lanes[key].waiters:
            del self._lanes[key]

    def waits_for(self, action_id: str) -> str | None:
        return self._lanes[self._lane_key[action_id]].waits_for

    def is_short_of(self, resource: str) -> bool:
        return any(lane.waits_for == resource for lane in self._lanes.values())

    def keeps(self, resource: str, node: str, parents_wait: bool) -> bool:
        """Whether what comes free of a resource is meant for someone in the line."""
        kept = self._short if parents_wait else self._claimed
        return bool(self._lanes) and (resource, node) in kept

    def wanting(self, resource: str, node: str) -> Iterator[Waiter]:
        """Those that wait for a node's resource, oldest first."""
        lanes = [lane for lane in self._lanes.values() if (resource, node) in lane.claims]
        return heapq.merge(*(lane.waiters.values() for lane in lanes), key=lambda w: w.order)

    def candidates(self, draft: Draft, parents_wait: bool) -> list[Candidate]:
        """The longest run of each lane that fits at its minimum and overtakes no competitor.

        While a running action waits on a child, those ahead may be waiting on that very parent.
        So a nested request then yields only the resources that they are really short of. The
        same goes for a sandbox, since the gate has left room for them.
        """
        chosen: list[Candidate] = []
        self._claimed.clear()
        self._short.clear()
        turns, heads = self._turns(), []
        for lane in self._lanes.values():
            rest = iter(lane.waiters.values())
            waiter = next(rest)
            heads.append(
                (turns.place(lane.share) if turns else 0, waiter.order, waiter, rest, lane)
            )
        heapq.heapify(heads)
        while heads:
            place, order, waiter, rest, lane = heapq.heappop(heads)
            if turns and place < turns.place(lane.share):
                heapq.heappush(heads, (turns.place(lane.share), order, waiter, rest, lane))
                continue
            needs = waiter.request.needs
            node, lacking = draft.fit(needs, waiter.cpus, waiter.node)
            lenient = waiter.request.is_sandbox or (parents_wait and lane.nested)
            ahead = self._short if lenient else self._claimed
            cause = lacking[0] if lacking else _first_shared(lane.claims, ahead)
            if cause:
                lane.waits_for = cause
                if self._polite or len(self._lanes) > 1:
                    self._hold_back(waiter, lane, lacking, cause)
                continue
            chunk = draft.take(needs, waiter.cpus, node)
            chosen.append(Candidate(waiter, node, waiter.cpus, chunk))
            if turns:
                turns.take(lane.share)
            if follower := next(rest, None):
                heapq.heappush(heads, (place, follower.order, follower, rest, lane))
        return chosen

    def _turns(self) -> Turns | None:
        lanes = self._lanes.values()
        if len(lanes) < 2 or len({lane.share for lane in lanes}) < 2:
            return None
        return Turns((each.share, (r for r, _ in each.claims)) for each in lanes if each.share)

    def _hold_back(self, waiter: Waiter, lane: Lane, lacking: list[str], cause: str) -> None:
        short = self._claims(lacking, waiter.node)
        if lacking and not set(lacking) <= set(waiter.lacked):
            waiter.missed_turns += bool(waiter.lacked)
        waiter.lacked = lacking or waiter.lacked
        yields = self._polite and waiter.missed_turns < MOST_MISSED_TURNS
        self._claimed |= dict.fromkeys(short if yields else lane.claims, cause)
        self._short |= dict.fromkeys(short, cause)

    def _claims(self, resources: Iterable[str], node: str | None) -> frozenset[Claim]:
        nodes = self._nodes if node is None else (node,)
        return frozenset(
            (resource, place)
            for resource in resources
            for place in (nodes if resource in (CPU, GPU, MEMORY) else (None,))
        )


def _first_shared(claims: frozenset[Claim], ahead: dict[Claim, str]) -> str | None:
    return next((cause for claim, cause in ahead.items() if claim in claims), None)
