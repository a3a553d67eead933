"""API limits: calls in flight, and units in any sliding window."""

from collections import deque
from dataclasses import dataclass

# A server stamps a call a little after we do, and not always by the same amount.
WINDOW_MARGIN = 1.01


@dataclass(frozen=True, slots=True)
class Rate:
    units: int
    seconds: float

    def __str__(self) -> str:
        return f"{self.units} per {self.seconds:g} s"


@dataclass(frozen=True, slots=True)
class ApiLimit:
    concurrency: int | None = None
    rate: Rate | None = None


class Quota:
    """One API's use. Units count against the rate from their grant until a window after use."""

    def __init__(self, limit: ApiLimit) -> None:
        self.limit = limit
        self.in_flight = 0
        self._unspent: dict[str, int] = {}
        self._spent: deque[tuple[float, int]] = deque()
        self._counted = 0

    def admits(self, calls: int, units: int, now: float) -> bool:
        concurrency, rate = self.limit.concurrency, self.limit.rate
        if concurrency is not None and self.in_flight + calls > concurrency:
            return False
        if rate is None:
            return True
        while self._spent and self._spent[0][0] <= now:
            self._counted -= self._spent.popleft()[1]
        return self._counted + units <= rate.units

    def next_relief(self, now: float) -> float | None:
        """When the window next moves past a call."""
        return next((expiry for expiry, _ in self._spent if expiry > now), None)

    def take(self, action_id: str, units: int) -> None:
        self.in_flight += 1
        if self.limit.rate:
            self._unspent[action_id] = units
            self._counted += units

    def spend(self, action_id: str, now: float) -> None:
        if self.limit.rate and (units := self._unspent.pop(action_id, 0)):
            self._spent.append((now + self.limit.rate.seconds * WINDOW_MARGIN, units))

    def release(self, action_id: str, now: float) -> None:
        self.in_flight -= 1
        # An action that never reported its start may still have made its call.
        self.spend(action_id, now)
