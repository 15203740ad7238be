"""The `install` command: lock what is not locked, then install or upgrade."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from meltano_dagster.dbt.commands import is_dbt
from meltano_dagster.errors import ConfigurationError, InstallError
from meltano_dagster.operations.manage.add import install_transforms, plan_related, write_additions
from meltano_dagster.operations.manage.additions import Planner
from meltano_dagster.operations.manage.lock import lock
from meltano_dagster.project.plugin import Plugin, PluginType
from meltano_dagster.runtime.installing import install_plugins
from meltano_dagster.runtime.runner import Runner


def install_or_upgrade(
    runner: Runner,
    plugins: Sequence[Plugin],
    *,
    clean: bool = False,
    force: bool = False,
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
            runner.report(error)

    if unlocked := [plugin for plugin in plugins if plugin.lacks_lock]:
        with trying():
            failed += lock(runner, unlocked)
    if include_related:
        with trying("the related plugins"):
            plugins = [*plugins, *_related(runner, _current(runner, plugins))]
    usable = []
    for plugin in _current(runner, plugins):
        if not (plugin.lacks_lock and plugin.name in failed):
            with trying(plugin.name):
                plugin.raise_if_broken()
                usable.append(plugin)
    if transforms := [plugin.name for plugin in usable if plugin.type is PluginType.TRANSFORMS]:
        with trying(*transforms):
            install_transforms(runner)
    failures = install_plugins(
        runner, usable, upgrade=True, clean=clean, force=force, parallelism=parallelism
    )
    return [*failed, *(plugin.name for plugin in usable if plugin in failures)]


def _current(runner: Runner, plugins: Sequence[Plugin]) -> list[Plugin]:
    """The same plugins, each once, in the project as it now stands."""
    return list(dict.fromkeys(runner.workspace.project.plugin(p.name, p.type) for p in plugins))


def _related(runner: Runner, plugins: Sequence[Plugin]) -> list[Plugin]:
    """The extractors' transforms, added from the Hub if need be, and the dbt that runs them."""
    planner, added = Planner(runner.workspace), []
    plan_related(runner, planner, plugins)
    if planner.additions:
        added = write_additions(runner, planner)
    project = runner.workspace.project
    namespaces = {p.namespace for p in plugins if p.type is PluginType.EXTRACTORS}
    added += [p for p in project.plugins_of(PluginType.TRANSFORMS) if p.namespace in namespaces]
    return added and [*added, *[plugin for plugin in project.plugins if is_dbt(plugin)][:1]]
