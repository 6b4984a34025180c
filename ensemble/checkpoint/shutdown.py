"""Interpreter shutdown: a hook that can still use threads, and a non-zero exit code for errors that cannot be raised.

PRIVATE INTERFACES: this is the only module of the package that uses private names of `threading` and `atexit`.
"""

import atexit
import gc
import io
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

_failed_process_ids: set[int] = set()  # a forked child does not inherit its parent's failure


def report_failure(message: str) -> None:
    """Print message to stderr, and make this process exit with code 1."""
    _failed_process_ids.add(os.getpid())
    with suppress(OSError, ValueError):  # stderr may be closed, or on the full disk
        print(f"CheckpointManager: {message}", file=sys.stderr, flush=True)


def register_shutdown_hook(hook: Callable[[], None]) -> None:
    """Call `hook` at thread shutdown. `atexit` is too late for an upload, which starts threads and submits tasks."""

    def run_hook() -> None:
        atexit.register(_exit_if_failed)  # registered last, so it is the first `atexit` handler to run
        hook()

    threading._register_atexit(run_hook)  # type: ignore[attr-defined]


def _exit_if_failed() -> None:
    """Only `os._exit` can change the exit code now. It skips `atexit` handlers and flushes no file, so do both."""
    if os.getpid() not in _failed_process_ids:
        return
    atexit.unregister(_exit_if_failed)
    atexit._run_exitfuncs()
    for instance in gc.get_objects():
        if issubclass(type(instance), io.IOBase):
            with suppress(Exception):
                instance.flush()
    os._exit(1)
