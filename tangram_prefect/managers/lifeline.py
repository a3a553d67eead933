"""Ties a child process's life to its pool's."""

import ctypes
import fcntl
import os
import signal
import sys

_PR_SET_CHILD_SUBREAPER = 36


def die_with_pool(lifeline: int) -> None:
    """Have the kernel kill our whole group when the pool's end of a pipe closes."""
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
    if sys.platform == "linux":
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        # Adopt orphans, so that a timeout finds what the action detached.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
