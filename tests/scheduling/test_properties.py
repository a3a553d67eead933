from itertools import product
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tangram_prefect.scheduling.allocation import AllocationTable
from tangram_prefect.scheduling.cores import CoreMap
from tangram_prefect.scheduling.events import Client
from tangram_prefect.scheduling.quotas import ApiLimit, Rate
from tangram_prefect.scheduling.resources import Elastic

from .bench import Bench, node

SCHEDULERS = ["adaptive", "paper", "fixed-1", "fixed-3", "share-2", "reserve-2"]
APIS = {"x": ApiLimit(concurrency=2), "y": ApiLimit(concurrency=3, rates=(Rate(4, 1.0),))}

options = st.dictionaries(st.integers(1, 6), st.integers(1, 99), min_size=1, max_size=4).map(
    lambda durations: sorted(durations.items())
)
elastic = st.builds(
    lambda low, more: Elastic(low, low + more), st.integers(1, 2), st.integers(0, 6)
)
POOLS = [[node(gpus=2)], [node(4, gpus=3), node(2, memory=60, name="b")]]
MOVES = ["action", "action", "child", "sandbox", "inside", "end", "end", "wait"]


def random_vector(rng):
    elastic = Elastic(low := rng.randint(1, 2), low + rng.randint(0, 6))
    if rng.random() < 0.15:
        return {"gpus": elastic, "cpu": rng.randint(0, 1)}
    choices = {
        "cpu": [1, 1, 2, 4, 5, elastic, elastic],
        "gpus": [0, 1, 2],
        "memory": [10, 40, 70, 101],
        "apis": [(("x", 1),), (("y", 3),), (("x", 1), ("y", 1))],
    }
    vector = {name: rng.choice(values) for name, values in choices.items() if rng.random() < 0.4}
    return vector | rng.choice([{}, {}, {"in_process": True}, {"verifier": True}])


def random_command(rng):
    bumpy = Elastic(1, 4, speedup={2: 0.9, 3: 2.5, 4: 2.6})
    return {
        "cpu": rng.choice([1, 1, 1, 2, 4, Elastic(1, 4), Elastic(2, 8, counts=(2, 8)), bumpy]),
        "name": rng.choice("abc"),
        "sandbox": rng.choice("abcdefgh"),
        "verifier": rng.random() < 0.3,
    }


@settings(max_examples=300)
@given(st.lists(options, min_size=1, max_size=4), st.integers(0, 10))
def test_the_dp_equals_brute_force_on_every_prefix(actions, spare):
    units = spare + sum(each[0][0] for each in actions)
    table = AllocationTable(actions, units)
    for count in range(1, len(actions) + 1):
        plans = [plan for plan in product(*actions[:count]) if sum(w for w, _ in plan) <= units]
        widths = table.widths(count)
        assert sum(widths) <= units
        total = sum(dict(each)[width] for each, width in zip(actions, widths, strict=False))
        assert total == min(sum(seconds for _, seconds in plan) for plan in plans)


@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_nothing_is_granted_twice_and_every_request_resolves(scheduler):
    # Drawing sequences this long through Hypothesis takes a hundred times as long as running them.
    for seed in range(200):
        run_random_events(scheduler, seed)


@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_that_holds_among_clients_while_nodes_come_and_go(scheduler):
    for seed in range(80):
        run_random_events(scheduler, seed, served=True)


def stir_membership(bench, rng):
    """Node a stays, as commands name it."""
    if rng.random() < 0.1:
        bench.join(node(rng.choice([2, 4]), gpus=rng.choice([0, 4]), name=f"n{rng.random()}"))
    elif rng.random() < 0.1 and len(bench.nodes) > 1:
        for stranded in bench.lose(rng.choice(list(bench.nodes)[1:])):
            if stranded in suspended(bench) or rng.random() < 0.5:
                bench.end(stranded, finished=False)


def run_random_events(scheduler, seed, served=False):
    rng = Random(seed)
    options = {"objective": rng.choice(["act", "step"]), "max_wait": rng.choice([None, 0.5])}
    bench = Bench(scheduler, rng.choice(POOLS), APIS, **options)
    nested = not scheduler.startswith("reserve")
    for _ in range(rng.randint(3, 60)):
        if served:
            bench.client = rng.choice([Client("p"), Client("q", 3), Client("r", 0.5)])
            stir_membership(bench, rng)
        play(bench, rng.choice(MOVES), random_vector(rng), rng.randint(0, 50), nested)
        if nested and seed % 2 and rng.random() < 0.6:
            bench.command(**random_command(rng), trajectory=rng.choice("xyz"))
    # Callers behave as real ones do: none ends while something that it awaits is unfinished.
    while bench.running or bench.waiting:
        assert bench.now < 1000, f"seed {seed}: {bench.waiting} starve"
        if done := free_to_end(bench):
            bench.end(rng.choice(done))
        else:
            assert bench.wakes, f"seed {seed}: deadlock among {bench.waiting}"
            bench.advance(1.1)
    everything = {"cpu": 2, "gpus": 2, "memory": 100, "apis": (("y", 4),)}
    bench.advance(1.1)
    assert bench.submit(**everything) in bench.running


def play(bench, move, vector, pick, nested):
    boxes = [r for r in bench.running if bench.requests[r].is_sandbox]
    # Only a body in the client's process can call other actions.
    callers = (r for r in bench.running if r not in boxes)
    actions = [
        r for r in callers if bench.requests[r].in_process or not bench.requests[r].needs.cpu
    ]
    if move == "wait":
        bench.advance(pick / 40)
    elif move == "end" and (ends := free_to_end(bench) + bench.waiting + suspended(bench)):
        bench.end(ends[pick % len(ends)])
    elif move == "sandbox":
        bench.sandbox(20 + pick, group=str(pick % 3), later_memory=(10,))
    elif move == "child" and actions and nested:
        parent = bench.requests[actions[pick % len(actions)]]
        inner = {"memory": 30, "is_sandbox": True} if pick % 4 == 0 else vector
        bench.submit(**inner, parent=parent.id, holding=parent.holding)
    elif move == "inside" and boxes and nested:
        box = bench.requests[boxes[pick % len(boxes)]]
        inner = {"memory": 30, "is_sandbox": True} if pick % 4 == 0 else vector
        bench.submit(**inner, parent=box.parent, holding=(*box.holding, box.id))
    else:
        bench.submit(**vector)


def free_to_end(bench):
    live = [bench.requests[r] for r in (*bench.running, *bench.waiting)]
    awaiting = {held for request in live for held in (request.parent, *request.holding)}
    return [r for r in bench.running if r not in awaiting and r not in suspended(bench)]


def suspended(bench):
    return [r for r in bench.running if bench.requests[r].needs.cpu and not bench.cores(r)]


@pytest.mark.parametrize("scheduler", ["adaptive", "paper", "fixed-2"])
@given(st.lists(st.integers(1, 2) | elastic, min_size=30, max_size=30))
def test_a_wide_action_is_not_starved_by_a_stream_of_narrow_ones(scheduler, stream):
    bench = Bench(scheduler)
    for cpu in stream[:4]:
        bench.submit(cpu)
    ahead = {*bench.running, *bench.waiting}
    wide = bench.submit(cpu=4)
    for cpu in stream[4:]:
        bench.submit(cpu)
        if wide in bench.running:
            return
        assert set(bench.running) <= ahead
        bench.end(next(iter(bench.running)))
    pytest.fail("the wide action never started")


@given(st.lists(st.integers(1, 6), max_size=8))
def test_cores_come_from_one_numa_node_whenever_one_has_enough(sizes):
    domains = [{0, 1, 2, 3}, {4, 5, 6, 7}, {8, 9}]
    cores, free = CoreMap(domains), set(range(10))
    for size in sizes:
        if size <= len(free):
            possible = any(len(domain & free) >= size for domain in domains)
            taken = set(cores.take(size))
            assert len(taken) == size and taken <= free
            assert any(taken <= domain for domain in domains) == possible
            free -= taken
