"""Running the runtime inside a Dagster step.

The work runs in a thread of its own. Dagster terminates a step by raising in its main thread at
any point, and that must become an orderly stop rather than land in the middle of saving state.
"""

from __future__ import annotations

import queue
import re
import sys
import threading
import traceback
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import dagster as dg

from meltano_dagster.errors import ConfigurationError, MeltanoDagsterError, RunCancelledError
from meltano_dagster.masking.escapes import plain
from meltano_dagster.processes.cancellation import POLL_SECONDS, Cancellation
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.runtime.events import DbtNodeEnded, Event, LoadEnded, Notice, Output
from meltano_dagster.runtime.logs import prefixed
from meltano_dagster.runtime.workspace import Workspace

TRIGGER = "dagster"
Context = dg.OpExecutionContext | dg.AssetExecutionContext

# Dagster's event log takes a thousand times longer over a line than stderr does.
_MOST_PLUGIN_LINES = 20
_LONGEST_LINE = 2000
_SERIOUS_LINE = re.compile(
    r"^.{0,80}?\b(?:WARN(?:ING)?|(ERROR|CRITICAL|FATAL))\b(?!=).*", re.MULTILINE
)


class DagsterExecutionInterruptedError(dg.DagsterError, dg.DagsterExecutionInterruptedError):
    """An interrupt that is not retried, as a plain one is: Dagster lets its own errors through.

    It has the plain one's name, which is how the multiprocess executor knows an interrupt.
    """


@contextmanager
def as_failure() -> Iterator[None]:
    try:
        yield
    except (dg.DagsterExecutionInterruptedError, KeyboardInterrupt):
        raise DagsterExecutionInterruptedError("The step was stopped.") from None
    except MeltanoDagsterError as error:
        retries = not isinstance(error, ConfigurationError)
        raise dg.Failure(str(error), allow_retries=retries) from None


class Step:
    """One piece of work in a thread, whose events go to the step's log or to its caller."""

    def __init__(self, context: Context, workspace: Workspace) -> None:
        self._context = context
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._lines_left = _MOST_PLUGIN_LINES
        self._error: BaseException | None = None
        self._workspace = workspace
        self._cancellation = Cancellation()

    def run(self, work: Callable[[RunContext], None]) -> Iterator[LoadEnded | DbtNodeEnded]:
        """Yield results as they come, and then raise whatever the work raised."""
        ended = threading.Event()
        threading.Thread(target=self._work, args=(work, ended), daemon=True).start()
        try:
            while not (ended.is_set() and self._events.empty()):
                try:
                    event = self._events.get(timeout=POLL_SECONDS)
                except queue.Empty:
                    continue
                if isinstance(event, Notice):
                    self._log(event)
                elif isinstance(event, LoadEnded | DbtNodeEnded):
                    yield event
        except BaseException:
            self._stop(ended)
            raise
        if self._error:
            raise self._error

    def _log(self, notice: Notice) -> None:
        getattr(self._context.log, notice.level)(notice.text)

    def _stop(self, ended: threading.Event) -> None:
        """Wait for the plugins to end, and tell what went wrong meanwhile, such as saving state."""
        self._cancellation.request("Dagster")
        ended.wait()
        if self._error and not isinstance(self._error, RunCancelledError):
            self._events.put(Notice("error", str(self._error)))
        while not self._events.empty():
            if isinstance(event := self._events.get(), Notice):
                self._log(event)

    def _work(self, work: Callable[[RunContext], None], ended: threading.Event) -> None:
        started = RunContext.start(
            self._workspace,
            self._listen,
            self._cancellation,
            run_id=_run_id(self._context),
            trigger=TRIGGER,
            reports_assets=True,
        )
        try:
            with started as run_context, _masked_surprises():
                work(run_context)
        except BaseException as error:  # noqa: BLE001  (Raised again in the step's own thread.)
            self._error = error
        finally:
            ended.set()

    def _listen(self, event: Event) -> None:
        if isinstance(event, Output):
            output = Output(event.plugin, plain(event.text))
            sys.stderr.write(prefixed(f"{output.plugin} | ", output.text))
            sys.stderr.flush()
            self._pass_on_serious_lines(output)
        elif not (isinstance(event, Notice) and event.level == "debug"):
            self._events.put(event)

    def _pass_on_serious_lines(self, output: Output) -> None:
        for match in _SERIOUS_LINE.finditer(output.text) if self._lines_left > 0 else ():
            text = f"{output.plugin}: {match[0][:_LONGEST_LINE]}"
            self._events.put(Notice("error" if match[1] else "warning", text))
            self._lines_left -= 1
            if self._lines_left == 0:
                self._events.put(Notice("info", "Further warnings from plugins are in stderr."))
                break


@contextmanager
def _masked_surprises() -> Iterator[None]:
    """Dagster stores a traceback as it is. The run masks our errors, so any other becomes one."""
    try:
        yield
    except MeltanoDagsterError:
        raise
    except Exception:  # noqa: BLE001
        raise MeltanoDagsterError(traceback.format_exc()) from None


def _run_id(context: Context) -> uuid.UUID:
    """The same for every step of a run, which is how its shards know each other."""
    name = op_context(context).run_id
    with suppress(ValueError):
        return uuid.UUID(name)
    return uuid.uuid5(uuid.NAMESPACE_OID, name)


def op_context(context: Context) -> dg.OpExecutionContext:
    return (
        context.op_execution_context if isinstance(context, dg.AssetExecutionContext) else context
    )
