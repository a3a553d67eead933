import pytest

from .bench import Bench, node


@pytest.fixture(params=["adaptive", "paper", "fixed-1", "reserve-1"])
def bench(request):
    return Bench(request.param, [node(1), node(1, gpus=1, name="b")])


def test_a_node_that_joins_takes_what_waits(bench):
    *_, third = (bench.submit(cpu=1) for _ in range(3))
    assert third in bench.waiting
    bench.join(node(1, name="c"))
    assert bench.running[third].node == "c"


def test_what_waits_for_a_node_that_leaves_goes_elsewhere(bench):
    for _ in range(8):
        bench.submit(cpu=1)
    for stranded in bench.lose("b"):
        bench.end(stranded, finished=False)
    ran = 0
    while bench.running:
        bench.end(next(iter(bench.running)))
        ran += 1
    assert ran == 7 and not bench.refused


def test_what_only_the_lost_node_could_run_is_refused_as_a_fault(bench):
    bench.submit(cpu=1, gpus=1)
    needs_gpu, command = bench.submit(gpus=1), bench.command(node="b", verifier=True)
    bench.lose("b")
    late = bench.command(node="b")
    assert all(bench.refused[each].transient for each in (needs_gpu, command, late))
    assert "node b, which has left" in bench.refused[late].reason
    assert not bench.refused[bench.submit(gpus=2)].transient


def test_a_pool_with_no_node_left_says_so_and_can_go_on(bench):
    bench.lose("a"), bench.lose("b")
    refusal = bench.refused[bench.submit(cpu=1)]
    assert refusal.transient and "every node has left" in refusal.reason
    bench.join(node(1, name="c"))
    assert bench.submit(cpu=1) in bench.running


def test_no_node_idles_while_functions_wait_at_another():
    bench = Bench("adaptive", [node(1), node(1, name="b")])
    stuck, *_ = (bench.submit(cpu=1, verifier=True) for _ in range(10))
    for _ in range(9):
        (other,) = set(bench.running) - {stuck}
        bench.end(other)
    assert not bench.waiting


def test_sandboxes_go_by_free_memory_and_by_load():
    bench = Bench("adaptive", [node(4), node(4, memory=400, name="b")])
    placed = [bench.running[bench.sandbox(40)].node for _ in range(4)]
    assert sorted(placed) == ["a", "b", "b", "b"]
    for _ in range(4):
        bench.command(node="b")
    assert bench.running[bench.sandbox(40)].node == "a"
