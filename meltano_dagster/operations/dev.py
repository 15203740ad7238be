"""`dev`: Dagster's UI on a project, kept up to date with the project's files."""

from __future__ import annotations

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from meltano_dagster.errors import ConfigurationError, MeltanoDagsterError, RunCancelledError
from meltano_dagster.files import write_atomically
from meltano_dagster.operations.prepare import prepare
from meltano_dagster.processes.guard import Command
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.runtime.workspace import Workspace

_DBT_SUFFIXES = (".sql", ".yml", ".yaml", ".py", ".csv", ".md")
_NOT_DBT_SOURCE = ("target", "logs", "dbt_packages", "node_modules", "venv", "__pycache__")

Versions = dict[Path, tuple[int, int]]


@dataclass(frozen=True)
class Snapshot:
    """The size and time of each file. Two are equal while nothing has changed."""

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
            folders[:] = [f for f in folders if not f.startswith(".") and f not in _NOT_DBT_SOURCE]
            visible = (name for name in names if not name.startswith("."))
            yield from (Path(folder, name) for name in visible if name.endswith(_DBT_SUFFIXES))


def _versions(paths: Iterable[Path]) -> Versions:
    versions = {}
    for path in paths:
        with suppress(OSError):
            status = path.stat()
            versions[path] = (status.st_size, status.st_mtime_ns)
    return versions


ENV_FILE_VARIABLE = "MELTANO_DAGSTER_ENV_FILE"
CODE_LOCATION_MODULE = "meltano_dagster.orchestration.definitions.code_location"

_WATCH_SECONDS = 1.0
_STARTUP_SECONDS = 60
_SHUTDOWN_SECONDS = 60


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


@dataclass(frozen=True)
class DevServer:
    context: RunContext
    host: str
    port: int

    def raise_if_port_is_taken(self) -> None:
        try:
            socket.create_server((self.host, self.port), family=self._family).close()
        except OSError as error:
            raise ConfigurationError(
                f"Dagster cannot listen on {self.url}: {error.strerror}.",
                "Choose another port with --port.",
            ) from None

    @property
    def url(self) -> str:
        return f"http://{f'[{self.host}]' if ':' in self.host else self.host}:{self.port}"

    def serve(self, dbt_directories: Sequence[Path]) -> None:
        """Run until cancelled."""
        context = self.context
        process = context.guard.start(
            self._command(), stdin=subprocess.DEVNULL, stdout=None, stderr=None
        )
        context.inform(f"Dagster is starting at {self.url}. Press Ctrl-C to stop it.")
        try:
            self._watch(process, dbt_directories)
        except RunCancelledError:
            process.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                process.wait(_SHUTDOWN_SECONDS)

    @property
    def _family(self) -> socket.AddressFamily:
        return socket.AF_INET6 if ":" in self.host else socket.AF_INET

    def _command(self) -> Command:
        workspace = self.context.workspace
        variables = {
            **workspace.inputs.shell,
            "DAGSTER_HOME": str(dagster_home(workspace)),
            "MELTANO_PROJECT_ROOT": str(workspace.project.root),
        }
        given = {
            "MELTANO_ENVIRONMENT": workspace.environment,
            "MELTANO_DATABASE_URI": workspace.inputs.options.get("database_uri"),
            ENV_FILE_VARIABLE: workspace.env_file,
        }
        variables |= {name: str(value) for name, value in given.items() if value}
        # Dagster would load the .env of the folder that it starts in, over the shell.
        directory = self.context.guard.private_directory()
        location = f"{{module_name: {CODE_LOCATION_MODULE}, location_name: meltano}}"
        write_atomically(directory / "workspace.yaml", f"load_from: [python_module: {location}]\n")
        # It would advise `dg dev`, which needs a project of Python files.
        program = [sys.executable, "-W", "ignore:Function `dev_command`", "-m", "dagster", "dev"]
        argv = [*program, "--host", self.host, "--port", str(self.port)]
        return Command("dagster", argv, variables, directory)

    def _watch(self, process: subprocess.Popen[bytes], dbt_directories: Sequence[Path]) -> None:
        context = self.context
        now = Snapshot.take(context.workspace, dbt_directories)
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
            self._reload()
        raise MeltanoDagsterError(f"Dagster stopped with exit code {process.returncode}.")

    def _reload(self) -> None:
        import httpx

        query = {"query": "mutation { reloadWorkspace { __typename } }"}
        deadline = time.monotonic() + _STARTUP_SECONDS
        while time.monotonic() < deadline:  # It may still be starting.
            with suppress(httpx.HTTPError):
                httpx.post(f"{self.url}/graphql", json=query, timeout=120, trust_env=False)
                self.context.inform("Dagster has reloaded the definitions.")
                return
            self.context.cancellation.sleep(_WATCH_SECONDS)
