"""A step's summary as a Prefect artifact."""

import re
from typing import Any

from prefect.artifacts import MarkdownArtifact

from ..rollout.summary import StepSummary
from .runs import label_work_with_flow_runs

label_work_with_flow_runs()


def publish_summary(summary: StepSummary, key: str = "step-summary") -> None:
    """Attach the summary to the current flow run. It works in sync and async flows alike."""
    rows = [f"| {_as_text(name)} | {_as_text(value)} |" for name, value in summary.rows()]
    table = "\n".join(["| Step | |", "|---|---|", *rows])
    artifact: Any = MarkdownArtifact(key=key, markdown=table, description="Rollout step")
    artifact.create(_sync=True)


def _as_text(value: str) -> str:
    """A cause can quote an agent, whose words must not become links, images or HTML."""
    return re.sub(
        r"[\\`*_\[\]<>|&~@$]|:(?=//)", lambda m: f"&#{ord(m[0])};", " ".join(value.split())
    )
