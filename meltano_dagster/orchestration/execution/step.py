"""The step: a run's work inside Dagster, with its log, its progress and its stopping.

The work runs in a thread of its own. Dagster terminates a step by raising in its main thread at
any point, and that must become an orderly stop rather than land in the middle of saving state.
"""

from __future__ import annotations

import os
import queue
import re
import sys
import threading
import time
import traceback
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

import dagster as dg
from msgspec.structs import replace

from meltano_dagster.errors import (
    ConfigurationError,
    MeltanoDagsterError,
    Problem,
    RunCancelledError,
    Warn,
)
from meltano_dagster.masking.escapes import plain
from meltano_dagster.orchestration.internals import (
    DagsterExecutionInterruptedError,
    module_of,
    run_launcher_name,
)
from meltano_dagster.processes.cancellation import POLL_SECONDS, Cancellation
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.runtime.events import (
    DbtNodeEnded,
    Event,
    LoadEnded,
    Notice,
    Output,
    Progress,
    duration,
)
from meltano_dagster.runtime.logs import prefixed
from meltano_dagster.runtime.results import Result, store
from meltano_dagster.runtime.workspace import Workspace
from meltano_dagster.storage.buckets import SCHEMES

TRIGGER = "dagster"

# Dagster's event log takes a thousand times longer over a line than stderr does.
_MOST_PLUGIN_LINES = 20
_LONGEST_LINE = 2000
_SERIOUS_LINE = re.compile(
    r"^.{0,80}?\b(?:WARN(?:ING)?|(ERROR|CRITICAL|FATAL))\b(?!=).*", re.MULTILINE
)
# The Singer SDK says so of any stream that resumes, on every run, and no setting changes it.
_ROUTINE_WARNING = "Stream is assumed to be unsorted"
# Each report of progress waits a quarter of the time so far: 20 in five minutes, and 46 in a day.
_PROGRESS_GROWTH = 1.25
_LEAST_PROGRESS_SECONDS = 2
_MOST_PROGRESS_STREAMS = 10

# These run everything on the machine of the code location.
_LOCAL_LAUNCHERS = ("DefaultRunLauncher", "SyncInMemoryRunLauncher")
_LOCAL_EXECUTORS = module_of(dg.in_process_executor)


@contextmanager
def as_failure() -> Iterator[None]:
    """Turn our errors into Dagster's. Neither a wrong config nor a timeout is worth a retry."""
    try:
        yield
    except (dg.DagsterExecutionInterruptedError, KeyboardInterrupt):
        raise DagsterExecutionInterruptedError("The step was stopped.") from None
    except MeltanoDagsterError as error:
        retries = not isinstance(error, ConfigurationError | RunCancelledError)
        text = str(Notice.of("error", error.problem))
        metadata = {"meltano/code": error.problem.code}
        raise dg.Failure(text, metadata, allow_retries=retries) from None


def refuse_state_that_would_be_lost(
    context: dg.OpExecutionContext, workspace: Workspace, warn: Warn
) -> None:
    """Refuse state on a disk, unless every step of every run is known to see that disk."""
    if workspace.storage.is_shared or workspace.project.annotations.shared_disk:
        return
    hint = (
        "Set database_uri to a PostgreSQL database, and keep state there or in an object store. "
        "If they do all see one disk, say so at the top of meltano.yml: "
        "`annotations: {dagster: {shared_disk: true}}`."
    )
    executor = context.job_def.executor_def
    if module_of(executor) != _LOCAL_EXECUTORS:
        raise ConfigurationError(
            f"The {executor.name} executor may run steps on several machines, which cannot share "
            "this project's state and locks.",
            hint,
            code="state-not-shared",
        )
    if not (platform := _platform_with_own_disks(context.instance)):
        return
    cause = f"{platform} may give each run a disk of its own"
    if str(workspace.resolver.state_backend().get("uri")).partition("://")[0] not in SCHEMES:
        raise ConfigurationError(
            f"{cause}, on which this project's state would be lost.", hint, code="state-not-shared"
        )
    message = f"{cause}, so that runs share their state, but no locks or history."
    warn(Problem(message, hint, code="state-not-shared"))


def _platform_with_own_disks(instance: dg.DagsterInstance) -> str | None:
    if os.environ.get("DAGSTER_CLOUD_DEPLOYMENT_NAME"):
        return "Dagster+"
    launcher = run_launcher_name(instance)
    if launcher and launcher not in _LOCAL_LAUNCHERS:
        return f"The {launcher}"
    return None


class ProgressReports:
    """The few reports of a load's progress that are worth an event in Dagster's log."""

    def __init__(self) -> None:
        self._last: dict[str, tuple[float, Mapping[str, int]]] = {}

    def report(self, progress: Progress) -> str | None:
        seconds, rows = self._last.get(progress.label, (0.0, {}))
        due = max(seconds + _LEAST_PROGRESS_SECONDS, seconds * _PROGRESS_GROWTH)
        if progress.seconds < due or (progress.rows == rows and not progress.awaited):
            return None
        self._last[progress.label] = progress.seconds, progress.rows
        moved = [name for name, each in progress.streams.items() if each.rows != rows.get(name)]
        lines = [f"{name}: {progress.streams[name]}" for name in moved[-_MOST_PROGRESS_STREAMS:]]
        if more := len(moved) - len(lines):
            lines.append(f"and {more:,} more")
        total = f"{sum(progress.rows.values()):,} rows in {duration(progress.seconds)}"
        waiting = f", and is waiting for '{progress.awaited}'" if progress.awaited else ""
        return "\n".join([f"{progress.label} has sent {total}{waiting}.", *lines])


class Step:
    """One piece of work in a thread, whose events go to the step's log or to its caller."""

    def __init__(
        self,
        context: dg.OpExecutionContext,
        workspace: Workspace,
        run_id: uuid.UUID,
        secrets: Sequence[str],
        timeout: float | None,
    ) -> None:
        """`secrets` are masked beside the workspace's own. `timeout` is for the whole run."""
        self._context = context
        self._run_id = run_id
        self._secrets = secrets
        self._events: queue.SimpleQueue[Notice | Result | DbtNodeEnded] = queue.SimpleQueue()
        self._lines_left = _MOST_PLUGIN_LINES
        self._error: BaseException | None = None
        self._workspace = workspace
        self._progress = ProgressReports()
        elapsed = _seconds_running(context) if timeout else 0
        self._cancellation = Cancellation().limited(timeout, elapsed=elapsed)

    def run(self, work: Callable[[RunContext], None]) -> Iterator[Result | DbtNodeEnded]:
        """Yield results as they come, and then raise whatever the work raised."""
        ended = threading.Event()
        thread = threading.Thread(target=self._work, args=(work, ended), daemon=True)
        try:
            thread.start()
            # Python 3.11 can raise an interrupt outside a `try` whose body is a loop.
            yield from self._results(ended)
        except BaseException:
            self._cancellation.request("Dagster")
            if thread.ident:
                self._wait_for_the_end(ended)
            raise
        if self._error:
            raise self._error

    def _results(self, ended: threading.Event) -> Iterator[Result | DbtNodeEnded]:
        while not (ended.is_set() and self._events.empty()):
            try:
                event = self._events.get(timeout=POLL_SECONDS)
            except queue.Empty:
                continue
            if isinstance(event, Notice):
                self._log(event)
            else:
                yield event

    def _log(self, notice: Notice) -> None:
        getattr(self._context.log, notice.level)(str(notice))

    def _wait_for_the_end(self, ended: threading.Event) -> None:
        """Wait for the plugins to end, and tell what went wrong meanwhile, such as saving state."""
        ended.wait()
        if self._error and not isinstance(self._error, RunCancelledError):
            self._events.put(_notice_of(self._error))
        while not self._events.empty():
            if isinstance(event := self._events.get(), Notice):
                self._log(event)

    def _work(self, work: Callable[[RunContext], None], ended: threading.Event) -> None:
        started = RunContext.start(
            self._workspace,
            self._listen,
            self._cancellation,
            run_id=self._run_id,
            trigger=TRIGGER,
            reports_assets=True,
        )
        try:
            with started as run_context, _masked_surprises():
                run_context.masker.add(self._secrets)
                work(replace(run_context, on_result=self._keep))
        except BaseException as error:  # noqa: BLE001  (Raised again in the step's own thread.)
            self._error = error
        finally:
            ended.set()

    def _keep(self, context: RunContext, result: Result) -> None:
        store(context, result)
        self._events.put(result)

    def _listen(self, event: Event) -> None:
        if isinstance(event, Output):
            output = Output(event.plugin, plain(event.text))
            sys.stderr.write(prefixed(f"{output.plugin} | ", output.text))
            sys.stderr.flush()
            self._pass_on_serious_lines(output)
        elif isinstance(event, Progress):
            if text := self._progress.report(event):
                self._events.put(Notice("info", text))
        elif isinstance(event, LoadEnded):
            if event.timing:
                self._events.put(Notice("info", f"{event.label}: {event.timing}"))
        elif isinstance(event, DbtNodeEnded) or event.level != "debug":
            self._events.put(event)

    def _pass_on_serious_lines(self, output: Output) -> None:
        if self._lines_left == 0:
            return
        for match in _SERIOUS_LINE.finditer(output.text):
            if _ROUTINE_WARNING in match[0]:
                continue
            text = f"{output.plugin}: {match[0][:_LONGEST_LINE]}"
            self._events.put(Notice("error" if match[1] else "warning", text, "plugin-output"))
            self._lines_left -= 1
            if self._lines_left == 0:
                self._events.put(Notice("info", "Further warnings from plugins are in stderr."))
                break


def _notice_of(error: BaseException) -> Notice:
    if isinstance(error, MeltanoDagsterError):
        return Notice.of("error", error.problem)
    return Notice("error", str(error), "failed")


@contextmanager
def _masked_surprises() -> Iterator[None]:
    """Turn any other error into one of ours, which is masked: Dagster stores its traceback."""
    try:
        yield
    except MeltanoDagsterError:
        raise
    except Exception:  # noqa: BLE001
        raise MeltanoDagsterError(traceback.format_exc()) from None


def _seconds_running(context: dg.OpExecutionContext) -> float:
    record = context.instance.get_run_record_by_id(context.run_id)
    return time.time() - record.start_time if record and record.start_time else 0


def run_id_of(context: dg.OpExecutionContext) -> uuid.UUID:
    """The ID of the step's run. All of its steps have the same, so shards know each other."""
    name = context.run_id
    with suppress(ValueError):
        return uuid.UUID(name)
    return uuid.uuid5(uuid.NAMESPACE_OID, name)
