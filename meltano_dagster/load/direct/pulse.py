"""The progress of a direct copy, which goes on being reported while a database is awaited."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterable

from meltano_dagster.load.transfer.progress import PROGRESS_SECONDS, WAITING_SECONDS
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.runtime.events import Progress, StreamProgress, StreamResult


class Pulse:
    """A thread that reports the rows so far several times a second, for as long as `with` lasts."""

    def __init__(
        self, context: RunContext, label: str, started: float, done: Iterable[StreamResult] = ()
    ) -> None:
        self._context, self._label, self._started = context, label, started
        self._streams = {each.name: _progress(each, None) for each in done if each.rows}
        self._awaited: str | None = None
        self._since = time.monotonic()
        self._has_ended = threading.Event()
        self._thread = threading.Thread(target=self._report, name="progress", daemon=True)

    def __enter__(self) -> Pulse:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._has_ended.set()
        self._thread.join()

    @property
    def waited_seconds(self) -> float:
        return time.monotonic() - self._since

    def wait_for(self, plugin: str) -> None:
        """Say that a wait begins, for this plugin's database."""
        self._awaited, self._since = plugin, time.monotonic()

    def note(self, result: StreamResult, expected: int) -> None:
        others = {name: each for name, each in self._streams.items() if name != result.name}
        self._streams = {**others, result.name: _progress(result, expected)}

    def _report(self) -> None:
        while not self._has_ended.wait(PROGRESS_SECONDS):
            awaited = self._awaited if self.waited_seconds >= WAITING_SECONDS else None
            seconds = time.monotonic() - self._started
            self._context.emit(Progress(self._label, seconds, self._streams, awaited))


def _progress(result: StreamResult, expected: int | None) -> StreamProgress:
    rows = result.rows or 0
    rate = rows / max(result.seconds or 0, PROGRESS_SECONDS)
    return StreamProgress(rows, rate, expected if expected and expected >= rows else None)
