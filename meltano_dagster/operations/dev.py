"""`dev`: Dagster's UI on a project, kept up to date with the project's files."""

from __future__ import annotations

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from msgspec import Struct, field

from meltano_dagster.errors import (
    ConfigurationError,
    MeltanoDagsterError,
    Problem,
    RunCancelledError,
)
from meltano_dagster.files import read_json, write_atomically
from meltano_dagster.operations.prepare import prepare
from meltano_dagster.processes.guard import Command
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.runtime.events import Notice
from meltano_dagster.runtime.workspace import Workspace

CODE_LOCATION_MODULE = "meltano_dagster.orchestration.definitions.code_location"
ENV_FILE_VARIABLE = "MELTANO_DAGSTER_ENV_FILE"
PROBLEMS_VARIABLE = "MELTANO_DAGSTER_PROBLEMS_FILE"
# Dagster would advise `dg dev`, which needs a project of Python files, and repeat our own error.
WARNING_FILTERS = ",ignore:Function `dev_command`,ignore:Error loading repository location"

_PROBLEMS_FILE = "problems.json"
_WATCH_SECONDS = 1.0
_STOP_POLL_SECONDS = 0.25
_SHUTDOWN_SECONDS = 60
# Once no run is left. The web server would wait for a reload to end, which nobody now needs.
_SERVER_SECONDS = 3
_RELOAD_SECONDS = 600

_ERROR = "... on PythonError { message errorChain { error { message } } }"
_OUTCOME = (
    f"{_ERROR} ... on Workspace "
    f"{{ locationEntries {{ loadStatus locationOrLoadError {{ {_ERROR} }} }} }}"
)
_STATUS = f"{{ workspaceOrError {{ {_OUTCOME} }} }}"
_RELOAD = f"mutation {{ reloadWorkspace {{ {_OUTCOME} }} }}"

_DBT_SUFFIXES = (".sql", ".yml", ".yaml", ".py", ".csv", ".md")
_WRITTEN_BY_DBT = ("target", "logs", "dbt_packages")
_NEVER_DBT_SOURCE = ("node_modules", "venv", "__pycache__")

Process = subprocess.Popen[bytes]
Versions = dict[Path, tuple[int, int]]


class Snapshot(Struct, frozen=True):
    """The size and time of each watched file. Two are equal while nothing has changed."""

    project: Versions
    dbt: Versions

    @classmethod
    def take(cls, workspace: Workspace, dbt_directories: Iterable[Path]) -> Snapshot:
        return cls(_versions(_project_files(workspace)), _versions(_dbt_files(dbt_directories)))


def _project_files(workspace: Workspace) -> Iterator[Path]:
    project = workspace.project
    yield from (*project.files, workspace.dotenv_path)
    for pattern in ("plugins/*/*.lock", *project.include_patterns):
        yield from project.root.glob(pattern)


def _dbt_files(directories: Iterable[Path]) -> Iterator[Path]:
    for directory in directories:
        for folder, folders, names in os.walk(directory):
            # Further down, `logs` may well be a folder of models.
            skipped = _NEVER_DBT_SOURCE + (_WRITTEN_BY_DBT if "dbt_project.yml" in names else ())
            folders[:] = [f for f in folders if not f.startswith(".") and f not in skipped]
            visible = (name for name in names if not name.startswith("."))
            yield from (Path(folder, name) for name in visible if name.endswith(_DBT_SUFFIXES))


def _versions(paths: Iterable[Path]) -> Versions:
    versions = {}
    for path in paths:
        with suppress(OSError):
            status = path.stat()
            versions[path] = (status.st_size, status.st_mtime_ns)
    return versions


def dagster_home(workspace: Workspace) -> Path:
    """DAGSTER_HOME, or else a folder under `.meltano`, so that runs outlast a restart."""
    if named := workspace.inputs.shell.get("DAGSTER_HOME"):
        return workspace.cwd / named
    home = workspace.directory / "dagster" / "home"
    if not (home / "dagster.yaml").exists():
        write_atomically(
            home / "dagster.yaml", "telemetry: {enabled: false}\nnux: {enabled: false}\n"
        )
    return home


class DevRuns(Protocol):
    """The runs in Dagster's home, which only the layer above can open."""

    def interrupt(self, session: int) -> bool: ...

    def end_abandoned(self, *, as_failed: bool) -> list[str]: ...


class DevServer(Struct):
    """`dagster dev` on a project, and the watch on the project's files."""

    context: RunContext
    host: str
    port: int
    shown: set[str] = field(default_factory=set)
    """The project's problems that the user has been told of."""

    def raise_if_port_is_taken(self) -> None:
        family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
        try:
            socket.create_server((self.host, self.port), family=family).close()
        except OSError as error:
            raise ConfigurationError(
                f"Dagster cannot listen on {self.url}: {error.strerror}.",
                "Choose another port with --port.",
            ) from None

    @property
    def url(self) -> str:
        return f"http://{f'[{self.host}]' if ':' in self.host else self.host}:{self.port}"

    def serve(self, dbt_directories: Sequence[Path], runs: DevRuns) -> None:
        """Run until cancelled, and leave no run unfinished."""
        context = self.context
        if lost := runs.end_abandoned(as_failed=True):
            context.warn(
                Problem(
                    "These runs had lost their process, and are marked as failed: "
                    f"{', '.join(lost)}.",
                    "Launch them again, and they resume from the saved state.",
                    code="runs-abandoned",
                )
            )
        # Dagster would load the .env of the folder that it starts in, over the shell.
        directory = context.guard.private_directory()
        process = context.guard.start(
            self._command(directory), stdin=subprocess.DEVNULL, stdout=None, stderr=None
        )
        context.inform(f"Dagster is starting at {self.url}. Press Ctrl-C to stop it.")
        try:
            with suppress(RunCancelledError):
                self._watch(process, dbt_directories, directory / _PROBLEMS_FILE)
        finally:
            self._stop(process, runs)

    def _command(self, directory: Path) -> Command:
        workspace = self.context.workspace
        given = {
            "DAGSTER_HOME": dagster_home(workspace),
            "MELTANO_PROJECT_ROOT": workspace.project.root,
            "MELTANO_ENVIRONMENT": workspace.environment,
            "MELTANO_DATABASE_URI": workspace.inputs.options.get("database_uri"),
            ENV_FILE_VARIABLE: workspace.env_file,
            PROBLEMS_VARIABLE: directory / _PROBLEMS_FILE,
            "PYTHONWARNINGS": workspace.inputs.shell.get("PYTHONWARNINGS", "") + WARNING_FILTERS,
        }
        variables = {name: str(value) for name, value in given.items() if value}
        location = f"{{module_name: {CODE_LOCATION_MODULE}, location_name: meltano}}"
        write_atomically(directory / "workspace.yaml", f"load_from: [python_module: {location}]\n")
        address = ["--host", self.host, "--port", str(self.port)]
        argv = [sys.executable, "-m", "dagster", "dev", *address]
        return Command("dagster", argv, {**workspace.inputs.shell, **variables}, directory)

    def _watch(self, process: Process, dbt_directories: Sequence[Path], problems: Path) -> None:
        context = self.context
        now = Snapshot.take(context.workspace, dbt_directories)
        self._load(process, _STATUS, f"Dagster is ready at {self.url}.", problems)
        while process.poll() is None:
            context.cancellation.sleep(_WATCH_SECONDS)
            before, now = now, Snapshot.take(context.workspace, dbt_directories)
            if now == before:
                continue
            context.inform("The project has changed.")
            try:
                context = context.reloaded()
                outcome = prepare(context, discover=now.project != before.project)
            except RunCancelledError:
                raise
            except MeltanoDagsterError as error:
                context.report(error)
                context.inform("Dagster shows the project as it was, until that is mended.")
                continue
            dbt_directories = outcome.dbt_directories
            self._load(process, _RELOAD, "Dagster has reloaded the definitions.", problems)
        raise MeltanoDagsterError(f"Dagster stopped with exit code {process.returncode}.")

    def _load(self, process: Process, query: str, success: str, problems: Path) -> None:
        """Have Dagster load the definitions, and tell what came of it."""
        context = self.context
        while (reply := self._ask_unless_stopped(query)) is None and process.poll() is None:
            context.cancellation.sleep(_WATCH_SECONDS)  # It is still starting, or loading.
        if reply is None:
            return
        entries = reply.get("locationEntries", [{"locationOrLoadError": reply}])
        errors = [error for each in entries if (error := each["locationOrLoadError"])]
        for error in errors:
            cause = (error.get("errorChain") or [{"error": error}])[-1]["error"]["message"]
            message = f"Dagster could not load the definitions: {cause.strip()}"
            context.report(
                Problem(
                    message,
                    "It tries again when you next edit the project.",
                    code="definitions-failed",
                )
            )
        if not errors:
            found = read_json(problems) if problems.exists() else {}
            for text, code in found.items():
                if text not in self.shown:
                    context.emit(Notice("warning", text, code))
            self.shown = set(found)
            context.inform(success)

    def _ask_unless_stopped(self, query: str) -> dict[str, Any] | None:
        """A reload takes as long as the definitions do, and Ctrl-C must not wait for that."""
        pool = ThreadPoolExecutor(1)
        reply = pool.submit(self._ask, query)
        pool.shutdown(wait=False)  # The request ends when Dagster does.
        while not reply.done():
            self.context.cancellation.sleep(_STOP_POLL_SECONDS)
        return reply.result()

    def _ask(self, query: str) -> dict[str, Any] | None:
        """Dagster's reply, which is its workspace or an error. None while it has neither."""
        import httpx

        try:
            response = httpx.post(
                f"{self.url}/graphql",
                json={"query": query},
                timeout=_RELOAD_SECONDS,
                trust_env=False,
            )
        except httpx.TransportError:
            return None
        if not response.is_success:
            return {"message": f"{response.status_code} {response.text}"}
        [reply] = response.json()["data"].values()
        entries = reply.get("locationEntries", ())
        return None if any(each["loadStatus"] == "LOADING" for each in entries) else dict(reply)

    def _stop(self, process: Process, runs: DevRuns) -> None:
        """Give the runs time to save their state, while Dagster stops and so starts no more."""
        context = self.context
        context.inform("Stopping Dagster.")
        process.send_signal(signal.SIGINT)
        flushes = (plugin.annotations.flush_seconds for plugin in context.workspace.project.plugins)
        deadline = time.monotonic() + _SHUTDOWN_SECONDS + max(flushes, default=0)
        is_announced, last_run_at = False, time.monotonic()
        while time.monotonic() < deadline:
            has_stopped = process.poll() is not None
            if runs.interrupt(session=process.pid):
                if not is_announced:
                    context.inform("Stopping the runs. Press Ctrl-C again to end them at once.")
                is_announced, last_run_at = True, time.monotonic()
            elif has_stopped or time.monotonic() - last_run_at > _SERVER_SECONDS:
                break
            time.sleep(_STOP_POLL_SECONDS)
        context.guard.release(process, keep_descendants=False)
        runs.end_abandoned(as_failed=False)
