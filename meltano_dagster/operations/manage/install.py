"""The `install` command: lock what is not locked, then install or upgrade."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from meltano_dagster.dbt.commands import is_dbt, transformer_of
from meltano_dagster.errors import ConfigurationError, InstallError
from meltano_dagster.operations.manage.add import install_transforms, plan_related, write_additions
from meltano_dagster.operations.manage.additions import Planner
from meltano_dagster.operations.manage.lock import lock
from meltano_dagster.project.blocks import parse_blocks
from meltano_dagster.project.entries import Schedule
from meltano_dagster.project.pairs import scheduled_pair
from meltano_dagster.project.plugin import Plugin, PluginType
from meltano_dagster.project.project import MeltanoProject
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.runtime.installing import install_plugins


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
            context, unknown = lock(context, unlocked)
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
    return context, added and [
        *added,
        *[plugin for plugin in project.plugins if is_dbt(plugin)][:1],
    ]


def chosen_plugins(
    project: MeltanoProject, plugin_type: PluginType | None, names: Sequence[str]
) -> list[Plugin]:
    """With no names, all of the type. A name that the project lacks is an error."""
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
