"""The allocation DP: share units among elastic actions so that their durations sum least."""

from collections.abc import Sequence
from math import inf

# An action's allowed counts, each with its duration, from narrowest to widest.
Options = Sequence[tuple[int, float]]


class AllocationTable:
    """A multiple-choice knapsack. Row i solves the first i actions, so it serves every prefix."""

    def __init__(self, actions: Sequence[Options], units: int) -> None:
        self._units = min(units, sum(options[-1][0] for options in actions))
        self._picks: list[list[int]] = []
        # best[u] is the least total for the actions so far, on at most u units.
        best = [0.0] * (self._units + 1)
        for options in actions:
            row, picks = [inf] * len(best), [0] * len(best)
            for width, seconds in options:
                for total in range(width, len(best)):
                    if (cost := best[total - width] + seconds) < row[total]:
                        row[total], picks[total] = cost, width
            self._picks.append(picks)
            best = row

    def widths(self, count: int) -> list[int]:
        """The best widths for the first `count` actions, whose minimums must fit."""
        left = self._units
        widths = []
        for picks in reversed(self._picks[:count]):
            widths.append(picks[left])
            left -= picks[left]
        return widths[::-1]
