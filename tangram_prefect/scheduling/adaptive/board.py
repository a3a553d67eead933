"""One node's cores: whose turn it is, and who must make way."""

import heapq
from collections import OrderedDict
from collections.abc import Callable
from itertools import count
from math import inf

from ..cores import CoreMap
from ..events import Decision, Start
from ..profiles import FIRST_SLICE
from .headroom import Headroom
from .job import Job, Tier
from .ranking import Ranking
from .seating import Seating, announce
from .waitlist import Waitlist
from .workers import choose_workers

# Whoever has waited longest, and this long, gets a turn whatever its rank. Such turns are spaced
# so as to take this share of one core.
PATIENCE_SECONDS = 2.0
PITY_SHARE = 0.1


class Board:
    def __init__(self, cores: CoreMap, ranking: Ranking, max_wait: float | None) -> None:
        self.waiting = Waitlist()
        self.headroom = Headroom(cores.free, ranking.headroom)
        # The cores of jobs that are about to be admitted.
        self.promised = 0
        self._seating = Seating(cores, ranking)
        self._ranking = ranking
        self._max_wait = max_wait
        self._serials = count()
        self._timers: list[tuple[float, int, Job]] = []
        self._not_yet_overdue: OrderedDict[Job, None] = OrderedDict()
        self._pitied: Job | None = None
        self._next_pity = -inf
        # The minimums of all started jobs that are firm or functions, which no newcomer of either
        # sort may count on. It bounds the worker processes too.
        self._committed: dict[Job, int] = {}
        self._committed_cores = 0

    @property
    def load(self) -> float:
        seating = self._seating
        busy = seating.capacity - seating.cores.free - seating.lender.lent
        return (busy + len(self.waiting)) / seating.capacity

    def obtainable(self) -> int:
        """The cores that a job could have by suspending commands."""
        just_started = (job for job in self._seating.changed if job.unannounced)
        starting = sum(job.need for job in just_started if job not in self._committed)
        return max(0, self._seating.capacity - self._committed_cores - starting)

    def add(self, job: Job, now: float) -> None:
        if not (job.firm or job.is_function):
            self._favour(job, Tier.FIRST_SLICE, FIRST_SLICE, now)
        self._wait(job, now)

    def remove(self, job: Job, now: float) -> None:
        self._stop_waiting(job, now)
        self._committed_cores -= self._committed.pop(job, 0)
        if job.own:
            guests = [guest for guest, host in self._seating.guests.items() if host is job]
            for guest in guests:
                self._suspend(guest, "host_ended", now)
            self._seating.unseat(job, "ended")
        self._seating.changed.pop(job, None)
        job.catch_up(now)

    def rerank(self) -> None:
        for job in (*self.waiting, *self._seating.yielding):
            job.rank = self._ranking.rank(job)
        self.waiting.reorder()

    def keep_time(self, now: float) -> None:
        """Rank anew the jobs that have run or waited long enough for that to change."""
        while self._timers and self._timers[0][0] <= now:
            due, _, job = heapq.heappop(self._timers)
            if due == job.due:
                self._follow(job, now)
        if self.waiting:
            self._favour_longest_waits(now)

    def next_due(self, others_wait: bool) -> float:
        """When the order may next change by itself. With nobody waiting, that does not matter."""
        if not (self.waiting or self._seating.guests or others_wait):
            return inf
        while self._timers and self._timers[0][0] != self._timers[0][2].due:
            heapq.heappop(self._timers)
        running = self._timers[0][0] if self._timers else inf
        return min(running, self._pity_due(), self._overdue_at())

    def fill(self, held_back: bool, start: Callable[[Job], Start], now: float) -> Job | None:
        """Seat waiting jobs, best first.

        Stops at one whose turn it is but which needs more than cores, and gives it up. While
        `held_back`, only what could be suspended again is started.
        """
        for guest in list(self._seating.guests):
            self._rehouse(guest, now)
        while turn := self._next_turn(held_back):
            job, victims = turn
            self._stop_waiting(job, now)
            if job.needs_more and not job.workers:
                return job
            if not job.workers:
                job.unannounced = start(job)
            self._seat(job, victims, now)
        return None

    def admit(self, job: Job, start: Start, now: float) -> None:
        """Seat a job that has had its turn, and now has all else that it needs."""
        self.promised -= job.need
        victims = self._seating.victims_for(job.need, None)
        assert victims is not None
        job.unannounced, job.favour = start, None
        job.rank = self._ranking.rank(job)
        self._seat(job, victims, now)

    def conclude(self, now: float) -> list[Decision]:
        """Lend what is left, and return the event's changes to running jobs."""
        self._seating.lender.lend()
        changes = []
        for job, reason in self._seating.changed.items():
            self._follow(job, now)
            if change := announce(job, reason):
                changes.append(change)
        self._seating.changed.clear()
        return changes

    def _next_turn(self, held_back: bool) -> tuple[Job, list[Job] | None] | None:
        """The best job that can run and whom it displaces; None for those means sharing a core."""
        for job in self.waiting.heads() if self.waiting else ():
            commits = not job.workers and (job.firm or job.is_function)
            if not (commits and (held_back or not self._may_commit(job))):
                victims = self._seating.victims_for(job.need, job.rank)
                if victims is not None or self._may_be_guest(job):
                    return job, victims
            # Whatever overtakes it must be something that it can displace.
            held_back = True
        return None

    def _may_commit(self, job: Job) -> bool:
        seating = self._seating
        if job.is_function and self._committed_cores + job.need > seating.capacity:
            return False
        if not job.firm or job.favour or not seating.firm_cores:
            return True
        return seating.firm_cores + job.need <= seating.capacity - self.headroom.cores

    def _may_be_guest(self, job: Job) -> bool:
        is_new_command = job.favour and not (job.level or job.firm or job.is_function)
        return bool(is_new_command and job.need == 1 and self._seating.spare_half())

    def _seat(self, job: Job, victims: list[Job] | None, now: float) -> None:
        seating = self._seating
        for victim in victims or ():
            self._suspend(victim, "first_slice" if job.favour else "outranked", now)
        idle = 0 if self.waiting else max(0, seating.cores.free - self.promised - job.need)
        if start := job.unannounced:
            expected = self._ranking.expected_work(job)
            idle = max(0, idle - self.headroom.cores) if job.request.in_process else idle
            workers, reason = choose_workers(
                job, idle, len(self.waiting), seating.capacity, expected
            )
            start.grant.cpus = job.workers = workers
            start.reason = reason or start.reason
        if victims is None:
            half = seating.spare_half()
            assert half is not None
            seating.seat_as_guest(job, *half)
        else:
            seating.seat(job, min(idle, job.workers - job.need), "its_turn")
        if start and (job.firm or job.is_function):
            self._committed[job] = len(job.own)
            self._committed_cores += len(job.own)

    def _suspend(self, job: Job, reason: str, now: float) -> None:
        self._seating.unseat(job, reason)
        job.catch_up(now)
        self._wait(job, now)

    def _rehouse(self, guest: Job, now: float) -> None:
        """A guest leaves when its first slice is over, or a whole core can be had."""
        if guest.level or self._seating.firm_cores < self._seating.capacity:
            self._suspend(guest, "first_slice_over", now)

    def _wait(self, job: Job, now: float) -> None:
        job.waiting_since, job.rank = now, self._ranking.rank(job)
        self.waiting.put(job)
        if self._max_wait is not None:
            self._not_yet_overdue[job] = None

    def _stop_waiting(self, job: Job, now: float) -> None:
        self.waiting.discard(job)
        self._not_yet_overdue.pop(job, None)
        if job is self._pitied:
            turn = self._ranking.expected_work(job) if job.firm else 0.0
            self._pitied, self._next_pity = None, now + max(turn, FIRST_SLICE) / PITY_SHARE

    def _follow(self, job: Job, now: float) -> None:
        mark = job.next_mark
        job.catch_up(now)
        if job.due < inf:
            heapq.heappush(self._timers, (job.due, next(self._serials), job))
            if job.next_mark != mark:
                job.rank = self._ranking.rank(job)

    def _favour(self, job: Job, tier: Tier, work: float, now: float) -> None:
        if not (job.favour and job.favour[0] <= tier):
            job.rank = job.favour = tier, now, next(self._serials)
            job.favoured_until = job.work + work
            if job in self.waiting:
                self.waiting.put(job)

    def _favour_longest_waits(self, now: float) -> None:
        while self._max_wait is not None and self._overdue_at() <= now:
            job, _ = self._not_yet_overdue.popitem(last=False)
            self._favour(job, Tier.OVERDUE, max(FIRST_SLICE, self._max_wait / 4), now)
        if self._pity_due() <= now:
            job = self._pitied = next(iter(self.waiting))
            self._favour(job, Tier.FIRST_SLICE, FIRST_SLICE, now)

    def _overdue_at(self) -> float:
        if self._max_wait is None or not self._not_yet_overdue:
            return inf
        return next(iter(self._not_yet_overdue)).waiting_since + self._max_wait

    def _pity_due(self) -> float:
        if self._pitied or not self.waiting:
            return inf
        return max(self._next_pity, next(iter(self.waiting)).waiting_since + PATIENCE_SECONDS)
