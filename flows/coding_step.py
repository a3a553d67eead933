"""One rollout step on coding tasks: a group of trajectories for each, every one in a sandbox."""

import asyncio
from typing import Any

from prefect import flow, get_run_logger

from tangram_prefect import TangramTaskRunner, load_tasks, publish_summary, rl_step, run_step


@flow(name="coding-step", task_runner=TangramTaskRunner())
async def coding_step(
    tasks: str = "sample",
    agent: str = "oracle",
    model: str | None = None,
    group_size: int = 4,
    limit: int | None = None,
    backend: str = "auto",
    image: str | None = None,
    job: str = "coding",
    step: int = 0,
    out: str = "runs/coding",
) -> dict[str, Any]:
    """Roll out, verify, and write trajectories with their rewards to `out`."""
    logger = get_run_logger()
    with rl_step(step, job=job):
        rollout = run_step(
            load_tasks(tasks, limit),
            agent=agent,
            model=model,
            group_size=group_size,
            sandbox={"backend": backend, "image": image},
            out=out,
        )
        async for group in rollout:
            logger.info("%s: rewards %s", group.task, group.rewards)
    publish_summary(rollout.summary)
    return rollout.summary.to_dict()


if __name__ == "__main__":
    asyncio.run(coding_step())
