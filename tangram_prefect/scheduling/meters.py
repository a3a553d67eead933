"""One limit of one API, and how much of it is in use."""

import heapq
from dataclasses import dataclass, field
from math import ceil, inf

# Our clock and the server's may run at slightly different speeds.
WINDOW_MARGIN = 1.002
# A learnt limit stays this far below the level at which the server refused.
SAFETY = 0.97
# One refusal may be a passing fault, so it leaves at least this much of a limit.
DEEPEST_CUT = 0.45
# It is raised again after this long with no refusal, and twice as long after each new one.
CALM_SECONDS = 30.0
LONGEST_CALM_SECONDS = 1800.0
RAISE = 1.05


@dataclass(slots=True)
class Use:
    """What one call counts for, and what the meter read with it."""

    amount: int
    level: int
    expiry: float = inf


@dataclass(eq=False)
class Meter:
    """With a `window`, use counts until that long after the call; with none, until its end."""

    declared: int
    counts_calls: bool
    window: float | None = None
    # For tokens, which a call need not name: what one is expected to take.
    per_call: float | None = None

    counted: int = 0
    # The highest level at which the server has taken a call.
    proven: int = 0
    _learnt: float = inf
    _floor: float = 1.0
    _calm_seconds: float = CALM_SECONDS / 2
    _raise_at: float = inf
    _uses: dict[str, Use] = field(default_factory=dict)
    _expiries: list[tuple[float, int, Use]] = field(default_factory=list)

    @property
    def allowed(self) -> int:
        return round(min(self.declared, self._learnt))

    def amount(self, calls: int, units: int) -> int:
        if self.counts_calls:
            return calls
        return ceil(calls * self.per_call) if self.per_call and units == calls else units

    def admits(self, calls: int, units: int, now: float) -> bool:
        self._expire(now)
        wanted = self.amount(calls, units)
        # A call above a learnt limit, but within the declared one, may go alone.
        return self.counted + wanted <= self.allowed or (calls == 1 and not self.counted)

    def next_expiry(self, now: float) -> float:
        self._expire(now)
        while self._expiries and not self._expiries[0][2].amount:
            heapq.heappop(self._expiries)
        return self._expiries[0][0] if self._expiries else inf

    def take(self, call: str, units: int) -> None:
        self._count(call, self.amount(1, units))

    def stamp(self, call: str, moment: float) -> None:
        """The server has seen the call by `moment`, if not earlier."""
        use = self._uses[call]
        if self.window and (expiry := moment + self.window * WINDOW_MARGIN) < use.expiry:
            use.expiry = expiry
            heapq.heappush(self._expiries, (expiry, id(use), use))

    def use_of(self, call: str) -> Use:
        return self._uses[call]

    def release(self, call: str, units: int | None, now: float) -> None:
        """`units` is the call's true cost, if that is known."""
        self.stamp(call, now)
        use = self._uses.pop(call)
        if not self.window:
            self._drop(use)
        elif units is not None and not self.counts_calls:
            # A server counts output as it is made, so a true cost counts from the end.
            self._drop(use)
            self._count(call, units)
            self.release(call, None, now)
            if self.per_call:
                # Quick to rise, and slow to fall.
                self.per_call = max(1.0, units, 0.9 * self.per_call)

    def note_acceptance(self, use: Use, now: float) -> None:
        self.proven = max(self.proven, use.level)
        if now >= self._raise_at and use.level >= self.allowed * 0.9:
            self._learnt = self._learnt * RAISE + 0.5
            self._raise_at = (
                now + min(self.window or 1.0, 10.0) if self._learnt < self.declared else inf
            )

    def lower_to(self, level: float, now: float, is_new_refusal: bool) -> None:
        if is_new_refusal:
            self._floor = max(1.0, DEEPEST_CUT * self.allowed)
            self._calm_seconds = min(2 * self._calm_seconds, LONGEST_CALM_SECONDS)
        self._learnt = max(self._floor, min(self.allowed, level * SAFETY))
        self.proven = min(self.proven, self.allowed)
        self._raise_at = now + self._calm_seconds

    def _expire(self, now: float) -> None:
        while self._expiries and self._expiries[0][0] <= now:
            self._drop(heapq.heappop(self._expiries)[2])

    def _count(self, call: str, amount: int) -> None:
        self.counted += amount
        self._uses[call] = Use(amount, self.counted)

    def _drop(self, use: Use) -> None:
        self.counted -= use.amount
        use.amount = 0
