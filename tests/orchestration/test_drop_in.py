"""The runner does what Prefect's own does."""

import asyncio
import os
import threading
import time

import cloudpickle
import pytest
from prefect import allow_failure, flow, get_run_logger, runtime, tags, task, unmapped
from prefect.artifacts import create_markdown_artifact
from prefect.futures import as_completed, wait

from tangram_prefect import ConfigError, Pool, TangramTaskRunner, action, current_grant

from ..support.observe import eventually, peak
from .helpers import in_flow, logs, task_runs


@pytest.fixture(params=["async", "worker", "thread"])
def add(request, track):
    async def add_async(a, b=0):
        return a + b

    def add(a, b=0):
        return a + b

    options = {"cpu": 1, "track": track, "in_process": request.param == "thread", "name": "add"}
    return action(**options)(add_async if request.param == "async" else add)


def test_submit_map_and_futures_as_arguments(add, rows):
    @in_flow(cpus=1)
    def results():
        first = add.submit(1, b=2)
        mapped = add.map([first, 10], unmapped(100))
        total = task(lambda numbers: sum(numbers)).submit(mapped)
        return runtime.flow_run.id, add.submit(total, wait_for=[first]).result(), mapped.result()

    assert results[1:] == (213, [103, 110])
    assert [(row["run_id"], row["status"]) for row in rows()] == [(results[0], "completed")] * 4
    assert peak(rows()) == 1


def test_a_failed_upstream_leaves_an_action_not_ready(add, rows):
    @in_flow()
    def states():
        failed = add.submit(1, "x")
        blocked, tolerant = add.submit(failed), add.submit(1, wait_for=[allow_failure(failed)])
        wait([blocked, tolerant])
        with pytest.raises(TypeError):
            failed.result()
        assert isinstance(failed.result(raise_on_failure=False), TypeError)
        return [future.state.name for future in (failed, blocked, tolerant)]

    assert states == ["Failed", "NotReady", "Completed"]
    assert len(rows()) == 2


async def test_futures_can_be_awaited_and_direct_calls_are_scheduled(track, rows):
    @action(cpu=1, track=track)
    async def cpus(extra=0):
        return current_grant().cpus + extra

    @flow(task_runner=TangramTaskRunner(Pool(cpus=1)))
    async def run():
        plain = await task(lambda: 7).submit()
        state = await cpus(return_state=True)
        return plain, await cpus(cpus.submit()), await asyncio.gather(*cpus.map([1, 2])), state.name

    assert await run() == (7, 2, [2, 3], "Completed")
    assert len(rows()) == 5


def test_as_completed_yields_in_the_order_of_completion(track):
    gates = [threading.Event() for _ in range(3)]

    @action(track=track)
    def after(number):
        gates[number].wait()
        return number

    @in_flow()
    def order():
        seen, futures = [], after.map(range(3))
        assert not wait(futures, timeout=0.05).done
        gates[2].set()
        for future in as_completed(futures):
            seen.append(future.result())
            gates[seen[-1] - 1].set()
        return seen

    assert order == [2, 1, 0]


def test_only_tracked_actions_are_task_runs():
    @in_flow()
    def run_id():
        action(name="light", track=False)(lambda: 1).submit().wait()
        action(name="tracked", cpu=1)(lambda: 1).submit().wait()
        return runtime.flow_run.id

    runs = eventually(lambda: [run for run in task_runs(run_id) if run.state_name == "Completed"])
    assert [(run.name.split("-")[0], run.tags) for run in runs] == [("tracked", [])]


def test_hooks_and_prefects_sync_helpers_work_in_a_submitted_sync_action():
    seen = []

    @action(on_completion=[lambda *_: seen.append(create_markdown_artifact("from a hook"))])
    def publish():
        seen.append(create_markdown_artifact("from a body"))

    broken = action(on_failure=[lambda task, run, state: seen.append(state.name)])(lambda: 1 / 0)

    @in_flow()
    def _():
        publish.submit().wait()
        broken.submit().wait()

    assert [type(each).__name__ for each in seen[:2]] == ["UUID", "UUID"] and seen[2] == "Failed"


def test_a_workers_logs_and_prints_reach_its_task_run():
    @action(cpu=1, log_prints=True)
    def talk():
        get_run_logger().warning("100%% from %s", "a worker")
        print("printed", 1)
        return runtime.task_run.id

    @in_flow()
    def ids():
        return runtime.flow_run.id, talk.submit().result(), talk()

    def lines():
        return {(str(log.task_run_id), log.level, log.message) for log in logs(ids[0])}

    expected = {
        (run, *line) for run in ids[1:] for line in [(30, "100% from a worker"), (20, "printed 1")]
    }
    eventually(lambda: expected <= lines())


def test_plain_tasks_obey_max_workers_and_take_no_grant(rows):
    threads = set()

    @task
    def note(_):
        threads.add(threading.get_ident())
        time.sleep(0.02)

    in_flow(max_workers=2)(lambda: note.map(range(8)).result())
    assert 1 <= len(threads) <= 2 and rows() == []


def test_tags_give_a_submitted_task_a_vector_and_it_stays_in_process(rows):
    @task(tags=["tangram:cpu=1-4", "tangram:memory=1MiB", "tangram:api=llm:80"])
    def tagged():
        return os.getpid(), current_grant().cpus

    @in_flow(cpus=1, apis={"llm": {"rate": "100/s"}})
    def seen():
        with tags("tangram:cpu=1"):
            task(lambda: None).submit().wait()
        with pytest.raises(ConfigError, match="tag 'tangram:cpu=lots'"):
            tagged.with_options(tags=["tangram:cpu=lots"]).submit()
        return tagged.submit().result()

    assert seen == (os.getpid(), 1)
    assert [(r["cpus"], r["memory_bytes"], r["apis"]) for r in rows()] == [
        (1, 0, {}),
        (1, 2**20, {"llm": 80}),
    ]


def test_subflows_share_their_parents_capacity(track, rows):
    nap = action(cpu=1, track=track, in_process=True)(lambda _: time.sleep(0.05))
    plain = flow(lambda: nap.map(range(3)).result(), name="plain")
    ours = plain.with_options(task_runner=TangramTaskRunner())

    @in_flow(cpus=1)
    def _():
        futures = nap.map(range(12))
        plain(), ours(), futures.wait()

    assert (len(rows()), peak(rows())) == (18, 1)
    assert len({row["run_id"] for row in rows()}) == 3


def test_with_options_keeps_the_vector_and_can_change_it(rows):
    original = action(cpu=1, memory="1MiB")(lambda: current_grant().memory_bytes)
    renamed, larger = original.with_options(name="renamed"), original.with_options(memory="2MiB")
    assert in_flow()(lambda: (renamed.submit().result(), larger())) == (2**20, 2**21)
    assert rows()[0]["name"] == "renamed"


def test_runners_compare_and_pickle_by_their_settings():
    runner = TangramTaskRunner(Pool(cpus=1), max_workers=3)
    assert runner == runner.duplicate() != TangramTaskRunner()
    assert hash(runner) == hash(runner.duplicate())
    with runner.duplicate() as started:
        assert cloudpickle.loads(cloudpickle.dumps(started))._pool.cpus == 1


def test_only_the_body_goes_to_a_worker_so_the_flow_may_hold_a_lock():
    lock = threading.Lock()

    @in_flow()
    def result():
        with lock:
            return action(cpu=1)(lambda: 1).submit().result()

    assert result == 1
