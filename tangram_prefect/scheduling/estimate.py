"""The completion heap: roughly when the actions still waiting would end."""

import heapq
from collections.abc import Sequence
from math import inf

from .allocation import Options

# How many of its narrowest widths the first waiting action tries.
DEPTH = 3

# Seconds from now at which some units come free, and how many.
Completion = tuple[float, int]


def total_completion(busy: Sequence[Completion], idle: int, waiting: Sequence[Options]) -> float:
    """The summed completion times of `waiting`, run in order as units come free."""
    if not waiting:
        return 0.0
    rest = [options[0] for options in waiting[1:]]
    return min(_play(busy, idle, [first, *rest]) for first in waiting[0][:DEPTH])


def _play(busy: Sequence[Completion], idle: int, jobs: Sequence[tuple[int, float]]) -> float:
    heap = list(busy)
    heapq.heapify(heap)
    now = total = 0.0
    for width, seconds in jobs:
        while idle < width:
            if not heap:
                return inf
            now, freed = heapq.heappop(heap)
            idle += freed
        idle -= width
        total += now + seconds
        heapq.heappush(heap, (now + seconds, width))
    return total
