"""Taking turns with other processes, by a lock that ends with its holder."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path


def take_lock(path: Path, wait: Callable[[], None]) -> AbstractContextManager[object]:
    """Lock `path` now, and return what releases it. `wait` runs between tries, and may raise."""
    from filelock import FileLock, Timeout

    lock = FileLock(path)
    while True:
        try:
            return lock.acquire(blocking=False)
        except Timeout:
            pass
        wait()
