"""Runs an action's body in a warm worker process."""

import inspect
import os
import pickle
import sys
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

import cloudpickle

from ..errors import ConfigError
from ..managers.worker_wire import Call, CallResult, LogLine
from .declared import ActionSpec, new_request
from .in_process import timeout_error
from .pool import current_door


def pack_call(
    spec: ActionSpec,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    surround: tuple[str, object] | None,
) -> Call:
    try:
        body, arguments = cloudpickle.dumps(function), cloudpickle.dumps((args, kwargs))
    except Exception as error:
        raise ConfigError(
            f"action {spec.name!r} cannot be sent to a worker process ({error}). Pass it only "
            "what can be pickled, or give it in_process=True"
        ) from error
    import_path = _import_path(tuple(sys.path), _home_of(function))
    timed = bool(spec.timeout or spec.needs.apis)
    return Call(_shared(body), arguments, os.getcwd(), import_path, spec.timeout, timed, surround)


async def send_call(
    spec: ActionSpec, call: Call, log: Callable[[LogLine], None], age: float = 0.0
) -> CallResult:
    return await current_door().call(new_request(spec, age=age), call, log)


def unpack_result(spec: ActionSpec, result: CallResult) -> Any:
    if result.status == "timeout":
        raise timeout_error(spec)
    value = pickle.loads(result.payload)
    if result.status == "failed":
        raise value
    return value


@lru_cache(maxsize=16)
def _shared(body: bytes) -> bytes:
    """Thousands of waiting calls of one function keep one copy of it."""
    return body


@lru_cache(maxsize=16)
def _import_path(search_path: tuple[str, ...], home: str | None) -> tuple[str, ...]:
    return (*search_path, home) if home else search_path


def _home_of(function: Callable[..., Any]) -> str | None:
    """Prefect loads a deployed flow with its folder on the path, and then takes that off."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    return os.path.dirname(code.co_filename) if code else None
