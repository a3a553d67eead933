"""Runs each measurement in a fresh process, so that none inherits another's threads or backlog."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Any

from tests.support.prefect_server import OFFLINE, prefect_server

_RESULT = "RESULT "


def measure(
    case: Callable[..., object],
    *arguments: object,
    server: bool = False,
    wrapper: Sequence[str] = (),
) -> Any:
    """What a module-level function returns. With `server`, it gets a new Prefect server."""
    module = "benchmarks." + Path(case.__code__.co_filename).stem
    with ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory())
        env = {**os.environ, **OFFLINE, "TANGRAM_HOME": scratch, "PREFECT_HOME": scratch}
        if server:
            env["PREFECT_API_URL"] = stack.enter_context(prefect_server(scratch))
        call = [module, case.__name__, json.dumps(arguments)]
        command = [*wrapper, sys.executable, "-m", "benchmarks.harness", *call]
        with open(Path(scratch, "stderr"), "w+") as log:
            done = subprocess.run(command, env=env, stdout=subprocess.PIPE, stderr=log, text=True)
            if _RESULT not in done.stdout:
                log.seek(0)
                raise RuntimeError(f"{case.__name__} failed:\n{log.read()[-3000:]}")
    return json.loads(done.stdout.rpartition(_RESULT)[2].splitlines()[0])


def medians(rounds: int, *cases: Callable[[], float]) -> list[float]:
    """Interleaved, so that a drift in the machine's speed falls on all alike."""
    results = [[case() for case in cases] for _ in range(rounds)]
    return [median(column) for column in zip(*results, strict=True)]


def memory_mb(field: str = "VmRSS", pid: int | str = "self") -> float:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e6


def report(what: str, figures: str, verdict: str = "") -> None:
    print(f"{what:46} {figures:44} {verdict}".rstrip(), flush=True)


if __name__ == "__main__":
    from importlib import import_module

    function = getattr(import_module(sys.argv[1]), sys.argv[2])
    print(_RESULT + json.dumps(function(*json.loads(sys.argv[3]))), flush=True)
