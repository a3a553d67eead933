"""Picks a backend for a sandbox, and holds what a node's sandboxes share."""

import asyncio
from collections.abc import Collection
from typing import TYPE_CHECKING

from ..errors import InfrastructureError
from ..loops import in_thread
from ..managers import cgroups
from . import bubblewrap, process
from .backend import Enclosure
from .messages import SandboxSpec

if TYPE_CHECKING:
    from .engine import Engine


class Backends:
    def __init__(self, cores: Collection[int]) -> None:
        self._cores = cores
        self._engine: Engine | None = None
        self._connecting = asyncio.Lock()
        self._cleared = False

    async def prepare(self, sandbox_id: str, spec: SandboxSpec) -> Enclosure:
        """An enclosure that is ready to start, its image included. Nothing is created yet."""
        if not self._cleared:
            self._cleared = True
            cgroups.clear_abandoned()
            process.clear_abandoned()
        if spec.backend == "process":
            return process.ProcessEnclosure(sandbox_id, spec, self._cores)
        if spec.backend == "docker" or spec.image:
            return await self._in_docker(sandbox_id, spec)
        if spec.backend == "bubblewrap" or not (problem := bubblewrap.why_unavailable()):
            return bubblewrap.BubblewrapEnclosure(sandbox_id, spec, self._cores)
        try:
            return await self._in_docker(sandbox_id, spec)
        except InfrastructureError as error:
            raise InfrastructureError(f"no sandbox backend works: {problem}; {error}") from error

    def close(self) -> None:
        if self._engine:
            self._engine.api.close()

    async def _in_docker(self, sandbox_id: str, spec: SandboxSpec) -> Enclosure:
        # docker-py is slow to import, and many runs never need it.
        from .docker import DockerEnclosure
        from .engine import Engine

        async with self._connecting:
            self._engine = self._engine or await in_thread(Engine)
        image = await self._engine.image(spec.image)
        return DockerEnclosure(sandbox_id, spec, self._cores, self._engine, image)
