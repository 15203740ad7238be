"""The context of one run: its workspace, its processes, its secrets and its events."""

from __future__ import annotations

import os
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from msgspec import Struct, field
from msgspec.structs import replace

from meltano_dagster.errors import MeltanoDagsterError, PluginFailedError, Problem
from meltano_dagster.masking.escapes import plain
from meltano_dagster.masking.masker import Masker, public_names
from meltano_dagster.processes.cancellation import Cancellation
from meltano_dagster.processes.chain import Chain
from meltano_dagster.processes.guard import Command, Guard
from meltano_dagster.project.plugin import Plugin
from meltano_dagster.runtime.events import Event, Listener, Notice, Output, duration, masked
from meltano_dagster.runtime.logs import RunLog, log_path, prefixed
from meltano_dagster.runtime.rotation import ConfigFiles
from meltano_dagster.runtime.workspace import Workspace
from meltano_dagster.settings.resolver import ResolvedPlugin

if TYPE_CHECKING:
    from meltano_dagster.runtime.results import Result

OnResult = Callable[["RunContext", "Result"], None]

_RETRY_SECONDS = 0.25
_LEAST_REMINDER_SECONDS = 15


class _Audience(Struct):
    """Who hears of a run's events. All contexts of the run share it, from several threads."""

    listener: Listener
    log: RunLog | None = None
    warned: set[Problem] = field(default_factory=set)
    lock: threading.RLock = field(default_factory=threading.RLock)


class RunContext(Struct, frozen=True):
    """What each part of a run is given. `start` makes one, and its workspace never changes."""

    workspace: Workspace
    masker: Masker
    guard: Guard
    configs: ConfigFiles
    cancellation: Cancellation
    run_id: uuid.UUID
    trigger: str
    _audience: _Audience
    _exits: ExitStack
    installs: bool | None = None
    """Whether to install what is missing or outdated. By default, `auto_install` says."""
    reports_assets: bool = False
    """Whether events give each stream's columns and each of dbt's nodes, which costs time."""
    overhearer: Listener | None = None
    """Hears this context's events beside the run's listener."""
    on_result: OnResult | None = None
    """Takes each result, which is otherwise stored at once."""
    _is_quiet: bool = False

    @classmethod
    @contextmanager
    def start(
        cls,
        workspace: Workspace,
        listener: Listener,
        cancellation: Cancellation,
        *,
        run_id: uuid.UUID,
        trigger: str,
        installs: bool | None = None,
        reports_assets: bool = False,
    ) -> Iterator[RunContext]:
        """Begin a run. Leaving the block ends its processes and removes its private files."""
        masker = Masker(workspace.resolver.secrets(), public=public_names(workspace.project))
        with ExitStack() as exits:
            exits.enter_context(workspace)
            guard = exits.enter_context(Guard())
            # It ends before the guard removes its files.
            configs = exits.enter_context(ConfigFiles(guard, lambda event: context.emit(event)))
            masker.follow(configs.secrets)
            context: RunContext = cls(
                *(workspace, masker, guard, configs, cancellation, run_id, trigger),
                *(_Audience(listener), exits, installs, reports_assets),
            )
            try:
                yield context
            except MeltanoDagsterError as error:
                error.mask(masker.mask)
                raise

    def within(self, workspace: Workspace) -> RunContext:
        """A context of the same run for another workspace, such as one with a schedule's `env`."""
        if workspace is self.workspace:
            return self
        self.masker.add(workspace.resolver.secrets())
        return replace(self, workspace=self._exits.enter_context(workspace))

    def at_exit(self, action: Callable[[], None]) -> None:
        """Have something done as the run ends, while its processes can still be reached."""
        self._exits.callback(action)

    def reloaded(self) -> RunContext:
        """A context for the project as its files now stand, as after fetching a lock file."""
        return self.within(self.workspace.reloaded())

    def quiet(self) -> RunContext:
        """A context in which what plugins print is for debugging. A failure still quotes it."""
        return replace(self, _is_quiet=True)

    def emit(self, event: Event) -> None:
        """Mask an event, and hand it to the log and the listener."""
        if self._is_quiet and isinstance(event, Output):
            event = Notice("debug", event.text)
        event, audience = masked(event, self.masker), self._audience
        with audience.lock:
            fault = audience.log.write(event) if audience.log else None
            if fault:
                audience.listener(Notice("warning", fault, "log-not-written"))
            if self.overhearer:
                self.overhearer(event)
            audience.listener(event)

    def show_on_terminal(self, output: Output) -> None:
        """Show what must not be stored. Neither a log nor the listener gets it."""
        if os.isatty(2):
            with self._audience.lock:
                text = plain(self.masker.mask(output.text))
                sys.stderr.write(prefixed(f"{output.plugin} | ", text))

    def inform(self, text: str) -> None:
        self.emit(Notice("info", text))

    def warn(self, problem: Problem) -> None:
        with self._audience.lock:
            if problem not in self._audience.warned:
                self._audience.warned.add(problem)
                self.emit(Notice.of("warning", problem))

    def report(self, error: MeltanoDagsterError | Problem) -> None:
        """Show an error that stops one part of the work, while the rest goes on."""
        problems = (error,) if isinstance(error, Problem) else error.problems
        for problem in problems:
            self.emit(Notice.of("error", problem))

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
        options.setdefault("warn", lambda text: self.warn(Problem(text, code="unfinished-plugin")))
        return Chain(commands, self.guard, self.masker, self.cancellation, **options)

    def waiter(self, what: str) -> Callable[[], None]:
        """What to call between tries at a lock. It says what for, ever more seldom."""
        started = due = time.monotonic()

        def wait() -> None:
            nonlocal due
            now = time.monotonic()
            if now >= due:
                is_first, waited = due == started, now - started
                due = now + max(_LEAST_REMINDER_SECONDS, waited / 4)
                again = f"Still waiting for {what}, after {duration(waited)}."
                self.inform(f"Waiting for {what}." if is_first else again)
            self.cancellation.sleep(_RETRY_SECONDS)

        return wait

    @contextmanager
    def logged(self, name: str) -> Iterator[None]:
        """Copy events to an elt.log, and have a plugin's failure say where that is."""
        audience = self._audience
        if audience.log:
            yield
            return
        log = audience.log = RunLog(log_path(self.workspace.directory, name, str(self.run_id)))
        try:
            yield
        except MeltanoDagsterError as error:
            log.write(Notice("error", self.masker.mask(str(error)), error.problem.code))
            lacks_hint = not error.problem.hint
            if isinstance(error, PluginFailedError) and lacks_hint and log.path.exists():
                hint = f"Its whole output is in {log.path}"
                raise PluginFailedError(
                    str(error), hint, exit_code=error.exit_code, code=error.problem.code
                ) from None
            raise
        finally:
            audience.log = None
            log.close()
