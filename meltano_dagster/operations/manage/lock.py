"""`lock`: saving the Hub's definitions of plugins, and their exact packages, in the project."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from meltano_dagster.errors import ConfigurationError, InstallError
from meltano_dagster.plugins.lock_files import (
    declared_definitions,
    package_lock_path,
    unlocked_namesakes,
)
from meltano_dagster.plugins.package_locks import ANY_PLATFORM, PackageLock
from meltano_dagster.project.plugin import DefinitionName, Plugin
from meltano_dagster.project.plugin_reader import find_lock
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.runtime.installing import environment_of, hub_of, package_resolver, write_lock


def lock(
    context: RunContext, plugins: Sequence[Plugin], *, update: bool = False
) -> tuple[RunContext, list[str]]:
    """Return a context with the new lock files, and the names that the Hub does not know.

    If a request fails, no file is changed.
    """
    workspace = context.workspace
    project, hub = workspace.project, hub_of(workspace)
    declared = declared_definitions(project)
    contents: dict[DefinitionName, dict[str, Any]] = {}
    unknown = []
    plugins = [*unlocked_namesakes(project, plugins), *plugins]
    for plugin in dict.fromkeys(list(each.lineage())[-1] for each in plugins):
        definition = declared.get(plugin)
        if not definition or definition in contents:
            continue
        path = find_lock(project.root, definition)
        if path and not update:
            continue
        workspace.raise_if_readonly()
        context.cancellation.raise_if_requested()
        # An update keeps to the variant in use, whatever the Hub's default has become.
        in_name = path.stem.removeprefix(definition.name)[2:] if path else None
        variant = plugin.definition.variant or in_name or definition.variant
        try:
            contents[definition] = hub.definition(definition.type.value, definition.name, variant)
        except ConfigurationError as error:
            unknown.append(plugin.name)
            context.report(replace(error.problem, location=plugin.location))
    for definition, content in contents.items():
        write_lock(context, definition, content)
    return context.reloaded() if contents else context, unknown


def lock_packages(context: RunContext, plugins: Sequence[Plugin], *, update: bool) -> list[str]:
    """Pin each plugin's packages, and return the names of those that failed.

    Without `update`, a version that is pinned or installed stays for as long as it fits.
    """
    failed = []
    project = context.workspace.project
    sharing: dict[Path, Plugin] = {}
    for plugin in (project.plugin(each.name, each.type) for each in plugins):
        sharing.setdefault(package_lock_path(project.root, plugin), plugin)
    for plugin in sharing.values():
        try:
            _lock_packages(context, plugin, update=update)
        except (ConfigurationError, InstallError) as error:
            failed.append(plugin.name)
            context.report(error)
    return failed


def _lock_packages(context: RunContext, plugin: Plugin, *, update: bool) -> None:
    workspace = context.workspace
    plugin.raise_if_broken()
    if not (environment := environment_of(workspace, plugin)):
        return
    path = package_lock_path(workspace.project.root, plugin)
    try:
        old = PackageLock.read(path) if path.exists() else None
    except ConfigurationError:
        if not update:
            raise
        old = None
    new = package_resolver(context, plugin, environment).resolve(old, keep=not update)
    if new == old:
        context.inform(f"The packages of the {plugin} stay as they are locked.")
        return
    workspace.raise_if_readonly()
    new.write(path)
    count = f"{len(new.pins)} package{'s' * (len(new.pins) != 1)}"
    only = "" if new.origin.platform == ANY_PLATFORM else f", for {new.origin.platform} only"
    heading = f"Locked {count} of the {plugin} in {path.relative_to(workspace.project.root)}{only}."
    context.inform("\n  ".join([heading, *(new.changes_from(old) if old else ())]))
