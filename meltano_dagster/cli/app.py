"""What the commands share: the project that they act on, and how a run is shown and stopped."""

from __future__ import annotations

import os
import signal
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import FrameType
from typing import Any

import click
from msgspec import Struct, field

from meltano_dagster.cli.reporter import Reporter
from meltano_dagster.errors import (
    ConfigurationError,
    Location,
    MeltanoDagsterError,
    Problem,
    RunCancelledError,
)
from meltano_dagster.processes.cancellation import Cancellation
from meltano_dagster.project.entries import Schedule
from meltano_dagster.project.project import MeltanoProject, find_root
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.runtime.events import Notice
from meltano_dagster.runtime.workspace import NO_ENVIRONMENT, Workspace
from meltano_dagster.settings.resolver import Inputs


class StopSignals(Struct):
    """The handlers that turn a signal into a request to stop."""

    first: int | None = None
    """The one that stopped the run, which decides the exit code."""

    @contextmanager
    def cancelling(self, cancellation: Cancellation) -> Iterator[None]:
        def stop(number: int, _: FrameType | None) -> None:
            self.first = self.first or number
            if number == signal.SIGINT:
                cancellation.request("Ctrl-C")
                # A second one kills us, and then the guard ends the rest.
                signal.signal(number, signal.SIG_DFL)
            else:
                cancellation.request(signal.Signals(number).name)

        numbers = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Under nohup it must stay ignored.
            numbers.append(signal.SIGHUP)
        before = {number: signal.signal(number, stop) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)


class App(Struct):
    """One invocation of the command line: its global options, and its reporter."""

    cwd: Path = field(default_factory=Path.cwd)
    environment: str | None = None
    env_file: Path | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    """The project's own settings, as options give them."""
    schedule: Schedule | None = None
    reporter: Reporter = field(default_factory=Reporter)
    _signals: StopSignals = field(default_factory=StopSignals)
    _exits: ExitStack = field(default_factory=ExitStack)
    _shown: set[str] = field(default_factory=set)

    @classmethod
    def from_options(
        cls,
        *,
        environment: str | None,
        no_environment: bool,
        cwd: Path | None,
        env_file: Path | None,
        log_level: str | None,
        log_format: str | None,
    ) -> App:
        cwd = cwd or Path.cwd()
        app = cls(
            cwd,
            NO_ENVIRONMENT if no_environment else environment,
            env_file and cwd / env_file,
            {"cli.log_level": log_level, "cli.log_format": log_format},
        )
        app.reporter.configure(log_level, log_format)
        return app

    def close(self) -> None:
        self._exits.close()

    def workspace(self, *, use_default_environment: bool = True, warn: bool = True) -> Workspace:
        """Open the project. As in Meltano, commands that edit it skip the default environment."""
        if self.env_file and not self.env_file.exists():
            raise ConfigurationError("The file does not exist.", location=Location(self.env_file))
        shell = dict(os.environ)
        workspace = Workspace(
            MeltanoProject(find_root(self.cwd, shell)),
            self.environment,
            use_default_environment,
            Inputs(shell=shell, options=dict(self.settings)),
            self.env_file,
            self.cwd,
        ).for_schedule(self.schedule)
        self._exits.enter_context(workspace)
        settings = workspace.resolver.settings
        self.reporter.configure(settings["cli.log_level"], settings["cli.log_format"])
        for problem in workspace.project.warnings if warn else ():
            self.warn(problem)
        return workspace

    @contextmanager
    def run_context(
        self,
        workspace: Workspace,
        *,
        timeout: float | None = None,
        run_id: uuid.UUID | None = None,
        installs: bool | None = None,
    ) -> Iterator[RunContext]:
        cancellation = Cancellation(timeout)
        trigger = workspace.inputs.shell.get("MELTANO_JOB_TRIGGER") or "cli"
        started = RunContext.start(
            workspace,
            self.reporter.show,
            cancellation,
            run_id=run_id or uuid.uuid4(),
            trigger=trigger,
            installs=installs,
        )
        with self._signals.cancelling(cancellation), started as context:
            try:
                yield context
            finally:
                self.reporter.summarize()

    def inform(self, text: str) -> None:
        self.reporter.show(Notice("info", text))

    def warn(self, problem: Problem) -> None:
        notice = Notice.of("warning", problem)
        if notice.text not in self._shown:
            self._shown.add(notice.text)
            self.reporter.show(notice)

    def fail(self, error: MeltanoDagsterError) -> int:
        """Show the error, and return the exit code for it."""
        self.reporter.fail(error)
        number = self._signals.first
        return 128 + number if number and isinstance(error, RunCancelledError) else 1


pass_app = click.make_pass_decorator(App)
