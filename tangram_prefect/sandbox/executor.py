"""The executor: the first process of a sandbox, which runs commands and moves files for the host.

It is sent to the sandbox as source, and runs on whatever Python 3.7 or later it finds there. So it
is one file, and imports only what loads in a millisecond or two.

As process 1 it cannot be signalled from inside, and every orphan becomes its child. It reads
marshalled requests from standard input. Its replies are fixed headers and raw bytes, because the
host trusts nothing that comes out of a sandbox.
"""

from __future__ import annotations

import _signal as signal  # type: ignore[import-not-found]
import errno
import marshal
import os
import pwd
import resource
import select
import stat
import struct
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

    Identity = tuple[int, int, list[int], str]

REQUEST = struct.Struct("!I")
# Serial, flags, exit code or errno, CPU seconds, and the lengths of two parts that follow.
REPLY = struct.Struct("!IBidII")
FAILED, KILLED, TRUNCATED, LEFTOVERS, WRECKED = 1, 2, 4, 8, 16

CHUNK = 1 << 16
CANNOT_RUN = 126
SHELLS = ("/bin/bash", "/usr/bin/bash", "/bin/sh")

LINUX = sys.platform == "linux"
PR_SET_DUMPABLE, PR_SET_CHILD_SUBREAPER = 4, 36
# Linux ignores this limit, yet it is inherited through setsid, double forks and `env -i`. So we
# set it to a command's serial, and later know that command's processes by it.
RLIMIT_LOCKS = 10


class Capture:
    """A stream's head and tail. What falls between them is counted and dropped."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.head = bytearray()
        self.tail = bytearray()
        self.total = 0

    def add(self, data: bytes) -> None:
        self.total += len(data)
        room = self.limit - self.limit // 2 - len(self.head)
        self.head += data[:room]
        self.tail += data[room:]
        del self.tail[: max(0, len(self.tail) - self.limit // 2)]

    def value(self) -> bytes:
        dropped = self.total - self.limit
        gap = b"\n[%d bytes left out]\n" % dropped if dropped > 0 else b""
        return bytes(self.head + gap + self.tail)


class Job:
    def __init__(self, serial: int, limit: int) -> None:
        self.serial = serial
        self.pid = 0
        self.stdout, self.stderr = Capture(limit), Capture(limit)
        self.descriptors: list[int] = []
        self.killed = False


class Executor:
    def __init__(self) -> None:
        self.poller = select.poll()
        self.handlers: dict[int, Callable[[int], object]] = {}
        self.captures: dict[int, Capture] = {}
        self.unsent: dict[int, memoryview] = {}
        self.jobs: dict[int, Job] = {}
        self.inbox = bytearray()
        self.null = os.open(os.devnull, os.O_RDONLY)
        self.oom_score = open_oom_score()

    def serve(self) -> None:
        guard_self()
        woken, wake = os.pipe()
        os.set_blocking(wake, False)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        self.watch(woken, select.POLLIN, self.on_child_exit)
        self.watch(0, select.POLLIN, self.on_request)
        try:
            while True:
                for descriptor, _ in self.poller.poll():
                    if descriptor in self.handlers:
                        self.handlers[descriptor](descriptor)
        finally:
            self.kill(lambda: self.processes_of(None))

    def watch(self, descriptor: int, events: int, handler: Callable[[int], object]) -> None:
        self.handlers[descriptor] = handler
        self.poller.register(descriptor, events)

    def close(self, descriptor: int) -> None:
        self.poller.unregister(descriptor)
        del self.handlers[descriptor]
        self.captures.pop(descriptor, None)
        self.unsent.pop(descriptor, None)
        for job in self.jobs.values():
            if descriptor in job.descriptors:
                job.descriptors.remove(descriptor)
        os.close(descriptor)

    def on_request(self, descriptor: int) -> None:
        data = os.read(descriptor, CHUNK)
        if not data:
            sys.exit()
        self.inbox += data
        while len(self.inbox) >= REQUEST.size:
            end = REQUEST.size + REQUEST.unpack_from(self.inbox)[0]
            if len(self.inbox) < end:
                return
            operation, serial, arguments = marshal.loads(self.inbox[REQUEST.size : end])
            del self.inbox[:end]
            try:
                getattr(self, "do_" + operation)(serial, *arguments)
            except OSError as error:
                reply(serial, FAILED, error.errno or 0, str(error.strerror).encode())
            except ValueError as error:
                reply(serial, FAILED, errno.EINVAL, ascii(str(error)).encode())

    def do_hello(self, serial: int, env: Any, workdir: bytes, user: str, limit: int) -> None:
        self.env, self.workdir, self.limit = env, workdir, limit
        self.user = identify(user)
        self.env.setdefault(b"HOME", os.fsencode(self.user[3] if self.user else home_of_self()))
        self.make_folders(workdir)
        reply(serial)

    def do_run(
        self, serial: int, script: bytes, cwd: bytes, env: Any, user: str, stdin: bytes
    ) -> None:
        shell = next((path for path in SHELLS if os.access(path, os.X_OK)), None)
        if shell is None:
            return reply(serial, WRECKED, second=b"the sandbox has no shell left")
        try:
            identity = identify(user) if user else self.user
        except OSError as error:
            return reply(serial, FAILED, errno.EINVAL, str(error.strerror).encode())
        home = {b"HOME": os.fsencode(identity[3])} if user and identity else {}
        job = Job(serial, self.limit)
        theirs: list[int] = []
        try:
            if not cwd:
                self.make_folders(self.workdir)
            os.chdir(os.path.join(self.workdir, cwd))
            theirs.append(self.feed(job, stdin) if stdin else os.dup(self.null))
            for capture in (job.stdout, job.stderr):
                theirs.append(self.collect(job, capture))
            self.mark(serial)
            job.pid = spawn([shell, "-c", script], {**self.env, **home, **env}, theirs, identity)
            self.jobs[job.pid] = job
        except (OSError, ValueError) as error:
            for descriptor in job.descriptors:
                self.close(descriptor)
            message = "the command could not start: %s\n" % error
            reply(serial, LEFTOVERS, CANNOT_RUN, second=message.encode(errors="replace"))
        finally:
            self.set_oom_score(b"0")
            for descriptor in theirs:
                os.close(descriptor)
        return None

    def do_kill(self, serial: int, target: int) -> None:
        for job in self.jobs.values():
            if job.serial == target:
                job.killed = True
                self.kill(lambda: self.processes_of(job))  # noqa: B023
        reply(serial)

    def do_kill_all(self, serial: int) -> None:
        self.kill(lambda: self.processes_of(None))
        reply(serial)

    def do_pause(self, serial: int, target: int, paused: bool) -> None:
        for job in self.jobs.values():
            if job.serial == target and paused:
                freeze(lambda: self.processes_of(job))  # noqa: B023
            elif job.serial == target:
                send_all(self.processes_of(job), signal.SIGCONT)
        reply(serial)

    def do_pin(self, serial: int, cores: list[int]) -> None:
        os.sched_setaffinity(0, cores)
        for pid in self.processes_of(None) if has_children() else ():
            try:
                for thread in os.listdir("/proc/%d/task" % pid):
                    os.sched_setaffinity(int(thread), cores)
            except OSError:
                pass  # It has just exited.
        reply(serial)

    def do_write(self, serial: int, path: bytes, offset: int, data: bytes) -> None:
        path = os.path.join(self.workdir, path)
        is_new = not os.path.lexists(path)
        self.make_folders(os.path.dirname(path))
        with open_regular(path, os.O_WRONLY | os.O_CREAT | (0 if offset else os.O_TRUNC)) as file:
            if is_new and self.user:
                os.fchown(file.fileno(), *self.user[:2])
            file.seek(offset)
            file.write(data)
        reply(serial)

    def do_read(self, serial: int, path: bytes, offset: int, size: int, limit: int) -> None:
        with open_regular(os.path.join(self.workdir, path), os.O_RDONLY) as file:
            if os.fstat(file.fileno()).st_size > limit:
                raise OSError(errno.EFBIG, "")
            file.seek(offset)
            reply(serial, first=file.read(size) or b"")

    def make_folders(self, path: bytes) -> None:
        if not os.path.isdir(path):
            self.make_folders(os.path.dirname(path))
            if not os.path.isdir(path):  # It is there now if the path ends in "." or "..".
                os.mkdir(path)
                if self.user:
                    os.chown(path, *self.user[:2])

    def feed(self, job: Job, data: bytes) -> int:
        theirs, ours = os.pipe()
        os.set_blocking(ours, False)
        job.descriptors.append(ours)
        self.unsent[ours] = memoryview(data)
        self.watch(ours, select.POLLOUT, self.on_writable)
        return theirs

    def collect(self, job: Job, capture: Capture) -> int:
        ours, theirs = os.pipe()
        os.set_blocking(ours, False)
        job.descriptors.append(ours)
        self.captures[ours] = capture
        self.watch(ours, select.POLLIN, self.on_output)
        return theirs

    def on_writable(self, descriptor: int) -> None:
        data = self.unsent[descriptor]
        try:
            self.unsent[descriptor] = data[os.write(descriptor, data[:CHUNK]) :]
        except BlockingIOError:
            return
        except BrokenPipeError:
            self.unsent[descriptor] = data[:0]
        if not self.unsent[descriptor]:
            self.close(descriptor)

    def on_output(self, descriptor: int) -> bool:
        """Returns whether there may be more to read."""
        try:
            data = os.read(descriptor, CHUNK)
        except BlockingIOError:
            return False
        if not data:
            self.close(descriptor)
        elif descriptor in self.captures:
            self.captures[descriptor].add(data)
        return bool(data)

    def on_child_exit(self, descriptor: int) -> None:
        os.read(descriptor, CHUNK)
        ended, leftovers = [], LEFTOVERS
        try:
            while True:
                pid, status, usage = os.wait4(-1, os.WNOHANG)
                if not pid:
                    break
                if pid in self.jobs:
                    ended.append((self.jobs[pid], status, usage.ru_utime + usage.ru_stime))
        except ChildProcessError:
            leftovers = 0
        for job, status, cpu in ended:
            self.finish(job, status, cpu, leftovers)

    def finish(self, job: Job, status: int, cpu: float, flags: int) -> None:
        for descriptor in list(job.descriptors):
            if descriptor in self.unsent:
                self.close(descriptor)
                continue
            # A pipe holds 1 MiB at most. Anything after that comes from a background process,
            # whose output we go on reading and dropping, so that it neither blocks nor dies.
            for _ in range(17):
                if not self.on_output(descriptor):
                    break
            self.captures.pop(descriptor, None)
        del self.jobs[job.pid]
        signalled = os.WIFSIGNALED(status)
        if job.killed and signalled:
            flags |= KILLED
        if max(job.stdout.total, job.stderr.total) > self.limit:
            flags |= TRUNCATED
        code = 128 + os.WTERMSIG(status) if signalled else os.WEXITSTATUS(status)
        reply(job.serial, flags, code, job.stdout.value(), job.stderr.value(), cpu)

    def mark(self, serial: int) -> None:
        """Set what the next child inherits: its mark, and the OOM killer's preference."""
        self.set_oom_score(b"1000")
        if LINUX:
            try:
                resource.setrlimit(RLIMIT_LOCKS, (serial, resource.getrlimit(RLIMIT_LOCKS)[1]))
            except (OSError, ValueError):
                pass  # Its session and its ancestry still tell most of a command's processes.

    def set_oom_score(self, score: bytes) -> None:
        try:
            os.write(self.oom_score, score)
        except OSError:
            pass

    def processes_of(self, job: Job | None) -> set[int]:
        """The live processes that a job started, or with None, all but ourselves."""
        if not LINUX:
            return {-pid for pid in self.jobs if job is None or job.pid == pid}
        children, sessions, dead = process_table()
        everyone = descendants(children, children.get(os.getpid(), []))
        if job is not None:
            roots = [
                pid for pid in everyone if sessions[pid] == job.pid or mark_of(pid) == job.serial
            ]
            everyone = descendants(children, roots)
        return everyone - dead

    def kill(self, find: Callable[[], set[int]]) -> None:
        """Return once they are all dead. If that never happens, the host destroys the sandbox."""
        while True:
            doomed = freeze(find)
            send_all(doomed, signal.SIGKILL)
            if not doomed or not LINUX:
                return
            time.sleep(0.001)


def reply(
    serial: int,
    flags: int = 0,
    code: int = 0,
    first: bytes = b"",
    second: bytes = b"",
    cpu: float = 0.0,
) -> None:
    data = memoryview(
        REPLY.pack(serial, flags, code, cpu, len(first), len(second)) + first + second
    )
    while data:
        data = data[os.write(1, data) :]


def guard_self() -> None:
    """Keep commands out of our memory and descriptors, and adopt their orphans."""
    if LINUX:
        try:
            import ctypes
        except ImportError:
            return
        prctl = ctypes.CDLL(None).prctl
        prctl(PR_SET_DUMPABLE, 0, 0, 0, 0)
        prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def open_oom_score() -> int:
    try:
        return os.open("/proc/self/oom_score_adj", os.O_WRONLY)
    except OSError:
        return -1


def spawn(argv: Any, env: Any, streams: list[int], identity: Identity | None) -> int:
    python_ignores = (signal.SIGPIPE, signal.SIGXFSZ)
    if identity is None and hasattr(os, "posix_spawn"):
        moves = [(os.POSIX_SPAWN_DUP2, source, target) for target, source in enumerate(streams)]
        return os.posix_spawn(
            argv[0], argv, env, file_actions=moves, setsid=True, setsigdef=python_ignores
        )
    pid = os.fork()
    if pid:
        return pid
    try:
        os.setsid()
        for target, source in enumerate(streams):
            os.dup2(source, target)
        for number in python_ignores:
            signal.signal(number, signal.SIG_DFL)
        if identity:
            os.setgroups(identity[2])
            os.setgid(identity[1])
            os.setuid(identity[0])
        os.execve(argv[0], argv, env)
    except BaseException as error:
        os.write(2, ("the command could not start: %s\n" % error).encode(errors="replace"))
    finally:
        os._exit(CANNOT_RUN)


def identify(user: str) -> Identity | None:
    """The ids and home for Docker's `user[:group]`, or None if that is who we are."""
    if not user:
        return None
    import grp

    name, _, group = user.partition(":")
    try:
        entry = pwd.getpwuid(int(name)) if name.isdigit() else pwd.getpwnam(name)
        uid, gid, home = entry.pw_uid, entry.pw_gid, entry.pw_dir
        groups = os.getgrouplist(entry.pw_name, gid)
    except KeyError:
        if not name.isdigit():
            raise OSError(errno.EINVAL, "the sandbox has no user %a" % name) from None
        uid, gid, home, groups = int(name), 0, "/", []
    if group:
        try:
            gid, groups = int(group) if group.isdigit() else grp.getgrnam(group).gr_gid, []
        except KeyError:
            raise OSError(errno.EINVAL, "the sandbox has no group %a" % group) from None
    return None if (uid, gid) == (os.getuid(), os.getgid()) else (uid, gid, groups, home)


def home_of_self() -> str:
    try:
        return pwd.getpwuid(os.getuid()).pw_dir
    except KeyError:
        return "/"


def open_regular(path: bytes, flags: int) -> Any:
    """A pipe or a device in a file's place must not make us wait, or read without end."""
    descriptor = os.open(path, flags | os.O_NONBLOCK | os.O_NOCTTY, 0o644)
    mode = os.fstat(descriptor).st_mode
    if not stat.S_ISREG(mode):
        os.close(descriptor)
        raise OSError(errno.EISDIR if stat.S_ISDIR(mode) else errno.EINVAL, "")
    return open(descriptor, "wb" if flags & os.O_WRONLY else "rb")


def has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def process_table() -> tuple[dict[int, list[int]], dict[int, int], set[int]]:
    """Each process's children, each one's session, and those that are already dead."""
    children: dict[int, list[int]] = {}
    sessions, dead = {}, set()
    for name in filter(str.isdigit, os.listdir("/proc")):
        fields = read_proc(int(name), "stat").rpartition(b")")[2].split()
        if fields:
            children.setdefault(int(fields[1]), []).append(int(name))
            sessions[int(name)] = int(fields[3])
            # A process whose first thread has exited shows as a zombie while the others run.
            if fields[0] in (b"Z", b"X") and int(fields[17]) <= 1:
                dead.add(int(name))
    return children, sessions, dead


def descendants(children: dict[int, list[int]], roots: list[int]) -> set[int]:
    found, frontier = set(), list(roots)
    while frontier:
        pid = frontier.pop()
        if pid not in found:
            found.add(pid)
            frontier += children.get(pid, [])
    return found


def mark_of(pid: int) -> int | None:
    words = read_proc(pid, "limits").partition(b"Max file locks")[2].split()
    return int(words[0]) if words and words[0].isdigit() else None


def read_proc(pid: int, name: str) -> bytes:
    try:
        with open("/proc/%d/%s" % (pid, name), "rb", buffering=0) as file:
            return file.read(CHUNK)
    except OSError:
        return b""


def freeze(find: Callable[[], set[int]]) -> set[int]:
    """Stop processes until no new one appears, so that forking cannot outrun us."""
    stopped: set[int] = set()
    while True:
        fresh = find() - stopped
        if not fresh:
            return stopped
        send_all(fresh, signal.SIGSTOP)
        stopped |= fresh


def send_all(pids: set[int], number: int) -> None:
    for pid in pids:
        try:
            os.kill(pid, number)
        except OSError:
            pass


if __name__ == "__main__":
    Executor().serve()
