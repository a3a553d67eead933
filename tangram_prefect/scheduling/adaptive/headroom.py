"""The cores of a node that firm jobs leave alone, because commands are still to come."""

from math import ceil

# With no more trajectories a core than this, cores will soon idle while those think. Verifiers can
# fill such gaps later, but a trajectory that they hold up now only makes the step longer.
ENDGAME_TRAJECTORIES_PER_CORE = 2
ENDGAME_SHARE = 1 / 2
FADE = 0.998


class Headroom:
    """As many as the active trajectories use on average, up to a share of the node."""

    def __init__(self, capacity: int, share: float) -> None:
        self.active_trajectories = 0
        self._capacity, self._share = capacity, share
        self._acting, self._thinking = 1.0, 3.0

    def note_turn(self, thinking: float, acting: float) -> None:
        self._thinking = self._thinking * FADE + thinking
        self._acting = self._acting * FADE + acting

    @property
    def cores(self) -> int:
        active = self.active_trajectories
        demand = active * self._acting / (self._acting + self._thinking + 1e-9)
        in_endgame = active <= ENDGAME_TRAJECTORIES_PER_CORE * self._capacity
        share = max(self._share, ENDGAME_SHARE) if in_endgame else self._share
        return min(ceil(demand), int(self._capacity * share))
