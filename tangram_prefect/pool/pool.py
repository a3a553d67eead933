"""`Pool`, and the rules for which pool an action goes to."""

import atexit
import os
import threading
from collections.abc import Iterable, Mapping
from contextvars import ContextVar
from functools import cache, partial
from pathlib import Path
from typing import Self

from ..context import Process
from ..errors import ConfigError, RefusedError
from ..scheduling.catalog import make_scheduler
from ..scheduling.profiles import Profiles
from ..scheduling.quotas import Quota
from ..scheduling.resources import NodeSpec
from ..scheduling.scheduler import Scheduler
from ..telemetry.schema import tangram_home
from ..telemetry.writer import process_writer
from .config import PoolConfig
from .door import Door
from .earlier_use import count_earlier_use
from .local import LocalPool
from .node import Node, describe_machine
from .profile_file import ProfileFile
from .recorder import Recorder

_entered: ContextVar[tuple["Pool", ...]] = ContextVar("tangram_pools", default=())
# Each with the thread that entered it.
_open_pools: list[tuple["Pool", int]] = []
_running_pools: set["Pool"] = set()
_pools_by_file: dict[Path, "Pool"] = {}
_lookup_lock = threading.RLock()


class Pool:
    """The cores, memory, GPUs and API limits that actions share.

    It starts on first use, or if it has services, when it is entered. Leaving the last `with`
    block or flow that uses it stops its sandboxes, workers and services; it can be used again.

    Args:
        cpus: How many cores. By default, all that affinity and cgroup limits allow.
        cpuset: Which cores, such as "2-7", to leave the others to a trainer.
        memory: What sandboxes and actions may reserve in all. By default, the machine's.
        gpus: A count, a list of device numbers, or "all". None are used unless named here.
        services: Models by name, such as `{"judge": {"model": "org/name", "task": "reward"}}`.
        device_type: "cpu" runs services without a GPU, each device in a process of its own.
        device_memory: Each device's budget for services. By default, most of what is free.
        apis: Limits by name, such as `{"search": {"concurrency": 4, "rate": "10/s"}}`.
        scheduler: "adaptive", "paper", or a baseline: "fixed-N", "share-N" or "reserve-N".
        objective: What `adaptive` shortens: "act", the mean action's time, or "step".
        max_wait: Seconds after which `adaptive` puts a wait for cores ahead of its ranking.
        max_starts: How many sandboxes may be starting at once.
        image_budget: The disk space for images that we pull or unpack. By default, 50GiB.
    """

    def __init__(
        self,
        *,
        cpus: int | None = None,
        cpuset: str | Iterable[int] | None = None,
        memory: str | int | None = None,
        gpus: int | Iterable[int] | str | None = None,
        services: Mapping[str, Mapping[str, object]] | None = None,
        device_type: str | None = None,
        device_memory: str | int | None = None,
        apis: Mapping[str, Mapping[str, object]] | None = None,
        scheduler: str | None = None,
        objective: str | None = None,
        max_wait: float | str | None = None,
        max_starts: int | None = None,
        image_budget: str | int | None = None,
    ) -> None:
        self._configure(
            PoolConfig.from_arguments(
                cpus=cpus,
                cpuset=cpuset,
                memory=memory,
                gpus=gpus,
                services=services,
                device_type=device_type,
                device_memory=device_memory,
                apis=apis,
                scheduler=scheduler,
                objective=objective,
                max_wait=max_wait,
                max_starts=max_starts,
                image_budget=image_budget,
            )
        )

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> "Pool":
        """A new pool from a YAML file, whose keys are the constructor's arguments."""
        config = PoolConfig.from_file(Path(path).expanduser())
        try:
            return pool_from_config(config)
        except ConfigError as error:
            raise ConfigError(f"{path}: {error}") from None

    @property
    def cpus(self) -> int:
        return len(self._spec.cores)

    @property
    def memory_bytes(self) -> int:
        return self._spec.memory

    def __enter__(self) -> Self:
        with self._lock:
            if self._config.services:
                self._door()
            self._users += 1
            _open_pools.append((self, threading.get_ident()))
        _entered.set((*_entered.get(), self))
        return self

    def __exit__(self, *exc_info: object) -> None:
        _entered.set(_entered.get()[:-1])
        with self._lock:
            self._users -= 1
            mine = [entry for entry in _open_pools if entry[0] is self]
            here = self, threading.get_ident()
            _open_pools.remove(here if here in mine else mine[-1])
            if not self._users and not self._used_outside_blocks:
                self._stop()

    def __reduce__(self) -> tuple[object, ...]:
        # Prefect pickles flows, and with them their task runners.
        return pool_from_config, (self._config,)

    def __repr__(self) -> str:
        return f"Pool(cpus={self.cpus}, scheduler={self._config.scheduler!r})"

    def _configure(self, config: PoolConfig) -> None:
        self._config = config
        self._spec, self._cores = describe_machine(config)
        self._quotas: dict[str, Quota] = {}
        self._knows_earlier_use = False
        self._new_scheduler([self._spec])
        self._forget_process()

    def _forget_process(self) -> None:
        self._lock = threading.RLock()
        self._users = 0
        self._used_outside_blocks = False
        self._local: LocalPool | None = None

    def _new_scheduler(self, nodes: list[NodeSpec], profiles: Profiles | None = None) -> Scheduler:
        config = self._config
        limits = {name: api.limit() for name, api in config.apis.items()}
        try:
            scheduler = make_scheduler(
                config.scheduler, nodes, limits, config.objective, config.max_wait, profiles
            )
        except ValueError as error:
            raise ConfigError(f"scheduler: {error}") from None
        # Rate windows outlast a restart, or each new step would open with a second burst.
        scheduler.ledger.quotas.update(self._quotas)
        self._quotas = scheduler.ledger.quotas
        return scheduler

    def _door(self) -> Door:
        if local := self._local:
            return local
        with self._lock:
            if self._local is None:
                recorder = Recorder(process_writer(), self._config.scheduler)
                nodes = [Node(self._spec, self._cores, self._config)]
                self._profile_file = ProfileFile(tangram_home())
                if not self._knows_earlier_use:
                    count_earlier_use(tangram_home(), self._config.apis, self._quotas)
                    self._knows_earlier_use = True
                scheduler = partial(self._new_scheduler, profiles=self._profile_file.profiles)
                self._local = LocalPool(nodes, scheduler, recorder)
                _running_pools.add(self)
            return self._local

    def _stop(self) -> None:
        with self._lock:
            if self._local:
                try:
                    self._local.close()
                    self._profile_file.save()
                finally:
                    self._local = None
                    _running_pools.discard(self)


PoolLike = Pool | str | os.PathLike[str] | None


def pool_from_config(config: PoolConfig) -> Pool:
    pool = Pool.__new__(Pool)
    pool._configure(config)
    return pool


def resolve_pool(source: PoolLike) -> Pool:
    """The pool that a `pool=` argument means. All who name one file share one pool."""
    if isinstance(source, Pool):
        return source
    if source is None:
        return next(reversed(_entered.get()), None) or _default_pool()
    if not isinstance(source, str | os.PathLike) or "://" in os.fspath(source):
        raise ConfigError(f"pool must be a Pool or the path of a YAML file, not {source!r}")
    fresh, key = Pool.from_file(source), Path(source).expanduser().resolve()
    with _lookup_lock:
        known = _pools_by_file.get(key)
        if known is None or known._config != fresh._config:
            known = _pools_by_file[key] = fresh
        return known


def current_door() -> Door:
    if Process.working_on:
        raise RefusedError(
            f"action {Process.working_on!r} runs in a worker process, which cannot reach the pool. "
            "Start other actions and sandboxes from the flow, or give it in_process=True"
        )
    pool = _ambient_pool()
    if pool is None:
        pool = _default_pool()
        pool._used_outside_blocks = True
    return pool._door()


def _ambient_pool() -> Pool | None:
    if entered := _entered.get():
        return entered[-1]
    # A thread that the user started inside a block has no context, so it gets the latest pool.
    if threading.current_thread() is threading.main_thread():
        return None
    others = (pool for pool, thread in reversed(_open_pools) if thread != threading.get_ident())
    return next(others, None)


def _default_pool() -> Pool:
    with _lookup_lock:
        return _pool_named(os.environ.get("TANGRAM_POOL"))


@cache
def _pool_named(path: str | None) -> Pool:
    return resolve_pool(path) if path else Pool()


@atexit.register
def _stop_all() -> None:
    for pool in list(_running_pools):
        pool._stop()


def _forget_parent() -> None:
    """A forked child has none of its parent's threads, and must not stop its sandboxes."""
    for pool in _running_pools:
        pool._forget_process()
    _running_pools.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parent)
