"""An action's function, and one attempt at running it under a grant."""

import logging
from collections.abc import Callable, Coroutine, Mapping
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial
from typing import Any

from prefect.context import FlowRunContext, TaskRunContext
from prefect.logging import get_run_logger

from ..loops import block_on
from ..managers.worker_wire import Call, LogLine
from ..pool.declared import ActionSpec
from ..pool.in_process import check_may_block, run_async, run_blocking, run_on_thread
from ..pool.in_worker import pack_call, send_call, unpack_result
from .worker_logs import RUN_LOGGERS, SURROUND, RunFacts

Args = tuple[Any, ...]
Kwargs = Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class Body:
    function: Callable[..., Any]
    spec: ActionSpec
    is_async: bool
    in_worker: bool

    def run(
        self,
        args: Args,
        kwargs: Kwargs,
        age: float = 0.0,
        on_grant: Callable[[], None] | None = None,
    ) -> Coroutine[Any, Any, Any]:
        """Queue without a thread, run, and give the grant back."""
        if self.in_worker:
            return self._run_in_worker(args, kwargs, age)
        run = run_async if self.is_async else run_on_thread
        return run(self.spec, partial(self.function, *args, **kwargs), age, on_grant)

    def run_blocking(self, args: Args, kwargs: Kwargs) -> Any:
        if not self.in_worker:
            return run_blocking(self.spec, partial(self.function, *args, **kwargs))
        check_may_block(self.spec)
        result = block_on(send_call(self.spec, self._pack(args, kwargs), _log_forwarder()))
        return unpack_result(self.spec, result)

    async def _run_in_worker(self, args: Args, kwargs: Kwargs, age: float) -> Any:
        result = await send_call(self.spec, self._pack(args, kwargs), _log_forwarder(), age)
        return unpack_result(self.spec, result)

    def _pack(self, args: Args, kwargs: Kwargs) -> Call:
        facts = self._run_facts()
        return pack_call(self.spec, self.function, args, kwargs, facts and (SURROUND, facts))

    def _run_facts(self) -> RunFacts | None:
        task, flow = TaskRunContext.get(), FlowRunContext.get()
        if not (context := task or flow):
            return None
        names = getattr(getattr(self.function, "__code__", None), "co_names", ())
        return RunFacts(
            name=task.task_run.name if task else self.spec.name,
            task_run_id=task.task_run.id if task else None,
            flow_run_id=flow.flow_run.id if flow and flow.flow_run else None,
            run_count=task.task_run.run_count if task else 1,
            api_url=str(context.client.api_url),
            log_prints=context.log_prints,
            imports_prefect=any(name.partition(".")[0] == "prefect" for name in names),
        )


def _log_forwarder() -> Callable[[LogLine], None]:
    context = copy_context()
    return lambda line: context.run(_log, line)


def _log(line: LogLine) -> None:
    if line.logger in RUN_LOGGERS and (TaskRunContext.get() or FlowRunContext.get()):
        get_run_logger().log(line.level, "%s", line.message)
    else:
        logging.getLogger(line.logger).log(line.level, "%s", line.message)
