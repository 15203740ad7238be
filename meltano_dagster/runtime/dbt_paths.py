"""Where a dbt plugin's files are, found the way that dbt finds them."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from meltano_dagster.dbt import commands, project_files
from meltano_dagster.dbt.options import option
from meltano_dagster.project.plugin import PluginType
from meltano_dagster.runtime.workspace import Workspace
from meltano_dagster.settings.resolved import ResolvedPlugin


@dataclass(frozen=True)
class DbtPaths:
    workspace: Workspace
    resolved: ResolvedPlugin
    variables: Mapping[str, str]
    project_arguments: Sequence[str]

    @cached_property
    def project(self) -> Path:
        named = option("project-dir", self.project_arguments, {})
        return (self._start / named).resolve() if named else self.configured_project

    @cached_property
    def configured_project(self) -> Path:
        """The project of a command that names none."""
        named = option("project-dir", (), self.variables)
        named = named or self.resolved.settings.get("project_dir")
        return (self.workspace.cwd / (named or ("transform" if self.has_invoker else ""))).resolve()

    @property
    def profiles(self) -> Path:
        """Where dbt looks first."""
        return self._start / (self._named_profiles or "")

    @property
    def profiles_in_use(self) -> Path:
        if self._named_profiles or (self.profiles / "profiles.yml").exists():
            return self.profiles
        return Path(self.variables.get("HOME", "")) / ".dbt"

    @property
    def packages(self) -> Path:
        return project_files.packages_directory(self.project, self.variables)

    def target(self, arguments: Sequence[str]) -> Path:
        """The folder for a command's artifacts."""
        return self.spare_folders(arguments).get("target_path") or self._usual_target(arguments)

    def spare_folders(self, arguments: Sequence[str]) -> dict[str, Path]:
        """By option, a folder of ours for each of dbt's that cannot be written."""
        named = option("log-path", arguments, self.variables)
        logs = (
            self._start / named
            if named
            else project_files.log_directory(self.project, self.variables)
        )
        usual = {"log": logs}
        if commands.subcommand(arguments) != "clean":  # It refuses a target outside the project.
            usual["target"] = self._usual_target(arguments)
        spare = (
            self.workspace.directory / self.resolved.plugin.type.value / self.resolved.plugin.name
        )
        return {f"{k}_path": spare / k for k, folder in usual.items() if not is_writable(folder)}

    def _usual_target(self, arguments: Sequence[str]) -> Path:
        named = option("target-path", arguments, self.variables)
        return self.project / (
            named or project_files.target_directory(self.project, self.variables)
        )

    @property
    def _named_profiles(self) -> str | None:
        return option("profiles-dir", self.project_arguments, self.variables)

    @property
    def _start(self) -> Path:
        """Where dbt runs, which its relative paths start from."""
        if self.has_invoker or self.resolved.plugin.type is PluginType.TRANSFORMERS:
            return self.configured_project
        return self.workspace.cwd

    @property
    def has_invoker(self) -> bool:
        return commands.uses_invoker(self.resolved.plugin, None)


def is_writable(folder: Path) -> bool:
    """Whether it can be written in, or else made."""
    return os.access(next(filter(os.path.exists, (folder, *folder.parents))), os.W_OK)
