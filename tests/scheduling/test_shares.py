"""Clients that always have work get what their weights say, whatever their work is like."""

from collections import Counter

import pytest

from tangram_prefect.scheduling.events import Client
from tangram_prefect.scheduling.quotas import ApiLimit, Rate
from tangram_prefect.scheduling.resources import NodeSpec, ServiceSpec

from .bench import Bench, node

TICK = 0.02
HEAVY, LIGHT = Client("heavy", 3), Client("light", 1)
APIS = {"slots": ApiLimit(concurrency=2), "rate": ApiLimit(rates=(Rate(8, 1.0),))}
MODELS = {name: ServiceSpec(1, 0.0) for name in "xy"}
WITH_GPU = NodeSpec("a", ((0, 1),), 100, (0,), (10,), MODELS)


def compete(bench, offers, seconds=30, backlog=8):
    """Each client keeps requests of its (length, vector) waiting. Returns the time each was run."""
    left, served = {}, Counter()
    for _ in range(round(seconds / TICK)):
        for client, (length, vector) in offers.items():
            mine = sum(bench.requests[each].client is client for each in left)
            for _ in range(backlog - mine):
                submit = bench.command if "name" in vector else bench.submit
                left[submit(**vector, client=client)] = length
        going = [r for r in bench.running if bench.cores(r) or not bench.requests[r].needs.cpu]
        bench.advance(TICK)
        for each in going:
            served[bench.requests[each].client] += TICK
            left[each] -= TICK
            if left[each] < 1e-9:
                del left[each]
                bench.end(each)
    return served


@pytest.mark.parametrize(
    ("scheduler", "heavy", "light"),
    [
        ("adaptive", (0.1, {"cpu": 1}), (0.1, {"cpu": 1})),
        ("adaptive", (0.5, {"cpu": 1, "in_process": True}), (0.04, {"cpu": 1})),
        ("adaptive", (1000, {"name": "suite"}), (1000, {"name": "suite"})),
        ("paper", (0.2, {"cpu": 1}), (0.04, {"cpu": 1})),
        ("adaptive", (0.2, {"apis": (("slots", 1),)}), (0.04, {"apis": (("slots", 1),)})),
        ("adaptive", (TICK, {"apis": (("rate", 1),)}), (TICK, {"apis": (("rate", 1),)})),
        ("adaptive", (0.1, {"gpus": 1, "service": "x"}), (0.1, {"gpus": 1, "service": "x"})),
        ("adaptive", (0.1, {"gpus": 1, "service": "x"}), (0.1, {"gpus": 1, "service": "y"})),
    ],
)
def test_weights_of_three_and_one(scheduler, heavy, light):
    served = compete(Bench(scheduler, [WITH_GPU], APIS), {LIGHT: light, HEAVY: heavy})
    assert 2.4 < served[HEAVY] / served[LIGHT] < 3.5


def test_a_flood_of_short_commands_leaves_another_client_most_of_its_share():
    flooder, other = Client("flooder"), Client("other")
    offers = {flooder: (TICK, {"name": "ls"}), other: (1000, {"name": "suite"})}
    served = compete(Bench("adaptive", [node(2)]), offers)
    assert served[other] / served.total() > 0.38


def test_a_light_client_gets_all_that_is_idle_and_is_not_in_debt_for_long():
    bench = Bench("adaptive", [node(2)])
    assert compete(bench, {LIGHT: (0.1, {"cpu": 1})})[LIGHT] == pytest.approx(60, rel=0.01)
    for leftover in [*bench.waiting, *bench.running]:
        bench.end(leftover)
    served = compete(bench, dict.fromkeys((LIGHT, Client("late")), (0.1, {"cpu": 1})), seconds=20)
    assert served[LIGHT] / served.total() > 0.4


def test_a_late_client_does_not_wait_for_an_earlier_ones_backlog():
    bench = Bench("adaptive", [node(2)])
    for _ in range(100):
        bench.submit(cpu=1, client=HEAVY)
    bench.advance(0.01)
    late = bench.submit(cpu=1, client=LIGHT)
    bench.end(next(iter(bench.running)))
    assert late in bench.running


def test_memory_that_comes_free_goes_to_sandboxes_by_weight():
    bench = Bench("adaptive", [node(memory=80)])
    first = [bench.sandbox(10, client=LIGHT) for _ in range(30)][:8]
    for _ in range(30):
        bench.sandbox(10, client=HEAVY)
    for sandbox in first:
        bench.end(sandbox)
    assert Counter(bench.requests[each].client for each in bench.running) == {HEAVY: 6, LIGHT: 2}
