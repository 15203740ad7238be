"""What the commands share: the project that they act on, and how a run is shown and stopped."""

from __future__ import annotations

import os
import signal
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType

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
from meltano_dagster.runtime.workspace import Workspace
from meltano_dagster.settings.resolver import Inputs


class App(Struct):
    """One invocation of the command line: the options that commands share, and its reporter."""

    cwd: Path = field(default_factory=Path.cwd)
    environment: str | None = None
    env_file: Path | None = None
    log_level: str | None = None
    log_format: str | None = None
    database_uri: str | None = None
    installs: bool | None = None
    only_install: bool = False
    schedule: Schedule | None = None
    reporter: Reporter = field(default_factory=Reporter)
    _stop_signal: int | None = None
    """The one that stopped the run, which decides the exit code."""
    _shown: set[str] = field(default_factory=set)

    def workspace(self, *, use_default_environment: bool = True, warn: bool = True) -> Workspace:
        """Open the project. As in Meltano, commands that edit it skip the default environment."""
        env_file = self.env_file and self.cwd / self.env_file
        if env_file and not env_file.exists():
            raise ConfigurationError("The file does not exist.", location=Location(env_file))
        shell = dict(os.environ)
        given = {
            "cli.log_level": self.log_level,
            "cli.log_format": self.log_format,
            "database_uri": self.database_uri or None,
        }
        workspace = Workspace(
            MeltanoProject(find_root(self.cwd, shell)),
            self.environment,
            use_default_environment,
            Inputs(shell=shell, options=given),
            env_file,
            self.cwd,
        ).for_schedule(self.schedule)
        click.get_current_context().with_resource(workspace)
        settings = workspace.resolver.settings
        self.reporter.configure(settings["cli.log_level"], settings["cli.log_format"])
        for problem in workspace.project.warnings if warn else ():
            self.warn(problem)
        return workspace

    @contextmanager
    def run_context(self, workspace: Workspace | None = None) -> Iterator[RunContext]:
        """A run, by default in the project's usual workspace. It ends with a summary."""
        workspace = workspace or self.workspace()
        cancellation = Cancellation()
        started = RunContext.start(
            workspace,
            self.reporter.show,
            cancellation,
            run_id=uuid.uuid4(),
            trigger=workspace.inputs.shell.get("MELTANO_JOB_TRIGGER") or "cli",
            installs=self.only_install or self.installs,
        )
        with self._signals_cancel(cancellation), started as context:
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
        number = self._stop_signal
        return 128 + number if number and isinstance(error, RunCancelledError) else 1

    @contextmanager
    def _signals_cancel(self, cancellation: Cancellation) -> Iterator[None]:
        """Turn a signal into a request to stop."""

        def stop(number: int, _: FrameType | None) -> None:
            self._stop_signal = self._stop_signal or number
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


pass_app = click.make_pass_decorator(App)
