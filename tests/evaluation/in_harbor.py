"""Runs on Harbor's Python: `in_harbor.py parse FILE...` or `in_harbor.py load JOB...`."""

import json
import sys
from pathlib import Path


def parse(file):
    from harbor.models.task.config import TaskConfig

    try:
        return TaskConfig.model_validate_toml(file.read_text()).model_dump(mode="json")
    except ValueError:
        return None


def load(job):
    from harbor.models.job.config import JobConfig
    from harbor.models.job.result import JobResult
    from harbor.models.trajectories import Trajectory
    from harbor.models.trial.artifact_manifest import ArtifactManifest
    from harbor.models.trial.config import TrialConfig
    from harbor.models.trial.result import TrialResult

    def read(model, pattern):
        return [model.model_validate_json(path.read_text()) for path in sorted(job.glob(pattern))]

    read(JobConfig, "config.json"), read(TrialConfig, "*/config.json")
    for manifest in job.rglob("manifest.json"):
        ArtifactManifest(entries=json.loads(manifest.read_text()))
    return {
        "completed": read(JobResult, "result.json")[0].stats.n_completed_trials,
        "valid": {each.task_name: each.reward_valid for each in read(TrialResult, "*/result.json")},
        "steps": sorted(len(each.steps) for each in read(Trajectory, "**/trajectory.json")),
    }


if __name__ == "__main__":
    job = {"parse": parse, "load": load}[sys.argv[1]]
    print(json.dumps([job(Path(argument)) for argument in sys.argv[2:]]))
