from tangram_prefect.scheduling.quotas import ApiLimit

from .bench import Bench

X = (("x", 1),)


def test_sandboxes_are_admitted_group_by_group():
    bench = Bench()
    blocker = bench.sandbox(100)
    a1, b1, a2, b2 = (bench.sandbox(50, group=group) for group in "abab")
    bench.end(blocker)
    assert (set(bench.running), bench.waiting) == ({a1, a2}, [b1, b2])
    assert bench.waited_for[a2] == "memory"


def test_a_waiting_sandbox_does_not_block_the_commands_that_free_memory():
    bench = Bench()
    box, _ = bench.sandbox(80), bench.sandbox(80)
    assert bench.submit(cpu=1, memory=20, holding=(box,)) in bench.running


def test_sandboxes_leave_room_for_their_own_later_actions():
    bench = Bench()
    boxes = [bench.sandbox(25, later_memory=(40,)) for _ in range(4)]
    assert list(bench.running) == boxes[:2]
    assert bench.submit(memory=40, holding=(boxes[0],)) in bench.running


def test_an_action_that_waits_for_sandbox_memory_blocks_no_command():
    bench = Bench()
    box = bench.sandbox(80)
    large = bench.submit(cpu=1, memory=50)
    assert bench.submit(cpu=1, holding=(box,)) in bench.running
    later = bench.sandbox(20)
    bench.end(box)
    assert {large, later} <= set(bench.running)


def test_owners_that_all_wait_for_a_second_sandbox_do_not_deadlock():
    bench = Bench()
    first, second = bench.sandbox(50), bench.sandbox(50)
    older, younger = bench.sandbox(50, holding=(first,)), bench.sandbox(50, holding=(second,))
    assert "every one of them belongs to a caller" in bench.refused[younger].reason
    bench.end(second)
    assert older in bench.running


def test_a_child_that_needs_what_its_parent_holds_is_refused_at_once():
    bench = Bench()
    child = bench.submit(cpu=1, parent=bench.submit(cpu=1))
    assert "needs cpu while its caller 'work' holds some" in bench.refused[child].reason


def test_a_child_overtakes_those_that_wait_on_its_parent():
    bench = Bench(apis={"x": ApiLimit(concurrency=1)})
    parent = bench.submit(apis=X)
    bench.submit(cpu=1, apis=X)
    assert bench.submit(cpu=1, parent=parent) in bench.running


def test_two_parents_that_wait_on_each_other_do_not_deadlock():
    bench = Bench(apis={"x": ApiLimit(concurrency=1)})
    has_api, has_cores = bench.submit(apis=X), bench.submit(cpu=4)
    bench.submit(cpu=1, parent=has_api)
    assert "other way round" in bench.refused[bench.submit(apis=X, parent=has_cores)].reason
