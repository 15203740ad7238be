"""The `lock` and `install` commands: saving what each plugin is made of, and installing that."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from meltano_dagster.dbt.commands import is_dbt, transformer_of
from meltano_dagster.errors import ConfigurationError, InstallError
from meltano_dagster.operations.manage.add import (
    Planner,
    install_transforms,
    plan_related,
    write_additions,
)
from meltano_dagster.plugins.lock_files import (
    declared_definitions,
    package_lock_path,
    unlocked_namesakes,
)
from meltano_dagster.plugins.package_locks import ANY_PLATFORM, PackageLock
from meltano_dagster.project.blocks import parse_blocks
from meltano_dagster.project.entries import Schedule
from meltano_dagster.project.pairs import scheduled_pair
from meltano_dagster.project.plugin import DefinitionName, Plugin, PluginType
from meltano_dagster.project.plugin_reader import find_lock
from meltano_dagster.project.project import MeltanoProject
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.runtime.installing import (
    environment_of,
    hub_of,
    install_plugins,
    package_resolver,
    write_lock,
)


def lock_definitions(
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


def install_or_upgrade(
    context: RunContext,
    plugins: Sequence[Plugin],
    *,
    clean: bool = False,
    force: bool = False,
    frozen: bool = False,
    parallelism: int | None = None,
    include_related: bool = False,
) -> list[str]:
    """Return the names of what failed. One failure stops no other plugin."""
    failed: list[str] = []

    @contextmanager
    def trying(*names: str) -> Iterator[None]:
        try:
            yield
        except (ConfigurationError, InstallError) as error:
            failed.extend(names)
            context.report(error)

    if unlocked := [plugin for plugin in plugins if plugin.lacks_lock and not frozen]:
        with trying():
            context, unknown = lock_definitions(context, unlocked)
            failed += unknown
    if include_related:
        with trying("the related plugins"):
            context, related = _with_related(context, _current(context, plugins))
            plugins = [*plugins, *related]
    usable = []
    for plugin in _current(context, plugins):
        if not (plugin.lacks_lock and plugin.name in failed):
            with trying(plugin.name):
                plugin.raise_if_broken()
                usable.append(plugin)
    if transforms := [plugin.name for plugin in usable if plugin.type is PluginType.TRANSFORMS]:
        with trying(*transforms):
            install_transforms(context)
    failures = install_plugins(
        context,
        usable,
        upgrade=True,
        clean=clean,
        force=force,
        frozen=frozen,
        parallelism=parallelism,
    )
    return [*failed, *(plugin.name for plugin in usable if plugin in failures)]


def _current(context: RunContext, plugins: Sequence[Plugin]) -> list[Plugin]:
    """The same plugins, each once, in the project as it now stands."""
    return list(dict.fromkeys(context.workspace.project.plugin(p.name, p.type) for p in plugins))


def _with_related(
    context: RunContext, plugins: Sequence[Plugin]
) -> tuple[RunContext, list[Plugin]]:
    """The extractors' transforms, added from the Hub if need be, and the dbt that runs them."""
    planner = Planner(context.workspace)
    added: list[Plugin] = []
    plan_related(context, planner, plugins)
    if planner.additions:
        context, added = write_additions(context, planner)
    project = context.workspace.project
    namespaces = {p.namespace for p in plugins if p.type is PluginType.EXTRACTORS}
    added += [p for p in project.plugins_of(PluginType.TRANSFORMS) if p.namespace in namespaces]
    first_dbt = list(filter(is_dbt, project.plugins))[:1]
    return context, [*added, *first_dbt] if added else []


def chosen_plugins(
    project: MeltanoProject, plugin_type: PluginType | None, names: Sequence[str]
) -> list[Plugin]:
    """The plugins of these names or, with none, all of the type. An unknown name is an error."""
    for name in names:
        project.plugin(name, plugin_type)
    return [
        plugin
        for plugin in project.plugins
        if plugin_type in (None, plugin.type) and (not names or plugin.name in names)
    ]


def scheduled_plugins(project: MeltanoProject, schedule: Schedule) -> list[Plugin]:
    if schedule.job:
        job = project.job(schedule.job, schedule.location)
        return [plugin for block in parse_blocks(project, [job.name]) for plugin in block.plugins]
    transformers = [] if schedule.transform == "skip" else [transformer_of(project)]
    return [*scheduled_pair(project, schedule).plugins, *transformers]
