"""The watch on Celery's workers, which ends a step whose worker dies or whose run is terminated.

dagster-celery waits for ever for the result of a dead worker, and lets a terminated run's steps
finish. So each of our steps reports that it is alive, through Celery's result backend, and the run
listens. Asking the worker would not do: one that is shutting down answers nobody while it finishes.
"""

from __future__ import annotations

import itertools
import math
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import dagster as dg
from msgspec import Struct

from meltano_dagster.errors import ConfigurationError, MeltanoDagsterError
from meltano_dagster.orchestration.internals import CELERY_TASK, CeleryWatch, with_celery_watch

SILENCE_TAG = "meltano/worker_silence_seconds"

_BEAT_SECONDS = 2
_SILENCE_SECONDS = 30
# Between taking a step and its first beat, a worker loads the definitions.
_STARTING_SECONDS = 300
_BEAT = "meltano_beat"


@contextmanager
def heartbeat() -> Iterator[None]:
    """Report that this step is alive until the block ends, if it runs on a Celery worker."""
    celery = sys.modules.get("celery")
    task = celery and celery.current_app.current_task
    if not (task and task.name == CELERY_TASK):
        yield
        return
    request, ended = task.request, threading.Event()  # `task.request` is each thread's own.

    def beat() -> None:
        for number in itertools.count():
            with suppress(Exception):  # Each backend has its own errors. The next beat may pass.
                task.backend.store_result(request.id, {_BEAT: number}, "STARTED", request=request)
            if ended.wait(_BEAT_SECONDS):
                return

    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()  # A late beat would replace the task's result.


@cache  # Dagster merges two projects' definitions only if they hold the very same executor.
def watching_workers(executor: dg.ExecutorDefinition, resource_key: str) -> dg.ExecutorDefinition:
    """The executor, with a watch on the steps that use the resource if it is Celery's."""

    def watch_of(run: dg.DagsterRun) -> CeleryWatch:
        silence = _silence_seconds(run)
        return lambda result, resources, fail: (
            _WatchedResult(result, silence, fail) if resource_key in resources else result
        )

    return with_celery_watch(executor, watch_of)


class _WatchedResult(Struct):
    """The part of Celery's `AsyncResult` that dagster-celery uses."""

    result: Any
    silence: int
    fail: Callable[[Exception], str]
    _last_sign: Any = None
    _patience: int = 0
    _deadline: float = math.inf
    _is_lost: bool = False

    def ready(self) -> bool:
        if self.result.ready():
            return True
        # There is none while the task is in the queue, where it may wait for any time.
        if (sign := self.result.info) != self._last_sign:
            is_beat = isinstance(sign, dict) and _BEAT in sign
            self._patience = self.silence if is_beat else max(self.silence, _STARTING_SECONDS)
            self._last_sign, self._deadline = sign, time.monotonic() + self._patience
        self._is_lost = time.monotonic() > self._deadline
        return self._is_lost

    def get(self) -> Any:
        if not self._is_lost:
            return self.result.get()
        self.revoke()  # It may only be cut off.
        message = (
            "The Celery worker of this step has given no sign of life for "
            f"{self._patience} seconds. Re-execute the run from its failure, to resume from "
            "the saved state."
        )
        return [self.fail(MeltanoDagsterError(message))]

    def revoke(self) -> None:
        # This signal raises in the task, so the step stops its plugins in order and saves state.
        self.result.revoke(terminate=True, signal="SIGUSR1")


def _silence_seconds(run: dg.DagsterRun) -> int:
    text, least = run.tags.get(SILENCE_TAG, str(_SILENCE_SECONDS)).strip(), 3 * _BEAT_SECONDS
    if not text.isdecimal() or int(text) < least:
        raise ConfigurationError(
            f"The tag {SILENCE_TAG} is '{text}'.", f"Give a whole number, {least} or more."
        )
    return int(text)
