"""`add`: everything is fetched and checked first, then written, then installed."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from meltano_dagster.dbt.commands import is_dbt
from meltano_dagster.errors import ConfigurationError, InstallError, Problem
from meltano_dagster.operations.editing import edit_file
from meltano_dagster.operations.manage.additions import Addition, Planner, Request
from meltano_dagster.operations.manage.bundles import copy_bundle
from meltano_dagster.operations.manage.dbt_project import create_dbt_project
from meltano_dagster.plugins.declared import save_lock, unlocked_namesakes
from meltano_dagster.project.plugin import Plugin, PluginType
from meltano_dagster.runtime.dbt import Dbt
from meltano_dagster.runtime.hub_definitions import lock_missing
from meltano_dagster.runtime.installing import install_plugins
from meltano_dagster.runtime.runner import Runner
from meltano_dagster.runtime.transforms import transformer_of, write_transforms

_KEY_ORDER = ("name", "inherit_from", "namespace", "variant", "pip_url", "python")


def add(
    runner: Runner,
    requests: Sequence[Request],
    *,
    installs: bool = True,
    update: bool = True,
    force: bool = False,
    include_related: bool = False,
) -> None:
    """A plugin that fails to install stays in the project, where its `pip_url` can be mended."""
    runner.workspace.raise_if_readonly()
    planner = Planner(runner.workspace)
    for request in requests:
        planner.plan(request, update=update)
    if include_related:
        plan_related(runner, planner, [each.plugin for each in planner.additions.values()])
    plugins = write_additions(runner, planner)
    failed = [
        p.name for p in plugins if p.type is PluginType.FILES and not _copy(runner, p, installs)
    ]
    for plugin in filter(is_dbt, plugins):
        create_dbt_project(runner, plugin)
    if any(plugin.type is PluginType.TRANSFORMS for plugin in plugins):
        install_transforms(runner)
    if installs:
        packages = [plugin for plugin in plugins if plugin.type is not PluginType.FILES]
        failures = install_plugins(runner, packages, upgrade=True, force=force)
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


def plan_related(runner: Runner, planner: Planner, plugins: Iterable[Plugin]) -> None:
    """Plan the Hub's transform for each extractor that has one there and none in the project."""
    project = runner.workspace.project
    served = {transform.namespace for transform in project.plugins_of(PluginType.TRANSFORMS)}
    for plugin in plugins:
        name = plugin.definition.name
        if (
            plugin.type is not PluginType.EXTRACTORS
            or plugin.namespace in served
            or project.find_plugin(name, PluginType.TRANSFORMS)
            or all(entry.name != name for entry in planner.hub.index("transforms"))
        ):
            continue
        if _has_dbt(planner):
            planner.plan(Request(name, PluginType.TRANSFORMS))
        else:
            message = f"The transform '{name}' was left out, since the project has no dbt."
            runner.warn(Problem(message, "Add one with `meltano-dagster add transformer dbt`."))


def write_additions(runner: Runner, planner: Planner) -> list[Plugin]:
    """Write what was planned, go on with the reloaded project, and return the plugins in it."""
    workspace, additions = runner.workspace, list(planner.additions.values())
    for addition in additions:
        if addition.plugin.type is PluginType.TRANSFORMS and not _has_dbt(planner):
            raise ConfigurationError(
                f"The {addition.plugin} is a dbt package, and the project has no dbt.",
                "Add one first, such as with `meltano-dagster add transformer dbt`.",
            )
    runner.cancellation.raise_if_requested()
    declared = [
        each
        for each in additions
        if each.is_declared or workspace.project.find_plugin(each.plugin.name, each.plugin.type)
    ]
    keys = [(addition.plugin.name, addition.plugin.type) for addition in declared]
    namesakes = unlocked_namesakes(workspace.project, [each.plugin for each in declared])
    lock_missing(runner, [plugin for plugin in namesakes if (plugin.name, plugin.type) not in keys])
    for addition in declared:
        _write(runner, addition)
    runner.reload()
    lock_missing(runner, [runner.workspace.project.plugin(*key) for key in keys])
    project = runner.workspace.project
    return [
        project.find_plugin(each.plugin.name, each.plugin.type) or each.plugin for each in additions
    ]


def install_transforms(runner: Runner) -> None:
    """A transform is installed by naming it in the dbt project, from where `dbt deps` gets it."""
    transformer = transformer_of(runner.workspace.project)
    write_transforms(Dbt(runner, runner.resolve(transformer)))


def _has_dbt(planner: Planner) -> bool:
    planned = [addition.plugin for addition in planner.additions.values()]
    return any(map(is_dbt, [*planner.workspace.project.plugins, *planned]))


def _write(runner: Runner, addition: Addition) -> None:
    plugin, project = addition.plugin, runner.workspace.project
    present = project.find_plugin(plugin.name, plugin.type)
    keys = dict.fromkeys([*filter(addition.entry.__contains__, _KEY_ORDER), *addition.entry])
    entry = {key: addition.entry[key] for key in keys}
    with edit_file(runner.workspace, present.location if present else None) as file:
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
    runner.inform(" ".join([f"{verb} the {plugin}{variant}.", *addition.notes]))


def _copy(runner: Runner, bundle: Plugin, installs: bool) -> bool:
    """Tell whether it went without a failure."""
    if not installs:
        message = f"The files of '{bundle.name}' are in its package, so they were not copied."
        runner.warn(Problem(message, f"Get them with `meltano-dagster add files {bundle.name}`."))
        return True
    try:
        copy_bundle(runner, bundle)
    except InstallError as error:
        runner.report(error)
        return False
    return True
