"""The DuckDB and SQLite files that loaders and dbt write."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from pathlib import Path

from meltano_dagster.destinations.destination import Destination
from meltano_dagster.errors import ConfigurationError
from meltano_dagster.project.plugin import Plugin, PluginType
from meltano_dagster.runtime.workspace import Workspace
from meltano_dagster.settings.resolver import ResolvedPlugin

_SINGLE_FILE_ENGINE = re.compile("duckdb|sqlite")
_PATH_SETTINGS = ("path", "filepath", "database_path", "db_path", "database")


def files_written(workspace: Workspace, resolved: ResolvedPlugin, cwd: Path) -> list[Path]:
    """The database files that a loader or dbt writes, as far as its settings tell."""
    is_loader = resolved.plugin.type is PluginType.LOADERS
    named = Destination.of(resolved).family.file if is_loader else None
    if not named:
        if not _uses_one_file(resolved.plugin):
            return []
        values = (resolved.settings.get(name) for name in _PATH_SETTINGS)
        named = next((value for value in values if value and isinstance(value, str)), None)
    if named:
        is_remote = named.startswith(("md:", "motherduck:", ":memory:"))
        return [] if is_remote else [(cwd / os.path.expanduser(named)).resolve()]  # noqa: PTH111
    if is_loader:
        return [workspace.directory / resolved.plugin.name]  # Its default file, wherever that is.
    # dbt's profile names the file, and it is bound to be one that the project loads.
    files = []
    for loader in workspace.project.plugins_of(PluginType.LOADERS):
        with suppress(ConfigurationError):
            files += files_written(workspace, workspace.resolver.plugin(loader), workspace.cwd)
    return files


def _uses_one_file(plugin: Plugin) -> bool:
    first_package = (plugin.pip_url or "").split()[:1]
    packages = re.findall(r"dbt-\w+", plugin.pip_url or "") + first_package
    program = plugin.executable.rpartition("/")[2]
    words = [plugin.name, plugin.definition.name, plugin.namespace, program, *packages]
    return any(_SINGLE_FILE_ENGINE.search(word.rpartition("/")[2].lower()) for word in words)
