"""Seeded workloads shaped like coding agents' runs.

The figures are rounded from published timings of OpenHands and mini-swe-agent on Terminal-Bench.
"""

from math import log
from random import Random
from typing import NamedTuple

from .workload import Script, Turn


class Spread(NamedTuple):
    """A log-normal distribution."""

    median: float
    sigma: float

    def draw(self, rng: Random, most: float) -> float:
        return min(most, rng.lognormvariate(log(self.median), self.sigma))


# Each kind's share of all commands, and its seconds on one core.
COMMANDS = {
    "shell": (0.48, Spread(0.06, 2.3)),
    "script": (0.22, Spread(0.6, 2.2)),
    "edit": (0.18, Spread(0.016, 0.9)),
    "read": (0.06, Spread(0.016, 0.7)),
    "test": (0.045, Spread(0.7, 1.7)),
    "build": (0.015, Spread(1.2, 2.0)),
}
TURNS = Spread(19, 0.55)
THINKING = Spread(3.8, 0.7)
VERIFYING = Spread(38, 1.05)
# Some tasks are heavier than others throughout.
HEAVINESS = Spread(1, 0.5)
LONGEST_ACTION = 900.0
VERIFIER_CPUS = (1, 2, 4, 8, 16, 32)


def generate_workload(trajectories: int, seed: int, serial: float = 0.05) -> list[Script]:
    rng = Random(seed)
    return [Script(id=f"t{index}", steps=_turns(rng, serial)) for index in range(trajectories)]


def _turns(rng: Random, serial: float) -> tuple[Turn, ...]:
    heaviness = HEAVINESS.draw(rng, 5)
    shares = [share for share, _ in COMMANDS.values()]
    turns = []
    for kind in rng.choices(list(COMMANDS), shares, k=round(TURNS.draw(rng, 100))):
        work = COMMANDS[kind][1].draw(rng, LONGEST_ACTION / heaviness) * heaviness
        think = THINKING.draw(rng, 150)
        turns.append(Turn(think=round(think, 3), work=round(max(work, 0.001), 3), kind=kind))
    work = round(VERIFYING.draw(rng, LONGEST_ACTION), 3)
    verifier = Turn(
        think=1.0, work=work, kind="verify", cpus=VERIFIER_CPUS, serial=serial, final=True
    )
    return (*turns, verifier)
