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
from functools import cache, partial
from typing import Any

import dagster as dg
from msgspec import Struct

from meltano_dagster.errors import ConfigurationError, MeltanoDagsterError
from meltano_dagster.orchestration.internals import (
    celery_internals,
    fail_step,
    module_of,
    resources_of_step,
    wrapped_executor,
)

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
    if not (task and task.name == "execute_plan"):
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
    if module_of(executor) != "dagster_celery.executor":
        return executor
    # Not the name that it was configured with: a load tells by this where it runs.
    return wrapped_executor(executor, "celery", lambda own: _WatchingExecutor(own, resource_key))


class _WatchingExecutor(dg.Executor):
    """dagster-celery's executor, with a watch on each step that uses the resource."""

    def __init__(self, celery: Any, resource_key: str) -> None:
        self._resource_key = resource_key
        self._retries, self.app_args = celery.retries, celery.app_args

    @property
    def retries(self) -> Any:
        return self._retries

    def execute(self, plan_context: Any, execution_plan: Any) -> Iterator[dg.DagsterEvent]:
        loop, submit = celery_internals()
        silence = _silence_seconds(plan_context.dagster_run)

        def watched(app: Any, context: Any, step: Any, queue: str, rank: int, known: Any) -> Any:
            result = submit(app, context, step, queue, rank, known)
            if self._resource_key not in resources_of_step(plan_context, step):
                return result
            return _WatchedResult(result, silence, partial(fail_step, self, context, step, known))

        yield from loop(plan_context, execution_plan, watched)


class _WatchedResult(Struct):
    """The part of Celery's `AsyncResult` that dagster-celery uses."""

    result: Any
    silence: int
    fail: Callable[[Exception], dg.DagsterEvent]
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
        return [dg.serialize_value(self.fail(MeltanoDagsterError(message)))]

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
