"""`add`: everything is fetched and checked first, then written, then installed."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence

from meltano_dagster.dbt.commands import is_dbt, transformer_of
from meltano_dagster.dbt.invocation import Dbt
from meltano_dagster.dbt.transforms import write_transforms
from meltano_dagster.errors import ConfigurationError, InstallError, Problem
from meltano_dagster.operations.editing import edit_file
from meltano_dagster.operations.manage.additions import Addition, Planner, Request
from meltano_dagster.operations.manage.dbt_project import create_dbt_project
from meltano_dagster.operations.manage.new_project import create_file
from meltano_dagster.plugins.lock_files import save_lock, unlocked_namesakes
from meltano_dagster.project.plugin import Plugin, PluginType
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.runtime.installing import (
    environment_of,
    install,
    install_plugins,
    lock_missing,
)

_KEY_ORDER = ("name", "inherit_from", "namespace", "variant", "pip_url", "python")


def add(
    context: RunContext,
    requests: Sequence[Request],
    *,
    installs: bool = True,
    update: bool = True,
    force: bool = False,
    include_related: bool = False,
) -> None:
    """A plugin that fails to install stays in the project, where its `pip_url` can be mended."""
    context.workspace.raise_if_readonly()
    planner = Planner(context.workspace)
    for request in requests:
        planner.plan(request, update=update)
    if include_related:
        plan_related(context, planner, [each.plugin for each in planner.additions.values()])
    context, plugins = write_additions(context, planner)
    failed = [
        p.name for p in plugins if p.type is PluginType.FILES and not _copy(context, p, installs)
    ]
    for plugin in filter(is_dbt, plugins):
        create_dbt_project(context, plugin)
    if any(plugin.type is PluginType.TRANSFORMS for plugin in plugins):
        install_transforms(context)
    if installs:
        packages = [plugin for plugin in plugins if plugin.type is not PluginType.FILES]
        failures = install_plugins(context, packages, upgrade=True, force=force)
        if names := ", ".join(plugin.name for plugin in packages if plugin in failures):
            raise InstallError(
                f"Added, but not installed: {names}.",
                "Correct the cause, such as the pip_url in meltano.yml, and run "
                "`meltano-dagster install`; or undo with `meltano-dagster remove`.",
            )
    if failed:
        raise InstallError(
            f"The files of {', '.join(failed)} were not copied.",
            f"Try again with `meltano-dagster add files {' '.join(failed)}`.",
        )


def plan_related(context: RunContext, planner: Planner, plugins: Iterable[Plugin]) -> None:
    """Plan the Hub's transform for each extractor that has one there and none in the project."""
    project = context.workspace.project
    covered = {transform.namespace for transform in project.plugins_of(PluginType.TRANSFORMS)}
    for plugin in plugins:
        name = plugin.definition.name
        if (
            plugin.type is not PluginType.EXTRACTORS
            or plugin.namespace in covered
            or project.find_plugin(name, PluginType.TRANSFORMS)
            or all(entry.name != name for entry in planner.hub.index("transforms"))
        ):
            continue
        if _has_dbt(planner):
            planner.plan(Request(name, PluginType.TRANSFORMS))
        else:
            message = f"The transform '{name}' was left out, since the project has no dbt."
            context.warn(Problem(message, "Add one with `meltano-dagster add transformer dbt`."))


def write_additions(context: RunContext, planner: Planner) -> tuple[RunContext, list[Plugin]]:
    """Write what was planned, and return a context on the edited project with the plugins in it."""
    workspace, additions = context.workspace, list(planner.additions.values())
    for addition in additions:
        if addition.plugin.type is PluginType.TRANSFORMS and not _has_dbt(planner):
            raise ConfigurationError(
                f"The {addition.plugin} is a dbt package, and the project has no dbt.",
                "Add one first, such as with `meltano-dagster add transformer dbt`.",
            )
    context.cancellation.raise_if_requested()
    declared = [
        each
        for each in additions
        if each.is_declared or workspace.project.find_plugin(each.plugin.name, each.plugin.type)
    ]
    keys = [(addition.plugin.name, addition.plugin.type) for addition in declared]
    namesakes = unlocked_namesakes(workspace.project, [each.plugin for each in declared])
    context = lock_missing(
        context, [plugin for plugin in namesakes if (plugin.name, plugin.type) not in keys]
    )
    for addition in declared:
        _write(context, addition)
    context = context.reloaded()
    context = lock_missing(context, [context.workspace.project.plugin(*key) for key in keys])
    project = context.workspace.project
    return context, [
        project.find_plugin(each.plugin.name, each.plugin.type) or each.plugin for each in additions
    ]


def install_transforms(context: RunContext) -> None:
    """A transform is installed by naming it in the dbt project, from where `dbt deps` gets it."""
    transformer = transformer_of(context.workspace.project)
    write_transforms(Dbt(context, context.resolve(transformer)))


def _has_dbt(planner: Planner) -> bool:
    planned = [addition.plugin for addition in planner.additions.values()]
    return any(map(is_dbt, [*planner.workspace.project.plugins, *planned]))


def _write(context: RunContext, addition: Addition) -> None:
    plugin, project = addition.plugin, context.workspace.project
    present = project.find_plugin(plugin.name, plugin.type)
    keys = dict.fromkeys([*filter(addition.entry.__contains__, _KEY_ORDER), *addition.entry])
    entry = {key: addition.entry[key] for key in keys}
    with edit_file(context.workspace, present.location if present else None) as file:
        if existing := file.find(["plugins", plugin.type.value], plugin.name):
            for key, value in entry.items():
                existing.set([key], value)
        else:
            file.append(["plugins", plugin.type.value], entry)
        # After the edit, which may be refused, and before the file that needs it is saved.
        if addition.lock:
            save_lock(project, plugin.definition, addition.lock)
    variant = f", variant '{addition.lock['variant']}'" if addition.lock else ""
    verb = "Updated" if existing else "Added"
    context.inform(" ".join([f"{verb} the {plugin}{variant}.", *addition.notes]))


def _copy(context: RunContext, bundle: Plugin, installs: bool) -> bool:
    """Tell whether it went without a failure."""
    if not installs:
        message = f"The files of '{bundle.name}' are in its package, so they were not copied."
        context.warn(Problem(message, f"Get them with `meltano-dagster add files {bundle.name}`."))
        return True
    try:
        copy_bundle(context, bundle)
    except InstallError as error:
        context.report(error)
        return False
    return True


def copy_bundle(context: RunContext, plugin: Plugin) -> None:
    """Install the bundle and copy those of its files that the project does not have."""
    project = context.workspace.project
    install(context, plugin, upgrade=True)
    environment = environment_of(context.workspace, plugin)
    try:
        folders = environment.venv.glob("lib/*/site-packages/bundle") if environment else ()
        if not (folder := min(folders, default=None)):
            raise InstallError(
                f"The package of '{plugin.name}' installs no `bundle` folder.",
                "Check its pip_url, which cannot be editable.",
                plugin.location,
            )
        for source in sorted(folder.rglob("*")):
            name = source.relative_to(folder)
            is_packaging = "__pycache__" in name.parts or name.parts == ("__init__.py",)
            if is_packaging or source.is_symlink() or not source.is_file():
                continue
            path, content = project.root / name, source.read_bytes()
            mode = 0o755 if os.access(source, os.X_OK) else None
            if create_file(project.root, path, content, mode=mode):
                context.inform(f"Created {name}.")
            elif not os.path.lexists(path):
                context.warn(Problem(f"Left out {name}, which a link leads out of the project."))
            elif not path.is_file() or path.read_bytes() != content:
                context.warn(Problem(f"Kept your {name}, which differs from the bundle's."))
    finally:
        if environment and not project.find_plugin(plugin.name, plugin.type):
            environment.remove()
