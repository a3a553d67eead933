"""The Docker engine: the connection to it, its images, and the containers of dead owners."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import docker
from docker.errors import APIError, DockerException, NotFound

from ..errors import InfrastructureError
from ..loops import in_thread
from ..owner import is_dead

T = TypeVar("T")

OWNER_LABEL = "tangram.owner"
# Built by sandboxes/base/build. Where it has not been, the public image serves as well.
BASE_IMAGE = "tangram-base"
PUBLIC_BASE_IMAGE = "python:3.12-slim"

_CALL_SECONDS = 120
_PULL_SECONDS = 1800
_CONNECTIONS = 64


class Engine:
    """docker-py blocks, so each call runs on a thread. None of them is on a command's path."""

    def __init__(self) -> None:
        """Connect as the `docker` command would, and clear what dead owners left. This blocks."""
        try:
            self.api = docker.from_env(timeout=_CALL_SECONDS, max_pool_size=_CONNECTIONS).api
            self.cleared = self._clear_abandoned()
        except (DockerException, OSError) as error:
            raise InfrastructureError(
                f"no Docker engine answers ({_reason(error)}); start one, or set DOCKER_HOST"
            ) from error
        self._images: dict[str | None, asyncio.Future[tuple[str, dict[str, Any]]]] = {}

    async def call(self, doing: str, function: Callable[[], T]) -> T:
        try:
            return await in_thread(function)
        except (DockerException, OSError) as error:
            raise InfrastructureError(f"Docker could not {doing}: {_reason(error)}") from error

    async def image(self, name: str | None) -> tuple[str, dict[str, Any]]:
        """An image's name and details. It is pulled if need be, once however many ask."""
        known = self._images.get(name)
        if known is None or (known.done() and (known.cancelled() or known.exception())):
            known = self._images[name] = asyncio.ensure_future(self._fetch(name))
        return await asyncio.shield(known)

    def remove(self, container: str) -> None:
        with suppress(NotFound):
            self.api.remove_container(container, v=True, force=True)

    async def _fetch(self, name: str | None) -> tuple[str, dict[str, Any]]:
        if name is None:
            built = await self.call("list images", lambda: self._inspect(BASE_IMAGE))
            name = BASE_IMAGE if built else PUBLIC_BASE_IMAGE
        doing = f"find or pull the image {name!r}"
        try:
            async with asyncio.timeout(_PULL_SECONDS):
                return name, await self.call(doing, lambda: self._inspect(name) or self._pull(name))
        except TimeoutError:
            raise InfrastructureError(f"Docker could not {doing} in {_PULL_SECONDS} s") from None

    def _inspect(self, name: str) -> dict[str, Any] | None:
        try:
            return dict(self.api.inspect_image(name))
        except NotFound:
            return None

    def _pull(self, name: str) -> dict[str, Any]:
        for progress in self.api.pull(name, stream=True, decode=True):
            if "error" in progress:
                raise DockerException(progress["error"])
        return dict(self.api.inspect_image(name))

    def _clear_abandoned(self) -> int:
        ours = self.api.containers(all=True, filters={"label": OWNER_LABEL})
        abandoned = [each["Id"] for each in ours if is_dead(each["Labels"][OWNER_LABEL])]
        for container in abandoned:
            # Another process may be clearing the same ones.
            with suppress(APIError):
                self.remove(container)
        return len(abandoned)


def _reason(error: BaseException) -> str:
    """The engine's own words, or the system call's beneath the layers of HTTP libraries."""
    if isinstance(error, APIError) and error.explanation:
        return str(error.explanation).strip()
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, OSError) and cause.strerror and isinstance(cause.errno, int):
            return cause.strerror
        cause = cause.__cause__ or cause.__context__
    return str(error)
