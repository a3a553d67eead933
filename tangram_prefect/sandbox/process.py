"""The `process` backend: a scratch folder on the host, and no isolation at all."""

import re
import shutil
import socket
import tempfile
from pathlib import Path

from ..loops import in_thread
from ..owner import OWNER_PATTERN, current_owner, is_dead
from .backend import Death
from .local import LocalEnclosure, local_environment, python_command

_FOLDER_NAME = re.compile(rf"tangram-({OWNER_PATTERN})-.+")


class ProcessEnclosure(LocalEnclosure):
    backend = "process"
    _folder: str | None = None

    def _launch(self, connection: socket.socket) -> None:
        self._folder = tempfile.mkdtemp(prefix=f"tangram-{current_owner()}-")
        self.workdir = self.spec.workdir or self._folder
        self.env = local_environment(home=self._folder)
        self._spawn(python_command(), connection, [])

    async def cause_of_death(self) -> tuple[Death, str]:
        # With no isolation, `kill -9 $PPID` is within the agent's reach.
        _, evidence = await super().cause_of_death()
        return "wrecked", evidence

    async def destroy(self) -> None:
        await super().destroy()
        if self._folder:
            await in_thread(shutil.rmtree, self._folder, True)


def clear_abandoned() -> int:
    abandoned = [
        folder
        for folder in Path(tempfile.gettempdir()).glob("tangram-*")
        if (match := _FOLDER_NAME.fullmatch(folder.name)) and is_dead(match[1])
    ]
    for folder in abandoned:
        shutil.rmtree(folder, ignore_errors=True)
    return len(abandoned)
