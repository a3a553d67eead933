"""Appends rows to this process's own logs. A fault here never fails an action."""

import atexit
import os
import threading
from collections.abc import Mapping
from pathlib import Path

from pydantic_core import to_json

from ..notices import tell_once
from ..owner import current_owner
from .schema import table_folder, tangram_home
from .store import compact, prepare_home


class TelemetryWriter:
    def __init__(self, home: Path) -> None:
        self._home = home
        self._logs: dict[str, tuple[int, Path]] = {}
        self._lock = threading.RLock()
        try:
            prepare_home(home)
        except Exception as error:
            self._complain(error)

    def write(self, table: str, row: Mapping[str, object]) -> None:
        """One unbuffered write a row, so that a killed process loses nothing it finished."""
        try:
            line = _encode(row)
            with self._lock:
                descriptor, _ = self._logs.get(table) or self._open(table)
                if os.write(descriptor, line) < len(line):
                    # The disk is full. Later rows go to a new log, clear of this torn one.
                    os.close(self._logs.pop(table)[0])
        except (OSError, ValueError) as error:
            self._complain(error)

    def close(self) -> None:
        with self._lock:
            logs, self._logs = self._logs, {}
        for descriptor, _ in logs.values():
            os.close(descriptor)
        try:
            compact(self._home, finished={path for _, path in logs.values()})
        except Exception as error:
            self._complain(error)

    def _open(self, table: str) -> tuple[int, Path]:
        path = table_folder(self._home, table) / f"{current_owner()}-{os.urandom(4).hex()}.jsonl"
        self._logs[table] = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644), path
        return self._logs[table]

    def _complain(self, error: Exception) -> None:
        reason = error.strerror if isinstance(error, OSError) else error
        tell_once(f"Telemetry cannot be written under {self._home}: {reason}")


def _encode(row: Mapping[str, object]) -> bytes:
    try:
        return to_json(row, inf_nan_mode="null") + b"\n"
    except ValueError:
        return to_json({key: _encodable(value) for key, value in row.items()}) + b"\n"


def _encodable(value: object) -> object:
    """Text from a file name or a model can hold half a surrogate pair, which JSON cannot."""
    if isinstance(value, Mapping):
        return {_encodable(key): _encodable(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_encodable(each) for each in value]
    return value.encode(errors="replace").decode() if isinstance(value, str) else value


_writers: dict[tuple[int, Path], TelemetryWriter] = {}


def process_writer() -> TelemetryWriter:
    """The writer for TANGRAM_HOME, which all of this process's pools share."""
    key = os.getpid(), tangram_home()
    if key not in _writers:
        _writers[key] = TelemetryWriter(key[1])
    return _writers[key]


# Registered on import, and so run after the handlers that close pools.
@atexit.register
def close_writers() -> None:
    for key in [key for key in _writers if key[0] == os.getpid()]:
        _writers.pop(key).close()
