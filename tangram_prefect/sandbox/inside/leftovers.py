"""What an agent has left behind for its verifier: processes, and files in the verifier's place."""

from __future__ import annotations

import os
import stat

from .processes import Family, ancestry, mark_of, read_proc, state_of
from .users import ActingAs

# In the kernel's tables: a listening TCP socket, a bound UDP one, and a Unix one that accepts.
TCP_LISTENING, UDP_BOUND, UNIX_ACCEPTING = b"0A", b"07", b"00010000"


def strays(trusted_marks: set[int]) -> set[int]:
    """Every process but servers, their workers, and what the task's own set-up has started.

    A worker is a server's descendant that runs the same program.
    """
    parents, listening = ancestry(), _listening_sockets()
    members = Family().members()
    servers = {pid for pid in members if _has_open(pid, listening)}

    def serves(pid: int) -> bool:
        program = _program(pid)
        while pid in members and _program(pid) == program:
            if pid in servers:
                return True
            pid = parents.get(pid, 0)
        return False

    return {pid for pid in members if mark_of(pid) not in trusted_marks and not serves(pid)}


def count_busy(pids: set[int]) -> int:
    return sum(state_of(pid) in (b"R", b"D") for pid in pids)


def empty_folder(path: bytes) -> None:
    """Make it a real, empty folder that anyone can write to, whatever is there now."""
    parent = os.path.dirname(path)
    if parent == b"/logs" and not _is_folder(parent) and os.path.lexists(parent):
        os.unlink(parent)
    if not _is_folder(path):
        if os.path.lexists(path):
            os.unlink(path)
        os.makedirs(path)
    os.chmod(path, 0o777)
    folders = [path]
    for folder in folders:
        for entry in list(os.scandir(folder)):
            if entry.is_dir(follow_symlinks=False):
                os.chmod(entry.path, 0o700)
                folders.append(entry.path)
            else:
                os.unlink(entry.path)
    for folder in reversed(folders[1:]):
        os.rmdir(folder)


def fingerprint(path: bytes) -> bytes:
    """It changes with any change to a folder, or to a file in it."""
    paths = [path] + [os.path.join(path, name) for name in sorted(os.listdir(path))[:100]]
    return ascii([(found.st_ino, found.st_ctime_ns) for found in map(os.lstat, paths)]).encode()


def _is_folder(path: bytes) -> bool:
    return os.path.lexists(path) and stat.S_ISDIR(os.lstat(path).st_mode)


def _listening_sockets() -> set[str]:
    tables = [(name, TCP_LISTENING, 9) for name in ("tcp", "tcp6")]
    tables += [(name, UDP_BOUND, 9) for name in ("udp", "udp6")] + [("unix", UNIX_ACCEPTING, 6)]
    found = set()
    for name, wanted, inode in tables:
        try:
            with open("/proc/net/" + name, "rb") as file:
                rows = [line.split() for line in file]
        except OSError:
            continue
        found |= {row[inode] for row in rows if len(row) > inode and row[3] == wanted}
    return {"socket:[%s]" % each.decode(errors="replace") for each in found}


def _has_open(pid: int, sockets: set[str]) -> bool:
    folder = "/proc/%d/fd/" % pid
    try:
        # Without SYS_PTRACE, even root can look only into its own processes.
        owner = os.stat("/proc/%d" % pid)
        with ActingAs((owner.st_uid, owner.st_gid)):
            return any(_link(folder + name) in sockets for name in os.listdir(folder))
    except OSError:
        # A daemon that has dropped its privileges hides its files. Few others do.
        return bool(sockets)


def _program(pid: int) -> bytes:
    return read_proc(pid, "comm")


def _link(path: str) -> str:
    try:
        return os.readlink(path)
    except FileNotFoundError:
        return ""
