from prefect import flow, get_client
from prefect.client.schemas.filters import FlowRunFilter, LogFilter

from tangram_prefect import Pool, TangramTaskRunner


def in_flow(max_workers=None, **pool):
    """Runs the decorated function at once, as a flow, and leaves its result in its name."""
    return lambda body: flow(task_runner=TangramTaskRunner(Pool(**pool), max_workers))(body)()


def task_runs(flow_run_id):
    with get_client(sync_client=True) as client:
        return client.read_task_runs(flow_run_filter=FlowRunFilter(id={"any_": [flow_run_id]}))


def logs(flow_run_id):
    with get_client(sync_client=True) as client:
        return client.read_logs(LogFilter(flow_run_id={"any_": [flow_run_id]}))
