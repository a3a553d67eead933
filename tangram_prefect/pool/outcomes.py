"""The one status in which an exception ends an action."""

import asyncio

from ..errors import InfrastructureError, RefusedError
from .door import Outcome


def outcome_of(error: BaseException) -> Outcome:
    if isinstance(error, asyncio.CancelledError | KeyboardInterrupt | GeneratorExit):
        return Outcome("cancelled")
    if isinstance(error, RefusedError):
        return Outcome("refused", str(error))
    if isinstance(error, InfrastructureError):
        return Outcome("infrastructure_error", str(error))
    return Outcome("failed", repr(error))
