"""One run: the processes that it starts, the secrets that it hides and the events that it emits."""

from __future__ import annotations

import threading
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from meltano_dagster.errors import MeltanoDagsterError, PluginFailedError, Problem
from meltano_dagster.masking.masker import Masker
from meltano_dagster.processes.cancellation import Cancellation
from meltano_dagster.processes.chain import Chain
from meltano_dagster.processes.guard import Command, Guard
from meltano_dagster.project.entries import Schedule
from meltano_dagster.project.plugin import Plugin
from meltano_dagster.runtime.events import Emit, Event, Notice, Output
from meltano_dagster.runtime.logs import RunLog, log_path
from meltano_dagster.runtime.workspace import Workspace
from meltano_dagster.settings.resolver import ResolvedPlugin

_RETRY_SECONDS = 0.25


@dataclass
class RunContext:
    """Leaving the `with` block ends whatever the run started and removes its private files."""

    workspace: Workspace
    listener: Emit
    cancellation: Cancellation = field(default_factory=Cancellation)
    run_id: uuid.UUID = field(default_factory=uuid.uuid4)
    trigger: str = "cli"
    installs: bool | None = None
    """Whether to install what is missing or outdated. By default, `auto_install` says."""

    def __enter__(self) -> RunContext:
        self.masker = Masker(self.workspace.resolver.secrets())
        self._lock = threading.RLock()
        self._log: RunLog | None = None
        self._is_quiet = False
        self._warned: set[Problem] = set()
        self._exits = ExitStack()
        self.guard = self._exits.enter_context(Guard())
        return self

    def __exit__(self, *_: object) -> None:
        self._exits.close()
        self.workspace.close()

    def reload(self) -> None:
        """Go on with the project as its files now stand, as after fetching a lock file."""
        self._switch_to(self.workspace.reloaded())

    @contextmanager
    def on_schedule(self, schedule: Schedule | None) -> Iterator[None]:
        """For a while, resolve settings with a schedule's `env`."""
        before = self.workspace
        try:
            if schedule:
                self._switch_to(before.for_schedule(schedule))
            yield
        finally:
            self.workspace.close()
            self.workspace = before

    @contextmanager
    def quietly(self) -> Iterator[None]:
        """Make what plugins print a matter for debugging. A failure still gives the last lines."""
        self._is_quiet = True
        try:
            yield
        finally:
            self._is_quiet = False

    def emit(self, event: Event) -> None:
        if self._is_quiet and isinstance(event, Output):
            event = Notice("debug", event.text)
        with self._lock:  # Shards report from several threads.
            if self._log and (fault := self._log.write(event)):
                self.listener(Notice("warning", fault))
            self.listener(event)

    def inform(self, text: str) -> None:
        self.emit(Notice("info", text))

    def warn(self, problem: Problem) -> None:
        if problem not in self._warned:
            self._warned.add(problem)
            self.emit(Notice("warning", str(problem)))

    def report(self, error: MeltanoDagsterError | Problem) -> None:
        """Show an error that stops one part of the work, while the rest goes on."""
        self.emit(Notice("error", str(error)))

    def resolve(self, plugin: Plugin, pipeline: Mapping[str, str] | None = None) -> ResolvedPlugin:
        return self.register(self.workspace.resolver.plugin(plugin, pipeline))

    def register(self, resolved: ResolvedPlugin) -> ResolvedPlugin:
        """Resolve all of a plugin's settings now, and from here on mask its secrets."""
        resolved.settings.values(extras=None)
        self.masker.add(resolved.secrets())
        self.warn_of_settings()
        return resolved

    def warn_of_settings(self) -> None:
        for problem in list(self.workspace.resolver.warnings):
            self.warn(problem)

    def chain(self, commands: Sequence[Command], **options: Any) -> Chain:
        options.setdefault("log", lambda name, text: self.emit(Output(name, text)))
        options.setdefault("warn", lambda text: self.warn(Problem(text)))
        return Chain(commands, self.guard, self.masker, self.cancellation, **options)

    def waiter(self, what: str) -> Callable[[], None]:
        """What to call between tries at a lock. It says once what the run is waiting for."""
        announced = False

        def wait() -> None:
            nonlocal announced
            if not announced:
                announced = True
                self.inform(f"Waiting for {what}.")
            self.cancellation.sleep(_RETRY_SECONDS)

        return wait

    @contextmanager
    def logged(self, name: str) -> Iterator[None]:
        """Copy events to an elt.log, and have a plugin's failure say where that is."""
        if self._log:
            yield
            return
        log = self._log = RunLog(log_path(self.workspace.directory, name, str(self.run_id)))
        try:
            yield
        except MeltanoDagsterError as error:
            log.write(Notice("error", str(error)))
            if (
                isinstance(error, PluginFailedError)
                and not error.problem.hint
                and log.path.exists()
            ):
                hint = f"Its whole output is in {log.path}"
                raise PluginFailedError(str(error), hint, exit_code=error.exit_code) from None
            raise
        finally:
            self._log = None
            log.close()

    def _switch_to(self, workspace: Workspace) -> None:
        self.masker.add(workspace.resolver.secrets())
        self.workspace.close()
        self.workspace = workspace
