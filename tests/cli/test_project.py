"""The examples, the deployment and the wheel, used as the README says."""

import json
import shutil
import site
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from ..support.needs import ROOT, need_backend


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.mark.parametrize(
    ("example", "output"),
    [
        ("own_loop", "rewards: [0.0, 1.0, 0.0, 1.0, 0.0, 1.0, 0.0, 1.0]"),
        ("sync_flow", "rewards: [1.0, 1.0, 1.0, 1.0]"),
        ("early_stop", "16 trajectories scored, 4 cancelled"),
    ],
)
def test_examples(server, example, output):
    need_backend("bubblewrap")
    assert output in run(sys.executable, ROOT / "examples" / f"{example}.py")


@pytest.mark.timeout(300)
def test_the_coding_flow_deploys_and_runs_on_a_worker(server, tmp_path):
    shutil.copy(ROOT / "prefect.yaml", tmp_path)
    shutil.copytree(ROOT / "flows", tmp_path / "flows")

    def prefect(*arguments):
        return run(
            sys.executable, "-m", "prefect", *arguments, cwd=tmp_path, stdin=subprocess.DEVNULL
        )

    prefect("work-pool", "create", "tangram", "--type", "process")
    prefect("--no-prompt", "deploy", "--all")
    prefect("deployment", "run", "coding-step/coding", "-p", "limit=2", "-p", "backend=process")
    assert "Completed" in prefect("worker", "start", "--pool", "tangram", "--run-once")
    summary = json.loads((tmp_path / "runs" / "coding" / "summary.json").read_text())
    assert (summary["scored"], summary["mean_reward"]) == (8, 1)


@pytest.mark.timeout(300)
def test_the_wheel_runs_the_demo_outside_the_checkout(tmp_path):
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        tops = {name.split("/")[0] for name in wheel.namelist() if ".dist-info" not in name}
        assert tops == {"tangram_prefect"}
        wheel.extractall(tmp_path / "site")
    # With -S the editable install is out of sight, and only its dependencies are put back.
    program = (
        f"import sys; sys.path[:0] = {[str(tmp_path / 'site'), *site.getsitepackages()]}; "
        "from tangram_prefect.cli import main; print(main.__file__, file=sys.stderr); "
        "sys.exit(main.main(['demo', '--json']))"
    )
    done = subprocess.run(
        [sys.executable, "-S", "-c", program], capture_output=True, cwd="/", text=True
    )
    assert Path(done.stderr.splitlines()[0]).is_relative_to(tmp_path) and "scripted" in done.stderr
    runs = json.loads(done.stdout)["runs"]
    assert "reserve-1" in runs and len(runs) == 2
    assert {(each["scored"], each["mean_reward"]) for each in runs.values()} == {(12, 10 / 12)}
