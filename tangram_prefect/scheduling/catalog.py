"""Schedulers by name."""

import re
from collections.abc import Iterable, Mapping

from .adaptive.ranking import OBJECTIVES
from .adaptive.scheduler import AdaptiveScheduler
from .baselines import FixedScheduler, ReserveScheduler, ShareScheduler
from .paper import PaperScheduler
from .profiles import Profiles
from .quotas import ApiLimit
from .resources import NodeSpec
from .scheduler import Scheduler

DEFAULT_SCHEDULER = "adaptive"

_BASELINES = {"fixed": FixedScheduler, "share": ShareScheduler, "reserve": ReserveScheduler}
_NAME = re.compile(r"adaptive|paper|(fixed|share|reserve)-([1-9][0-9]{0,5})")


def check_scheduler_name(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise ValueError(
            f"{name!r} is not a scheduler; use adaptive, paper, "
            "fixed-N, share-N or reserve-N, with a number for N"
        )
    return name


def check_objective(name: str) -> str:
    if name not in OBJECTIVES:
        raise ValueError(f"{name!r} is not an objective; use {' or '.join(OBJECTIVES)}")
    return name


def make_scheduler(
    name: str,
    nodes: Iterable[NodeSpec],
    apis: Mapping[str, ApiLimit],
    objective: str = "act",
    max_wait: float | None = None,
    profiles: Profiles | None = None,
) -> Scheduler:
    """Only `adaptive` heeds the last three. It learns into the `profiles` that it is given."""
    kind, _, width = check_scheduler_name(name).partition("-")
    if kind == "adaptive":
        return AdaptiveScheduler(nodes, apis, objective, max_wait, profiles or Profiles())
    return _BASELINES[kind](nodes, apis, int(width)) if width else PaperScheduler(nodes, apis)
