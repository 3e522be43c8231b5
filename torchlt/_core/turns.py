"""A lock that a thread's own helper threads cannot deadlock on."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_PATIENCE = 1.0  # seconds


class Turns:
    """Users' code runs while the lock is held, and may start threads that call us and then wait for them.

    So a thread goes ahead without its turn if the holder does nothing but wait for other threads.
    """

    def __init__(self) -> None:
        self._reset()
        if sys.platform != "win32":  # a DataLoader's forked worker inherits the lock, and not its holder
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._lock = threading.RLock()
        self._holder = 0

    @contextmanager
    def one(self) -> Iterator[None]:
        lock = self._lock
        while not lock.acquire(timeout=_PATIENCE):
            if self._holder_waits():
                yield
                return
        self._holder = threading.get_ident()
        try:
            yield
        finally:
            lock.release()

    def _holder_waits(self) -> bool:
        frame = sys._current_frames().get(self._holder)
        return frame is not None and frame.f_code.co_filename == threading.__file__
