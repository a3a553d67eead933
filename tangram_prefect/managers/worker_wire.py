"""The messages between a pool and its worker processes, which run the user's own trusted code."""

import pickle
import struct
from dataclasses import dataclass

LENGTH = struct.Struct("!Q")

# What a worker sends: each message is a tuple that starts with one of these.
STARTED, LOGGED, RETURNED, RAISED = range(4)


@dataclass(slots=True)
class Call:
    """A function to run in a worker. Only its body and arguments travel, never the flow."""

    function: bytes
    arguments: bytes
    directory: str
    import_path: tuple[str, ...]
    timeout: float | None
    # Timeouts and rate windows start with the body, after the imports that loading it needs.
    announce_start: bool
    # A context manager to run it in, as "module:name", with its one argument.
    surround: tuple[str, object] | None = None


@dataclass(slots=True)
class CallResult:
    status: str
    # The pickled return value or exception.
    payload: bytes = b""
    error: str | None = None
    exec_seconds: float = 0.0
    cpu_seconds: float | None = None


@dataclass(slots=True)
class LogLine:
    logger: str
    level: int
    message: str


def frame(message: object) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return LENGTH.pack(len(data)) + data
