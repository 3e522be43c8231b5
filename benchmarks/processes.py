"""Processes that have a time limit, and leave nothing running."""

import os
import signal
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

PASSED = "passed"
GRACE_SECONDS = 10  # for an interrupted process to say where it was, or which tests had failed


@contextmanager
def started(command: list, **options) -> Iterator[subprocess.Popen]:
    """A process that is killed on the way out, with every process that it has started."""
    with subprocess.Popen(command, start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def run_until(deadline: float, command: list, **options) -> str:
    """Run a command until ``time.monotonic()`` reaches the deadline, and give ``PASSED`` or what went wrong."""
    with started(command, **options) as process:
        try:
            status = process.wait(deadline - time.monotonic())
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                process.wait(GRACE_SECONDS)
            return "OUT OF TIME"
    if status < 0:
        return f"CRASHED ({signal.strsignal(-status)})"
    if status > 0:
        return "FAILED"
    return PASSED
