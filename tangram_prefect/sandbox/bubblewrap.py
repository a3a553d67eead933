"""The `bubblewrap` backend: namespaces around the host's read-only system files, with no daemon."""

import os
import shutil
import socket
import subprocess
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from ..errors import InfrastructureError
from .local import LocalEnclosure, local_environment, python_command
from .messages import WORKDIR

_SYSTEM_FOLDERS = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32")
# No secret lives in these, and programs under /usr need them.
_SHARED_CONFIG = ("/etc/alternatives", "/etc/ld.so.cache")
_NETWORK_CONFIG = ("/etc/resolv.conf", "/etc/ssl/certs", "/etc/pki/tls/certs", "/etc/pki/ca-trust")
_GENERATED_CONFIG = {
    "/etc/passwd": "root:x:0:0:root:/home/agent:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n",
    "/etc/group": "root:x:0:\nnogroup:x:65534:\n",
    "/etc/hosts": "127.0.0.1 localhost sandbox\n::1 localhost\n",
}
_HOME = "/home/agent"


class BubblewrapEnclosure(LocalEnclosure):
    backend = "bubblewrap"

    def _launch(self, connection: socket.socket) -> None:
        if problem := why_unavailable():
            raise InfrastructureError(problem)
        self.workdir = self.spec.workdir or WORKDIR
        self.env = local_environment(home=_HOME)
        generated = {path: _pipe_holding(text) for path, text in _GENERATED_CONFIG.items()}
        try:
            command = [*_isolation(), *self._mounts(generated), *python_command()]
            self._spawn(command, connection, list(generated.values()))
        finally:
            for descriptor in generated.values():
                os.close(descriptor)

    def _mounts(self, generated: dict[str, int]) -> Iterator[str]:
        # Written files live in memory, where they count against the sandbox's limit.
        size = ("--size", str(self.spec.memory)) if _supports("--size") else ()
        for folder in ("/", "/tmp", _HOME, self.workdir) if self.spec.read_only else ("/",):
            yield from (*size, "--tmpfs", folder)
        yield from ("--dir", "/tmp", "--dir", _HOME, "--proc", "/proc", "--dev", "/dev")
        yield from _host_mounts()
        for path, descriptor in generated.items():
            yield from ("--file", str(descriptor), path)
        if self.spec.network:
            yield "--share-net"
            for path in _NETWORK_CONFIG:
                yield from ("--ro-bind-try", path, path)
        if self.spec.read_only:
            yield from ("--remount-ro", "/")


@cache
def why_unavailable() -> str | None:
    if shutil.which("bwrap") is None:
        return "bubblewrap is not installed (on Debian or Ubuntu: apt install bubblewrap)"
    probe = [*_isolation(), "--proc", "/proc", *_host_mounts(), "/bin/sh", "-c", ":"]
    result = subprocess.run(probe, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if result.returncode:
        return (
            f"bubblewrap cannot start here ({result.stderr.strip()}); it needs unprivileged user "
            "namespaces, which some distributions and most containers forbid"
        )
    return None


@cache
def _isolation() -> tuple[str, ...]:
    return (
        str(shutil.which("bwrap")),
        *("--unshare-all", "--unshare-user", "--uid", "0", "--gid", "0", "--cap-drop", "ALL"),
        *(["--disable-userns"] if _supports("--disable-userns") else []),
        *("--as-pid-1", "--die-with-parent", "--hostname", "sandbox", "--chdir", "/"),
    )


@cache
def _supports(option: str) -> bool:
    return option in subprocess.run(["bwrap", "--help"], capture_output=True, text=True).stdout


@cache
def _host_mounts() -> tuple[str, ...]:
    mounts: list[str] = []
    for path in _SYSTEM_FOLDERS:
        if os.path.islink(path):
            mounts += ("--symlink", os.readlink(path), path)
        else:
            mounts += ("--ro-bind-try", path, path)
    for path in (*_SHARED_CONFIG, *_interpreter_paths()):
        mounts += ("--ro-bind-try", path, path)
    return tuple(mounts)


def _interpreter_paths() -> list[str]:
    """Our Python and its virtual environment. Never a whole prefix, which may be a home folder."""
    prefixes = {sys.prefix, sys.base_prefix, os.path.realpath(sys.base_prefix)}
    prefixes.update(str(link.parent.parent) for link in _link_chain(Path(sys.executable)))
    return [
        str(path)
        for prefix in sorted(prefixes)
        for name in ("bin", "lib", "lib64", "pyvenv.cfg")
        if (path := Path(prefix, name)).exists()
        and not any(path.is_relative_to(folder) for folder in _SYSTEM_FOLDERS)
    ]


def _link_chain(path: Path) -> Iterator[Path]:
    yield path
    if path.is_symlink():
        yield from _link_chain(Path(os.path.normpath(path.parent / path.readlink())))


def _pipe_holding(text: str) -> int:
    reader, writer = os.pipe()
    os.write(writer, text.encode())
    os.close(writer)
    return reader
