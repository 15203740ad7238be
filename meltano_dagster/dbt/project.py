"""A dbt project's name and folders, found the way that dbt finds them.

A file that is missing or broken is no error here: dbt reports it better.
"""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml
from msgspec import Struct

from meltano_dagster.dbt import commands
from meltano_dagster.dbt.commands import option
from meltano_dagster.project.plugin import PluginType
from meltano_dagster.runtime.workspace import Workspace
from meltano_dagster.settings.resolver import ResolvedPlugin

PACKAGE_FILES = ("packages.yml", "dependencies.yml")
# The settings of dbt_project.yml that name the folders in which dbt writes, with their defaults.
WRITTEN_FOLDERS = {
    "packages-install-path": "dbt_packages",
    "target-path": "target",
    "log-path": "logs",
}

_ENV_VAR_VALUE = re.compile(
    r"""\{\{\s*env_var\(\s*['"](\w+)['"]\s*(?:,\s*['"]([^'"]*)['"]\s*)?\)\s*\}\}"""
)


def usual_folder(project_dir: Path, key: str, env: Mapping[str, str]) -> Path:
    """Return one of `WRITTEN_FOLDERS`, where no option names it."""
    named = rendered_path(project_settings(project_dir).get(key), env)
    return project_dir / (named or WRITTEN_FOLDERS[key])


def packages_directory(project_dir: Path, env: Mapping[str, str] | None = None) -> Path:
    """Return the folder that `dbt deps` installs into."""
    return usual_folder(project_dir, "packages-install-path", env or {})


def packages_file(project_dir: Path) -> Path:
    """Return the file for packages. dbt refuses a project that has them in both."""
    usual, other = (project_dir / name for name in PACKAGE_FILES)
    return other if "packages" in (read_mapping(other) or {}) else usual


def project_name(project_dir: Path) -> str | None:
    name = project_settings(project_dir).get("name")
    return name if isinstance(name, str) else None


def rendered_path(path: object, env: Mapping[str, str]) -> str | None:
    """Fill in a path's `env_var()` calls. Return None if it takes more of Jinja than that."""
    if not isinstance(path, str):
        return None
    filled = _ENV_VAR_VALUE.sub(lambda call: env.get(call[1], call[2] or call[0]), path)
    return None if re.search(r"\{[{%]|\x00", filled) else filled


def project_settings(project_dir: Path) -> dict[str, Any]:
    return read_mapping(project_dir / "dbt_project.yml") or {}


def read_mapping(path: Path) -> dict[str, Any] | None:
    """Return a YAML 1.1 file's mapping: empty if there is no file, and None if it is broken."""
    try:
        content = yaml.safe_load(lenient_text(path)) or {}
    except (yaml.YAMLError, ValueError, RecursionError):
        return None
    return content if isinstance(content, dict) else None


def read_entries(path: Path, key: str) -> list[dict[str, Any]]:
    """Return the mappings that a YAML file lists under a key."""
    listed = (read_mapping(path) or {}).get(key)
    return [each for each in listed if isinstance(each, dict)] if isinstance(listed, list) else []


def lenient_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError:
        return ""


class DbtPaths(Struct, frozen=True, dict=True):
    """The folders of one dbt plugin, for a command with these arguments."""

    workspace: Workspace
    resolved: ResolvedPlugin
    variables: Mapping[str, str]
    arguments: Sequence[str]

    @cached_property
    def project(self) -> Path:
        named = option("project-dir", self.arguments, {})
        return (self._start / named).resolve() if named else self.configured_project

    @cached_property
    def configured_project(self) -> Path:
        """The project of a command that names none."""
        named = option("project-dir", (), self.variables)
        named = named or self.resolved.settings.get("project_dir")
        default = "transform" if self.has_invoker else ""
        return (self.workspace.cwd / (named or default)).resolve()

    @property
    def profiles(self) -> Path:
        """The folder in which dbt first looks for profiles.yml."""
        return self._start / (self._option("profiles-dir") or "")

    @property
    def profiles_in_use(self) -> Path:
        if self._option("profiles-dir") or (self.profiles / "profiles.yml").exists():
            return self.profiles
        return Path(self.variables.get("HOME", "")) / ".dbt"

    @property
    def packages(self) -> Path:
        return packages_directory(self.project, self.variables)

    @property
    def target(self) -> Path:
        """The folder for the command's artifacts."""
        return self.spare_folders.get("target_path") or self._usual_target

    @property
    def logs(self) -> Path:
        return self.spare_folders.get("log_path") or self._usual_logs

    @property
    def warehouse(self) -> tuple[object, ...]:
        """The project, profile and target that the command builds with, however it names them."""
        profile = self._option("profile")
        profile = profile or rendered_path(
            project_settings(self.project).get("profile"), self.variables
        )
        declared = (read_mapping(self.profiles_in_use / "profiles.yml") or {}).get(profile or "")
        default = declared.get("target", "default") if isinstance(declared, dict) else None
        target = commands.flags(self.arguments).get("-t") or self._option("target")
        return self.project, profile, target or rendered_path(default, self.variables)

    @property
    def spare_folders(self) -> dict[str, Path]:
        """By option, a folder of ours for each of dbt's that cannot be written."""
        plugin, usual = self.resolved.plugin, {"log": self._usual_logs}
        if commands.subcommand(self.arguments) != "clean":  # It refuses one outside the project.
            usual["target"] = self._usual_target
        spare = self.workspace.directory / plugin.type.value / plugin.name
        return {f"{k}_path": spare / k for k, folder in usual.items() if not is_writable(folder)}

    @property
    def _usual_logs(self) -> Path:
        if named := self._option("log-path"):
            return self._start / named
        return usual_folder(self.project, "log-path", self.variables)

    @property
    def _usual_target(self) -> Path:
        if named := self._option("target-path"):
            return self.project / named
        return usual_folder(self.project, "target-path", self.variables)

    def _option(self, name: str) -> str | None:
        return option(name, self.arguments, self.variables)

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
