"""How long a service takes over a batch: a fixed part and a part for each item, as measured."""

from math import ceil, inf, sqrt

ASSUMED_SECONDS_PER_ITEM = 0.05
FADE = 0.98


class BatchTimes:
    """A least-squares line through the batches so far, in which the older count for less."""

    def __init__(self) -> None:
        self.fixed, self.per_item = 0.0, ASSUMED_SECONDS_PER_ITEM
        self._knows_fixed = False
        # Of 1, x, y, x * x and x * y: x is the items on one replica, and y the seconds.
        self._sums = [0.0] * 5

    def seconds(self, items: int, width: int) -> float:
        return self.fixed + self.per_item * ceil(items / width)

    def best_size(self, waiting: int, width: int) -> float:
        """The items to run at once.

        A larger batch pays its fixed part less often, but keeps its first requests waiting for
        its last. The sum of all waits is least at this square root.
        """
        if not (self._knows_fixed and self.per_item):
            return inf
        return max(width, sqrt(2 * waiting * width * self.fixed / self.per_item))

    def note(self, items: int, width: int, seconds: float) -> None:
        x = ceil(items / width)
        terms = 1, x, seconds, x * x, x * seconds
        self._sums = [FADE * total + term for total, term in zip(self._sums, terms, strict=True)]
        mean_x, mean_y, mean_xx, mean_xy = (total / self._sums[0] for total in self._sums[1:])
        # Batches all of one size cannot tell the two parts apart.
        if (variance := mean_xx - mean_x**2) > 0.01 * mean_x**2:
            slope = (mean_xy - mean_x * mean_y) / variance
            self.fixed = min(mean_y, max(0.0, mean_y - slope * mean_x))
            self._knows_fixed = True
        self.fixed = min(self.fixed, mean_y)
        self.per_item = (mean_y - self.fixed) / mean_x
