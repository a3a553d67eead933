"""No-op actions a second on two real Ray nodes of a core each, against prefect-ray's runner."""

import os
import time

from tests.support.prefect_server import prefect_server
from tests.support.private_ray import LOOPBACK_ONLY, private_cluster

from .harness import measure, report

COUNTS = {"prefect-ray": 150, "tracked": 600, "light": 4000}
WARM_UP = 10


def rate(form: str) -> float:
    # The server starts in here, as the namespace can reach no other.
    with prefect_server(os.environ["PREFECT_HOME"]) as url:
        os.environ["PREFECT_API_URL"] = url
        with private_cluster(1, 1) as cluster:
            return _flow(form, cluster.address)()


def _flow(form: str, address: str):
    from prefect import flow, task
    from prefect_ray import RayTaskRunner

    from tangram_prefect import Pool, TangramTaskRunner, action

    def nothing(number: int) -> int:
        return number

    if form == "prefect-ray":
        runner, work = RayTaskRunner(address=address), task(nothing)
    else:
        runner = TangramTaskRunner(pool=Pool(ray=address))
        work = action(cpu=1, track=form == "tracked")(nothing)

    @flow(task_runner=runner)
    def step() -> float:
        work.map(range(WARM_UP)).result()
        start = time.perf_counter()
        assert work.map(range(COUNTS[form])).result() == list(range(COUNTS[form]))
        return COUNTS[form] / (time.perf_counter() - start)

    return step


if __name__ == "__main__":
    peer = measure(rate, "prefect-ray", wrapper=LOOPBACK_ONLY)
    for form in ("light", "tracked"):
        own = measure(rate, form, wrapper=LOOPBACK_ONLY)
        report(
            f"no-op actions on two Ray nodes ({form})",
            f"{own:,.0f} a second; prefect-ray {peer:.1f}",
            f"{own / peer:.0f}x (target 20x)",
        )
