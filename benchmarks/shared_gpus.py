"""Ten bursty services on a few GPUs, simulated around the live schedulers.

docs/gpus.md states the assumptions, which are the constants below.
"""

import heapq
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import count
from math import ceil
from random import Random
from statistics import fmean

from tangram_prefect.scheduling import events
from tangram_prefect.scheduling.catalog import make_scheduler
from tangram_prefect.scheduling.residency import Residency
from tangram_prefect.scheduling.resources import Elastic, Needs, NodeSpec, ServiceSpec

from .harness import report

SERVICES = tuple(f"s{n}" for n in range(10))
DEDICATED_GPUS = 4
SERVICES_PER_DEVICE = 3
RESTORE_SECONDS = 0.3
RELOAD_SECONDS = 6.0
SECONDS_PER_BATCH, SECONDS_PER_ITEM = 0.02, 0.07
ITEMS_PER_REQUEST, MAX_BATCH = 8, 32
# A burst is this many requests within a second or so.
BURST = (4, 16)
SECONDS_BETWEEN_BURSTS = 45.0

Arrival = tuple[float, str]


def arrivals(seed: int, seconds: float) -> list[Arrival]:
    rng, found = Random(seed), []
    for service in SERVICES:
        now = 0.0
        while (now := now + rng.expovariate(1 / SECONDS_BETWEEN_BURSTS)) < seconds:
            found += [(now + rng.random(), service) for _ in range(rng.randint(*BURST))]
    return sorted(found)


@dataclass(frozen=True)
class System:
    scheduler: str
    gpus: int
    # How many services a device keeps between actions.
    kept: int = SERVICES_PER_DEVICE
    restore_seconds: float = RESTORE_SECONDS


class GpuSimulation:
    def __init__(self, system: System) -> None:
        self.system, self.now = system, 0.0
        # For each request: its ACT, its wait for a restore, and its execution.
        self.results: list[tuple[float, float, float]] = []
        self.restores, self.busy_seconds = 0, 0.0
        devices, room = tuple(range(system.gpus)), max(1, system.kept)
        services = dict.fromkeys(SERVICES, ServiceSpec(1, system.restore_seconds, MAX_BATCH))
        node = NodeSpec("node", ((0,),), 1, devices, (room,) * len(devices), services)
        self._scheduler = make_scheduler(system.scheduler, [node], {})
        self._resident: list[Residency] = []
        for _ in devices:
            Residency(room, self._resident)
        self._ready_at: defaultdict[tuple[int, str], float] = defaultdict(float)
        self._copying_until = [0.0] * len(devices)
        self._running: dict[int, str] = {}
        self._submitted: dict[str, float] = {}
        self._agenda: list[tuple[float, int, Callable[[], None]]] = []
        self._serials = count()

    def run(self, requests: list[Arrival]) -> "GpuSimulation":
        # The paper's scheduler is given the true profile.
        speedup = {
            n: _seconds(ITEMS_PER_REQUEST, 1) / _seconds(ITEMS_PER_REQUEST, n) for n in (2, 4, 8)
        }
        gpus = Elastic(1, 8, speedup, _seconds(ITEMS_PER_REQUEST, 1))
        for index, (moment, service) in enumerate(requests):
            needs = Needs(gpus=gpus, service=service)
            request = events.Request(
                str(index), service, needs, events.Origin(), items=ITEMS_PER_REQUEST
            )
            self._submitted[request.id] = moment
            self._at(moment, partial(self._feed, events.Submitted(request)))
        while self._agenda:
            self.now, _, happen = heapq.heappop(self._agenda)
            happen()
        assert len(self.results) == len(requests)
        return self

    def _at(self, moment: float, happen: Callable[[], None]) -> None:
        heapq.heappush(self._agenda, (moment, next(self._serials), happen))

    def _feed(self, event: events.Event) -> None:
        decisions, batches = self._scheduler.handle(event, self.now), defaultdict(list)
        for start in (each for each in decisions if isinstance(each, events.Start)):
            batches[start.grant.service, start.grant.devices].append(start.id)
        for (service, devices), members in batches.items():
            self._start(service, devices, members)
        for decision in decisions:
            if isinstance(decision, events.Prefetch):
                self._restore(decision.device, decision.service)
            elif isinstance(decision, events.WakeAt):
                self._at(decision.time, partial(self._feed, events.Woke()))

    def _restore(self, device: int, service: str) -> float:
        if service not in self._resident[device]:
            self.restores += 1
            done = max(self.now, self._copying_until[device]) + self.system.restore_seconds
            self._copying_until[device] = self._ready_at[device, service] = done
        self._resident[device].use(service, 1, spared=[self._running.get(device)])
        return max(self.now, self._ready_at[device, service])

    def _start(self, service: str, devices: tuple[int, ...], members: list[str]) -> None:
        assert not any(device in self._running for device in devices)
        self._running |= dict.fromkeys(devices, service)
        began = max(self._restore(device, service) for device in devices)
        seconds = _seconds(len(members) * ITEMS_PER_REQUEST, len(devices))
        self.busy_seconds += seconds * len(devices)
        for member in members:
            act = began + seconds - self._submitted[member]
            self.results.append((act, began - self.now, seconds))
            self._at(began, partial(self._feed, events.Began(member)))
        self._at(began + seconds, partial(self._finish, devices, members))

    def _finish(self, devices: tuple[int, ...], members: list[str]) -> None:
        for device in devices:
            if not self.system.kept:
                self._resident[device].sizes.clear()
            self._feed(events.DeviceSettled("node", device, tuple(self._resident[device].sizes)))
        for device in devices:
            del self._running[device]
        for member in members:
            self._feed(events.Ended(member))


def _seconds(items: int, gpus: int) -> float:
    return SECONDS_PER_BATCH + SECONDS_PER_ITEM * ceil(items / gpus)


def dedicated(requests: list[Arrival], scheduler: str) -> list[GpuSimulation]:
    """Each service is always resident on GPUs of its own."""
    system = System(scheduler, DEDICATED_GPUS, restore_seconds=0.0)
    return [GpuSimulation(system).run([r for r in requests if r[1] == each]) for each in SERVICES]


def figures(*runs: GpuSimulation) -> tuple[float, float]:
    """The mean ACT, and the time spent waiting for restores as a share of execution."""
    acts, waits, executions = zip(*(each for run in runs for each in run.results), strict=True)
    return fmean(acts), sum(waits) / sum(executions)


if __name__ == "__main__":
    requests = arrivals(seed=1, seconds=3600)
    for scheduler in ("adaptive", "paper", "fixed-1", "fixed-4"):
        runs = dedicated(requests, scheduler)
        busy = sum(run.busy_seconds for run in runs) / (3600 * DEDICATED_GPUS * len(SERVICES))
        report(
            f"40 dedicated GPUs, {scheduler}", f"ACT {figures(*runs)[0]:.2f} s", f"{busy:.1%} busy"
        )
    for gpus in (8, 10):
        systems = {
            "adaptive": System("adaptive", gpus),
            "the paper's plain LRU": System("paper", gpus, kept=1),
            "reload on demand": System("paper", gpus, kept=0, restore_seconds=RELOAD_SECONDS),
        }
        for title, system in systems.items():
            act, overhead = figures(run := GpuSimulation(system).run(requests))
            copying = run.restores * system.restore_seconds / run.busy_seconds
            report(
                f"{gpus} shared GPUs, {title}",
                f"ACT {act:.2f} s",
                f"waits for restores {overhead:.1%} of execution; all copying {copying:.0%}",
            )
