"""A live sandbox on its node: commands, files, and whose fault it is when it breaks."""

import asyncio
import errno
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from ..errors import ConfigError, InfrastructureError, SandboxLostError, blame_agent
from ..loops import to_the_end
from ..managers.clock import TimeoutClock
from ..managers.cpu import thread_counts
from ..scheduling.resources import Grant, format_bytes
from .backend import Death, Enclosure
from .channel import TRANSFER_CHUNK, ChannelClosedError, Reply
from .executor import FAILED, KILLED, LEFTOVERS, TRUNCATED, WRECKED
from .messages import Command, ExecResult, Status

START_SECONDS = 120
# How long the executor may take over anything but a command, before we give the sandbox up.
ANSWER_SECONDS = 30


@dataclass(slots=True)
class Execution:
    """A command while it runs, and then what it cost."""

    grant: Grant
    clock: TimeoutClock
    began: Callable[[], None]
    serial: int | None = None
    paused: bool = False
    cpu_seconds: float | None = None


class Session:
    def __init__(self, enclosure: Enclosure) -> None:
        self.enclosure = enclosure
        self.background_cpu_seconds: float | None = None
        self.death: tuple[Death, str] | None = None
        self._running: dict[str, Execution] = {}
        self._transfers = 0
        self._leftovers = False
        self._placement: object = None
        self._placing = asyncio.Lock()
        self._cpu_reading = 0.0
        self._oom_kills = 0
        self._autopsy: asyncio.Future[tuple[Death, str]] | None = None
        self._destruction: asyncio.Future[None] | None = None

    async def start(self) -> None:
        box = self.enclosure
        try:
            async with asyncio.timeout(START_SECONDS):
                # Cut short, a start could go on to create something that nobody would remove.
                await to_the_end(box.start())
                env = _encode_env({**box.env, **box.spec.env})
                workdir = _encode(box.workdir)
                reply = await box.channel.call("hello", env, workdir, box.user, box.spec.max_output)
        except ChannelClosedError:
            death, evidence = await self._examine()
            hint = "; it needs more memory" if death == "out_of_memory" else ""
            problem = f"its executor stopped ({evidence}){hint}"
        except TimeoutError:
            problem = f"it did not answer in {START_SECONDS} s"
        except OSError as error:
            problem = str(error)
        else:
            if not reply.flags & FAILED:
                self._cpu_since_last_reading()
                return
            problem = f"{box.workdir}: {_text(reply.first)}"
        of_image = f" of {box.image!r}" if box.image else ""
        raise InfrastructureError(f"a {box.backend} sandbox{of_image} could not start: {problem}")

    async def close(self) -> None:
        if self._destruction is None:
            self._note_background_use()
            self._destruction = asyncio.ensure_future(self.enclosure.destroy())
        await to_the_end(self._destruction)

    async def run(self, command: Command, execution: Execution) -> ExecResult:
        if command.user not in (None, "root", "0") and not self.enclosure.can_switch_user:
            backend = self.enclosure.backend
            raise ConfigError(f"user={command.user!r}: a {backend} sandbox has only one user")
        if not self._running:
            self._note_background_use()
        self._running[execution.grant.action_id] = execution
        try:
            await self._place()
            reply = await self._execute(command, execution)
            return await self._interpret(reply, execution)
        except ChannelClosedError:
            return await self._result_of_death(execution)
        finally:
            del self._running[execution.grant.action_id]
            # The command has its outcome by now; a broken sandbox is the next one's concern.
            with suppress(ChannelClosedError, InfrastructureError):
                await self._place()

    async def regrant(self, execution: Execution) -> None:
        """The cores of a running command have changed. With none, it is suspended."""
        with suppress(ChannelClosedError):
            self._pause_if_coreless(execution)
            await self._place()

    async def write(self, path: str, data: bytes) -> None:
        for offset in range(0, len(data) or 1, TRANSFER_CHUNK):
            await self._transfer("write", path, offset, data[offset : offset + TRANSFER_CHUNK])

    async def read(self, path: str) -> bytes:
        limit = self.enclosure.spec.max_transfer
        data = bytearray()
        while len(data) <= limit:
            chunk = await self._transfer("read", path, len(data), TRANSFER_CHUNK, limit)
            data += chunk
            if len(chunk) < TRANSFER_CHUNK and len(data) <= limit:
                return bytes(data)
        raise self._file_error(errno.EFBIG, path)

    async def kill_processes(self) -> None:
        with suppress(SandboxLostError):
            await self._ask("kill_all")
            self._leftovers = False

    async def _execute(self, command: Command, execution: Execution) -> Reply:
        grant = execution.grant
        env = {**thread_counts(grant.cpus), **self.enclosure.spec.env, **command.env}
        user = command.user if self.enclosure.can_switch_user else None
        script, cwd = _encode(command.script), _encode(command.cwd or "")
        execution.serial, reply = self.enclosure.channel.request(
            "run", script, cwd, _encode_env(env), user or "", command.stdin
        )
        execution.began()
        execution.clock.start(lambda: self._kill(execution, reply))
        try:
            self._pause_if_coreless(execution)
            return await asyncio.shield(reply)
        except asyncio.CancelledError:
            self._kill(execution, reply)
            self._leftovers = True
            await to_the_end(asyncio.wait([reply]))
            raise
        finally:
            execution.clock.stop()
            used = self._cpu_since_last_reading()
            if used is None and reply.done() and not reply.exception():
                used = reply.result().cpu_seconds
            execution.cpu_seconds = used

    def _kill(self, execution: Execution, reply: asyncio.Future[Reply]) -> None:
        with suppress(ChannelClosedError):
            self.enclosure.channel.request("kill", execution.serial)
            timer = asyncio.get_running_loop().call_later(ANSWER_SECONDS, self._give_up)
            reply.add_done_callback(lambda _: timer.cancel())

    def _give_up(self) -> None:
        self.enclosure.channel.close(garbled=True)

    def _pause_if_coreless(self, execution: Execution) -> None:
        if execution.serial and execution.paused == bool(execution.grant.cores):
            execution.paused = not execution.paused
            self.enclosure.channel.request("pause", execution.serial, execution.paused)

    async def _interpret(self, reply: Reply, execution: Execution) -> ExecResult:
        if reply.flags & FAILED:
            raise ConfigError(_text(reply.first))
        if reply.flags & WRECKED:
            return ExecResult("sandbox_lost", stderr=_text(reply.second))
        self._leftovers = bool(reply.flags & LEFTOVERS)
        status: Status = "exited"
        if reply.flags & KILLED:
            status = "timeout"
        elif await self._hit_memory_limit(reply.code) and reply.code:
            status = "out_of_memory"
        code = None if status == "timeout" else reply.code
        truncated = bool(reply.flags & TRUNCATED)
        return ExecResult(status, code, _text(reply.first), _text(reply.second), truncated)

    async def _hit_memory_limit(self, exit_code: int) -> bool:
        """Whether the kernel has killed anything in the sandbox since we last looked."""
        if "memory" not in self.enclosure.cgroup.folders and exit_code != 137:
            return False  # Asking the engine instead is slow.
        before = self._oom_kills
        self._oom_kills = max(before, await self.enclosure.oom_kills())
        return self._oom_kills > before

    async def _result_of_death(self, execution: Execution) -> ExecResult:
        first_to_see = self._autopsy is None
        death, evidence = await self._examine()
        if death == "killed":
            raise self._fault(evidence)
        if execution.clock.expired:
            return ExecResult("timeout")
        if death == "out_of_memory" and first_to_see:
            return ExecResult("out_of_memory", stderr="the sandbox ran out of memory")
        return ExecResult("sandbox_lost", stderr=f"the sandbox is lost ({evidence})")

    async def _examine(self) -> tuple[Death, str]:
        """Find out, once, why the channel closed, and make sure that nothing runs on."""
        self._autopsy = self._autopsy or asyncio.ensure_future(self._find_cause())
        return await to_the_end(self._autopsy)

    async def _find_cause(self) -> tuple[Death, str]:
        closed = self.enclosure.channel.closed
        if self._destruction:
            return "killed", "it was closed while in use"
        death, evidence = await self.enclosure.cause_of_death()
        if closed and closed.garbled:
            death, evidence = "wrecked", "its executor stopped making sense"
        elif (self.enclosure.cgroup.oom_kills() or 0) > self._oom_kills:
            death = "out_of_memory"
        self.death = death, evidence
        with suppress(InfrastructureError):
            await self.close()
        return self.death

    def _fault(self, evidence: str) -> InfrastructureError:
        backend = self.enclosure.backend
        return InfrastructureError(f"a {backend} sandbox was stopped from outside ({evidence})")

    async def _transfer(self, operation: str, path: str, *arguments: object) -> bytes:
        reply = await self._ask(operation, _encode(path), *arguments)
        if reply.flags & FAILED:
            raise self._file_error(reply.code, path)
        return reply.first

    def _file_error(self, number: int, path: str) -> OSError:
        limit = format_bytes(self.enclosure.spec.max_transfer)
        reasons = {
            errno.EFBIG: f"Larger than max_transfer ({limit})",
            errno.EINVAL: "Not a regular file",
        }
        return blame_agent(OSError(number, reasons.get(number) or os.strerror(number), path))

    async def _ask(self, operation: str, *arguments: object) -> Reply:
        self._transfers += 1
        timer = asyncio.get_running_loop().call_later(ANSWER_SECONDS, self._give_up)
        try:
            await self._place()
            return await self.enclosure.channel.call(operation, *arguments)
        except ChannelClosedError:
            death, evidence = await self._examine()
            if death == "killed":
                raise self._fault(evidence) from None
            raise SandboxLostError(f"the sandbox is lost ({evidence})") from None
        finally:
            timer.cancel()
            self._transfers -= 1
            with suppress(ChannelClosedError, InfrastructureError):
                await self._place()

    async def _place(self) -> None:
        """Put the sandbox on its commands' cores, or with none running, behind everyone else."""
        box = self.enclosure
        async with self._placing:
            if box.channel.closed:
                raise box.channel.closed
            granted = {core for each in self._running.values() for core in each.grant.cores}
            # The executor shares the sandbox's priority, and must stay quick to move files.
            low_priority = not granted and self._leftovers and not self._transfers
            placement = granted or box.cores, low_priority
            needless = box.cpu.costly and not granted and not self._leftovers
            if placement == self._placement or needless:
                return
            self._placement = None
            try:
                await box.cpu.confine(*placement)
            except (OSError, InfrastructureError) as error:
                await self._raise_if_dying()
                raise InfrastructureError(f"could not set a sandbox's cores: {error}") from error
            self._placement = placement

    async def _raise_if_dying(self) -> None:
        """A container's cgroup goes before its connection does."""
        async with asyncio.timeout(ANSWER_SECONDS):
            await self.enclosure.channel.call("kill", 0)

    def _note_background_use(self) -> None:
        if (used := self._cpu_since_last_reading()) is not None:
            self.background_cpu_seconds = (self.background_cpu_seconds or 0.0) + used

    def _cpu_since_last_reading(self) -> float | None:
        if (total := self.enclosure.cgroup.cpu_seconds()) is None:
            return None
        used, self._cpu_reading = total - self._cpu_reading, total
        return used


def _encode(text: str) -> bytes:
    try:
        return text.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        return text.encode(errors="replace")


def _encode_env(env: dict[str, str]) -> dict[bytes, bytes]:
    return {_encode(name): _encode(value) for name, value in env.items()}


def _text(data: bytes) -> str:
    return data.decode(errors="replace")
