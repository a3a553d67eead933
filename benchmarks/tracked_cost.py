"""Client CPU for a tracked no-op action, against a task on Prefect's `ThreadPoolTaskRunner`.

Both run with Prefect's default settings against a new server, and the figure includes sending
their events and logs.
"""

import time

from .harness import measure, medians, report

COUNT = 2000


def cpu_per_task(runner: str) -> float:
    from prefect import flow, task
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker
    from prefect.task_runners import ThreadPoolTaskRunner

    from tangram_prefect import TangramTaskRunner, action

    is_ours = runner == "ours"

    def nothing(number: int) -> int:
        return number

    work = action(cpu=1, in_process=True)(nothing) if is_ours else task(nothing)

    @flow(task_runner=TangramTaskRunner() if is_ours else ThreadPoolTaskRunner())
    def run() -> float:
        work.map(range(4)).result()
        start = time.process_time()
        assert work.map(range(COUNT)).result() == list(range(COUNT))
        EventsWorker.drain_all()
        APILogWorker.drain_all()
        return (time.process_time() - start) / COUNT

    return run()


if __name__ == "__main__":
    peer, own = medians(
        3,
        lambda: measure(cpu_per_task, "threads", server=True),
        lambda: measure(cpu_per_task, "ours", server=True),
    )
    report(
        "CPU per tracked no-op action",
        f"{own * 1e3:.1f} ms; ThreadPoolTaskRunner {peer * 1e3:.1f} ms",
        f"{own / peer:.2f}x (target 0.7x at most)",
    )
