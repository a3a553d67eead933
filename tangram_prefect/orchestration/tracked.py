"""Tracked actions: Prefect's engine runs a copy of the task whose function takes the grant.

With the grant inside the engine, neither a retry delay nor a cache hit holds one.
"""

import copy
import inspect
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from prefect import Task
from prefect.cache_policies import DEFAULT, NO_CACHE
from prefect.results import should_persist_result

from ..errors import RefusedError
from ..loops import in_thread
from .body import Body

TAG_PREFIX = "tangram:"


def engine_task(task: Task[..., Any], function: Callable[..., Any]) -> Task[..., Any]:
    """A copy of the task that runs `function`, whose signature must be the task's."""
    twin: Task[..., Any] = copy.copy(task)
    twin.fn = function
    # The body keeps the time, from its grant on; the engine would count the queue too.
    twin.timeout_seconds = None
    # Any tag costs a call to the server for each run.
    twin.tags = {tag for tag in task.tags if not tag.startswith(TAG_PREFIX)}
    if task.cache_policy is DEFAULT and not task.persist_result and not should_persist_result():
        # It would hash every argument for a key under which nothing is ever stored.
        twin.cache_policy = NO_CACHE
    if task.retries:
        twin.retry_condition_fn = partial(_worth_retrying, task.retry_condition_fn)
    return twin


def for_direct_call(task: Task[..., Any], body: Body) -> Task[..., Any]:
    """For the engine on the caller's own thread or loop."""

    async def awaited(*args: Any, **kwargs: Any) -> Any:
        return await body.run(args, kwargs)

    def blocking(*args: Any, **kwargs: Any) -> Any:
        return body.run_blocking(args, kwargs)

    return engine_task(task, wraps(task.fn)(awaited if body.is_async else blocking))


def for_async_engine(task: Task[..., Any], function: Callable[..., Any]) -> Task[..., Any]:
    """For the async engine, even if the task is sync, so that it waits without a thread.

    `isasync` stays as it was: Prefect's own helpers read it to choose their sync or async form.
    """
    twin = engine_task(task, wraps(task.fn)(function))
    twin.on_running_hooks = list(map(_off_loop, task.on_running_hooks))
    twin.on_completion_hooks = list(map(_off_loop, task.on_completion_hooks))
    twin.on_failure_hooks = list(map(_off_loop, task.on_failure_hooks))
    return twin


def _off_loop(hook: Any) -> Any:
    """A sync hook may block, and the loop runs every other action of the flow."""
    if inspect.iscoroutinefunction(hook):
        return hook

    @wraps(hook)
    async def on_thread(*args: Any) -> None:
        if inspect.isawaitable(result := await in_thread(hook, *args)):
            await result

    return on_thread


def _worth_retrying(condition: Any, task: Any, task_run: Any, state: Any) -> Any:
    if isinstance(state.data, RefusedError):
        return False
    return condition(task, task_run, state) if condition else True
