"""Schedulers by name."""

import re
from collections.abc import Iterable, Mapping

from .baselines import FixedScheduler, ReserveScheduler, ShareScheduler
from .paper import PaperScheduler
from .quotas import ApiLimit
from .resources import NodeSpec
from .scheduler import Scheduler

DEFAULT_SCHEDULER = "paper"

_BASELINES = {"fixed": FixedScheduler, "share": ShareScheduler, "reserve": ReserveScheduler}
_NAME = re.compile(r"paper|(fixed|share|reserve)-([1-9][0-9]{0,5})")


def check_scheduler_name(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise ValueError(
            f"{name!r} is not a scheduler; use paper, "
            "fixed-N, share-N or reserve-N, with a number for N"
        )
    return name


def make_scheduler(name: str, nodes: Iterable[NodeSpec], apis: Mapping[str, ApiLimit]) -> Scheduler:
    kind, _, width = check_scheduler_name(name).partition("-")
    return _BASELINES[kind](nodes, apis, int(width)) if width else PaperScheduler(nodes, apis)
