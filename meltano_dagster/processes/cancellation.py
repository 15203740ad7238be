"""A request to stop, which a signal handler or another thread can make."""

from __future__ import annotations

import time

from meltano_dagster.errors import RunCancelledError

POLL_SECONDS = 0.05


class Cancellation:
    """Whether a run has been asked to stop, and by what.

    Running code polls this, so that no exception ever lands in the middle of its work. It takes no
    lock: a signal handler that waited for one held by its own thread would hang.
    """

    def __init__(self, timeout: float | None = None) -> None:
        self._reason: str | None = None
        self._timeout = timeout
        self._started = time.monotonic()
        self._outer: Cancellation | None = None

    def limited(self, timeout: float | None, *, elapsed: float = 0.0) -> Cancellation:
        """The same for a part of the run with its own timeout, of which `elapsed` is gone."""
        if timeout is None:
            return self
        inner = Cancellation(timeout)
        inner._outer, inner._started = self, inner._started - elapsed
        return inner

    def request(self, reason: str) -> None:
        """Ask to stop. `reason` completes the sentence "The run was stopped by ..."."""
        self._reason = self._reason or reason

    @property
    def reason(self) -> str | None:
        if self._timeout is not None and time.monotonic() - self._started >= self._timeout:
            self.request(f"its timeout of {self._timeout:g} s")
        return self._reason or (self._outer.reason if self._outer else None)

    def raise_if_requested(self) -> None:
        if self.reason:
            raise RunCancelledError(f"The run was stopped by {self.reason}.")

    def sleep(self, seconds: float) -> None:
        """Wait, but raise as soon as a stop is requested."""
        deadline = time.monotonic() + seconds
        self.raise_if_requested()
        while (remaining := deadline - time.monotonic()) > 0:
            time.sleep(min(remaining, POLL_SECONDS))
            self.raise_if_requested()
