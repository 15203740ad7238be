"""The `remove` command: it deletes a plugin's entries, and whatever only that plugin used."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

from meltano_dagster.errors import ConfigurationError, Problem
from meltano_dagster.operations.editing import edit_file
from meltano_dagster.plugins.environments import PluginEnvironment
from meltano_dagster.plugins.lock_files import declared_definitions, is_safe_name, package_lock_path
from meltano_dagster.project.plugin import Plugin, PluginType
from meltano_dagster.project.plugin_reader import find_lock
from meltano_dagster.project.project import MeltanoProject
from meltano_dagster.runtime.workspace import Workspace, settings_namespace


def remove(workspace: Workspace, plugins: Sequence[Plugin]) -> list[Problem]:
    """Return what still names the plugins. Their state, and .env, are left as they are."""
    project = workspace.project
    workspace.raise_if_readonly()
    others = [plugin for plugin in project.plugins if plugin not in plugins]
    for child in others:
        if child.parent and child.parent in plugins:
            raise ConfigurationError(
                f"The {child} inherits from '{child.parent.name}'.",
                "Remove both at once, or change its `inherit_from` first.",
                child.location,
            )
    locks = _locks(project, plugins) - _locks(project, others)
    stored = workspace.storage.plugin_settings
    namespaces = [name for name in map(settings_namespace, plugins) if stored.read(name)]
    for plugin in plugins:
        _remove_entries(workspace, plugin)
    for namespace in namespaces:
        stored.remove(namespace)
    for path in locks:
        path.unlink(missing_ok=True)
    for folder in _folders(workspace, plugins) - _folders(workspace, others):
        PluginEnvironment(folder, (), None, project.root).remove()
    return [problem for plugin in plugins for problem in _mentions(project, plugin)]


def _remove_entries(workspace: Workspace, plugin: Plugin) -> None:
    for environment in workspace.project.environments.values():
        if (plugin.type, plugin.name) in environment.plugins:
            with edit_file(workspace, environment.location) as file:
                owner = file.require(["environments"], environment.name)
                while entry := owner.find(["config", "plugins", plugin.type.value], plugin.name):
                    entry.remove()
    with edit_file(workspace, plugin.location) as file:
        while entry := file.find(["plugins", plugin.type.value], plugin.name):
            entry.remove()


def _locks(project: MeltanoProject, plugins: Sequence[Plugin]) -> set[Path]:
    paths = [
        find_lock(project.root, definition)
        for plugin, declared in declared_definitions(project).items()
        if plugin in plugins
        for definition in (declared, plugin.definition)
    ]
    paths += [package_lock_path(project.root, plugin) for plugin in plugins]
    return {path for path in paths if path and path.resolve().is_relative_to(project.root)}


def _folders(workspace: Workspace, plugins: Sequence[Plugin]) -> set[Path]:
    return {
        workspace.directory / plugin.type.value / name
        for plugin in plugins
        for name in (plugin.name, plugin.directory_name)
        if is_safe_name(name)
    }


def _mentions(project: MeltanoProject, plugin: Plugin) -> Iterator[Problem]:
    if plugin.type is PluginType.TRANSFORMS:
        yield Problem(
            f"dbt's packages.yml and dbt_project.yml may still name the {plugin}.",
            code="still-named",
        )
        return
    names = {plugin.name, *plugin.mappings}
    for job in project.jobs.values():
        if any(word.partition(":")[0] in names for word in job.words):
            yield Problem(f"The job '{job.name}' still needs the {plugin}.", code="still-named")
    for schedule in project.schedules.values():
        if plugin.name in (schedule.extractor, schedule.loader):
            yield Problem(
                f"The schedule '{schedule.name}' still needs the {plugin}.", code="still-named"
            )
