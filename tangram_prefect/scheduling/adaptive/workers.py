"""How many workers a job starts. That is fixed for its life, and caps what it can borrow."""

from ..resources import allowed_widths
from .job import Job

# Workers beyond the cores at hand cost memory and start-up time, and pay only if cores come free.
# So there are at most this many to a core, and fewer where the backlog makes loans unlikely.
WORKERS_PER_CORE = 16
WORKERS_PER_CORE_IN_BACKLOG = 4
BACKLOG_PER_CORE = 2
SECONDS_WORTH_A_LOAN = 1.0
# Doubling the workers must make it this much faster.
GAIN_WORTH_DOUBLING = 1.2
# A declared limit to the speed-up is put to the test once in this many runs, until measured.
RUNS_PER_TRIAL = 4


def choose_workers(
    job: Job, idle: int, waiting: int, capacity: int, expected_work: float
) -> tuple[int, str | None]:
    """The count and the reason for it. `idle` is the cores that nobody has or waits for."""
    if job.elastic is None:
        return job.need, None
    at_hand = allowed_widths(job.elastic, job.need + idle)
    workers, reason = at_hand[-1], "idle_cores" if len(at_hand) > 1 else "pool_full"
    profile = job.profile
    trusted = job.elastic.speedup and not profile.wide_runs and (profile.runs + 1) % RUNS_PER_TRIAL
    if trusted and (fastest := max(at_hand, key=job.speed_on)) < workers:
        return fastest, "no_faster_wider"
    if job.request.in_process or expected_work < SECONDS_WORTH_A_LOAN:
        return workers, reason
    backlog = waiting > BACKLOG_PER_CORE * capacity
    most = job.need * (WORKERS_PER_CORE_IN_BACKLOG if backlog else WORKERS_PER_CORE)
    for width in reversed(allowed_widths(job.elastic, min(most, capacity))):
        if width <= workers:
            break
        if job.speed_on(width) >= GAIN_WORTH_DOUBLING * job.speed_on(max(job.need, width // 2)):
            return width, "room_for_loans"
    return workers, reason
