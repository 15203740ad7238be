"""The workspace, a project in use: one environment, one set of variables, and its storage."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from msgspec import field
from msgspec.structs import replace

from meltano_dagster.confidential import Confidential
from meltano_dagster.errors import ConfigurationError
from meltano_dagster.project.dotenv import read_dotenv
from meltano_dagster.project.entries import Schedule
from meltano_dagster.project.keys import values_of
from meltano_dagster.project.plugin import Plugin
from meltano_dagster.project.project import MeltanoProject
from meltano_dagster.runtime.logs import folder_name
from meltano_dagster.settings.resolver import Inputs, Resolver
from meltano_dagster.storage.retention import Retention
from meltano_dagster.storage.storage import Storage

NO_ENVIRONMENT = "null"
_BEFORE_A_RELATIVE_FILE = re.compile(r"^sqlite(\+\w+)?:///(?![/:])")


class Workspace(Confidential, frozen=True, dict=True):
    """A project with one environment and one set of variables. Each part is read when first used.

    Without `environment`, MELTANO_ENVIRONMENT chooses, and then the project's default.
    """

    project: MeltanoProject
    environment: str | None = None
    use_default_environment: bool = True
    inputs: Inputs = field(default_factory=lambda: Inputs(shell=dict(os.environ)))
    env_file: Path | None = None
    working_directory: Path | None = None

    def __enter__(self) -> Workspace:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Let go of a bucket's connections. Using it again opens new ones."""
        if "storage" in self.__dict__:
            self.storage.close()

    @property
    def cwd(self) -> Path:
        """Where plugins run."""
        return self.working_directory or self.project.root

    @property
    def dotenv_path(self) -> Path:
        return self.env_file or self.project.root / ".env"

    @property
    def directory(self) -> Path:
        """The folder for our files: `.meltano`, unless MELTANO_SYS_DIR_ROOT names another."""
        return self.resolver.system_directory

    @property
    def lock_directory(self) -> Path:
        return self.directory / "run" / "locks"

    @property
    def prepared_directory(self) -> Path:
        """Where `prepare` keeps what it found for this environment."""
        name = folder_name(f"prepared-{self.environment_name or ''}".rstrip("-"))
        return self.directory / "dagster" / name

    def dbt_directory(self, plugin_name: str) -> Path:
        """Where `prepare` keeps a dbt plugin's manifest, and dbt's cache for the next parse."""
        return self.prepared_directory / "dbt" / plugin_name

    @property
    def environment_name(self) -> str | None:
        return self.resolver.environment.name if self.resolver.environment else None

    @cached_property
    def resolver(self) -> Resolver:
        inputs = replace(self.inputs, dotenv=read_dotenv(self.dotenv_path, self.inputs.shell))
        name = self._chosen_environment(inputs)
        environment = self.project.environment(name) if name else None
        return Resolver(self.project, environment, inputs, cache(self._stored_settings))

    @cached_property
    def storage(self) -> Storage:
        settings = self.resolver.settings
        uri = settings["database_uri"]
        if not uri:
            raise ConfigurationError(
                "The project's database_uri is empty.",
                "Set the variables that it refers to, or remove it.",
            )
        # Meltano takes a relative file from where it is run, which is where plugins run.
        uri = _BEFORE_A_RELATIVE_FILE.sub(lambda match: f"{match[0]}{self.cwd}/", str(uri))
        pause = max(settings["database_retry_timeout"] or 0, 0)
        return Storage(
            uri,
            state_backend=self.resolver.state_backend(),
            lock_directory=self.lock_directory,
            pauses=[pause] * (settings["database_max_retries"] or 0),
        )

    def retention(self) -> Retention:
        """How much history the project keeps."""
        settings, given = self.resolver.settings, {}
        for name in ("days", "megabytes"):
            value = settings[f"retention.{name}"]
            if value is None:
                continue
            if type(value) is not int or value < 1:
                raise ConfigurationError(
                    f"`retention.{name}` must be a whole number of 1 or more.",
                    "To keep everything, make it large.",
                    settings.where(f"retention.{name}"),
                )
            given[name] = value
        return Retention(**given)

    def reloaded(self) -> Workspace:
        """The same, once the project's files have been edited."""
        return replace(self, project=MeltanoProject(self.project.root))

    def for_schedule(self, schedule: Schedule | None) -> Workspace:
        return self.with_env(schedule.env) if schedule else self

    def with_env(self, env: Mapping[str, str]) -> Workspace:
        """The same, with a schedule's or a job's `env` laid over the shell, as Meltano does."""
        if not env:
            return self
        return replace(
            self,
            environment=env.get("MELTANO_ENVIRONMENT") or self.environment,
            inputs=replace(self.inputs, shell={**self.inputs.shell, **env}),
        )

    def with_settings(self, plugin: str, values: Mapping[str, Any]) -> Workspace:
        """The same, with these settings or extras of a plugin put above every store."""
        forced = self.inputs.forced_settings
        merged = {**forced, plugin: {**forced.get(plugin, {}), **values}}
        return replace(self, inputs=replace(self.inputs, forced_settings=merged))

    def raise_if_readonly(self) -> None:
        if self.resolver.settings["project_readonly"]:
            raise ConfigurationError(
                "The project is read-only, so its files cannot be changed.",
                "Unset project_readonly, or MELTANO_PROJECT_READONLY, to edit it.",
            )

    def _chosen_environment(self, inputs: Inputs) -> str | None:
        variables = {**values_of(inputs.dotenv), **inputs.shell}
        name = self.environment or variables.get("MELTANO_ENVIRONMENT")
        if not name and self.use_default_environment:
            name = Resolver(self.project, None, inputs).default_environment
        return None if not name or str(name).lower() == NO_ENVIRONMENT else str(name)

    def _stored_settings(self, plugin: Plugin) -> Mapping[str, Any]:
        return self.storage.plugin_settings.read(settings_namespace(plugin))


def settings_namespace(plugin: Plugin) -> str:
    """What the system database keeps a plugin's settings under."""
    return f"{plugin.type.value}.{plugin.name}.default"
