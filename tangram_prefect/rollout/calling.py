"""Calls a user's agent or task, whether it is async or blocking."""

import inspect
from collections.abc import Callable
from typing import Any

from ..loops import in_thread
from ..sandbox.handle import BlockingSandbox, Sandbox


async def call_with_box(
    function: Callable[..., Any],
    box: Sandbox,
    before: tuple[object, ...] = (),
    after: tuple[object, ...] = (),
) -> Any:
    """Blocking code gets a thread, and the sandbox's blocking form."""
    if any(map(inspect.iscoroutinefunction, (function, inspect.unwrap(function)))):
        return await function(*before, box, *after)
    return await in_thread(function, *before, BlockingSandbox(box), *after)
