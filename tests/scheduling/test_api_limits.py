"""API limits in virtual time, against a model of a server that enforces its own."""

from random import Random

import pytest

from tangram_prefect.scheduling.quotas import ApiLimit, Pushback, Rate
from tangram_prefect.scheduling.settlement import Settlement

from .bench import Bench


def bench_with(**limit):
    return Bench("adaptive", apis={"x": ApiLimit(**limit)})


def call(bench, units=1):
    return bench.submit(apis=(("x", units),))


def drive(limit, calls, per_second=10**9, at_once=10**9, seconds=0.01, seed=0):
    """The rejections and the time taken. A call may reach the server at any time in its life."""
    bench, rng = bench_with(**limit), Random(seed)
    bench.check = lambda: None
    seen, under_way, rejected = [], {}, 0
    for _ in range(calls):
        call(bench)
    while bench.running or bench.waiting:
        for each in [each for each in bench.running if each not in under_way]:
            under_way[each] = [bench.now + rng.uniform(0, seconds), bench.now + seconds, False]
        bench.advance(0.002)
        for each, state in list(under_way.items()):
            arrives, ends, accepted = state
            if not accepted and arrives <= bench.now:
                recent = sum(at > bench.now - 1 for at in seen[-per_second:])
                if recent >= per_second or sum(s[2] for s in under_way.values()) >= at_once:
                    rejected += 1
                    bench.end(each, pushback=Pushback(429, 1, rng.random()))
                    del under_way[each]
                    call(bench)
                    continue
                seen.append(bench.now)
                state[2] = True
            if ends <= bench.now:
                bench.end(each)
                del under_way[each]
    return rejected, bench.now


@pytest.mark.parametrize("seed", range(3))
def test_a_true_limit_is_never_exceeded_and_nearly_all_used(seed):
    rejected, seconds = drive({"rates": (Rate(100, 1),)}, 1000, per_second=100, seed=seed)
    assert rejected == 0 and 1000 / seconds >= 95


@pytest.mark.parametrize("concurrency", [None, 16])
def test_a_rate_declared_twice_too_high_is_learnt(concurrency):
    limit = {"rates": (Rate(200, 1),), "concurrency": concurrency}
    rejected, seconds = drive(limit, 2000, per_second=100)
    assert 0 < rejected < 20 and 2000 / seconds >= 85


def test_a_concurrency_declared_twice_too_high_is_learnt():
    rejected, seconds = drive(
        {"concurrency": 8, "rates": (Rate(1000, 1),)}, 1000, at_once=4, seconds=0.05
    )
    assert 0 < rejected < 20 and 1000 / seconds >= 60


def test_a_limit_that_one_stray_refusal_lowered_comes_back():
    bench = bench_with(concurrency=4)
    held = [call(bench) for _ in range(4)]
    bench.end(held[1], pushback=Pushback(429))
    widths = []
    for _ in range(100):
        for each in list(bench.running):
            bench.end(each)
        bench.advance(1)
        while not bench.waiting:
            call(bench)
        widths.append(len(bench.running))
    assert (widths[0], widths[-1]) == (3, 4)


def test_all_of_an_apis_limits_hold_at_once():
    bench = bench_with(
        rates=(Rate(100, 1), Rate(150, 60)), requests=(Rate(3, 10),), concurrent_units=90
    )
    calls = [call(bench, units) for units in (50, 45, 45, 5, 20)]
    started = {}
    while len(started) < len(calls):
        for each in list(bench.running):
            started[each] = round(bench.now)
            bench.advance(0.01)
            bench.end(each)
        bench.advance(0.01)
    assert list(started.values()) == [0, 0, 1, 10, 60]
    assert "takes 90 at once" in bench.refused[call(bench, 95)].reason


@pytest.mark.parametrize(("true_cost", "fits"), [(100, 900), (950, 50)])
def test_the_true_cost_replaces_the_estimate(true_cost, fits):
    bench = bench_with(rates=(Rate(1000, 60),))
    bench.check = lambda: None
    bench.end(call(bench, 500), settled=Settlement(units={"x": true_cost}))
    assert call(bench, fits) in bench.running and call(bench) in bench.waiting


@pytest.mark.parametrize("status", [429, 503])
def test_pushback_pauses_the_whole_api_and_backs_off_with_jitter(status):
    bench, pauses = bench_with(concurrency=1), []
    current = call(bench)
    for pushback in (Pushback(status, 7), Pushback(status), Pushback(status, luck=0.5)):
        following, since = call(bench), bench.now
        bench.advance(0.01)
        bench.end(current, pushback=pushback)
        while following not in bench.running:
            bench.advance(0.05)
        pauses.append(bench.now - since)
        current = following
        bench.advance(0.01)
    assert pauses == pytest.approx([7, 1, 2.2], abs=0.08)


def test_a_passing_refusal_leaves_a_days_quota_whole_and_cuts_no_limit_to_nothing():
    bench = bench_with(rates=(Rate(100, 86400),), requests=(Rate(30, 60),))
    for each in [call(bench) for _ in range(8)]:
        bench.end(each, pushback=Pushback(429, 1))
    assert [meter.allowed for meter in bench.scheduler.ledger.quotas["x"].meters] == [100, 14]


def test_tokens_count_though_calls_name_no_amount():
    bench = bench_with(tokens=(Rate(2500, 60),), requests=(Rate(100, 60),))
    bench.end(call(bench), settled=Settlement(tokens_of={"x": 800}))
    for _ in range(5):
        call(bench)
    bench.advance(5)
    assert len(bench.running) == 2
