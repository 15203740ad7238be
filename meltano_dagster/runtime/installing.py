"""Getting plugins ready to run: their lock files from the Hub, and their packages."""

from __future__ import annotations

import os
import shlex
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from meltano_dagster.errors import (
    ConfigurationError,
    InstallError,
    MeltanoDagsterError,
    PluginFailedError,
)
from meltano_dagster.masking.secrets import url_secrets
from meltano_dagster.plugins.environments import PluginEnvironment
from meltano_dagster.plugins.lock_files import save_lock, unlocked_namesakes
from meltano_dagster.processes.guard import Command
from meltano_dagster.project.plugin import DefinitionName, Plugin, PluginType
from meltano_dagster.project.plugin_reader import find_lock
from meltano_dagster.project.project import MeltanoProject
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.runtime.events import Notice
from meltano_dagster.runtime.workspace import Workspace
from meltano_dagster.settings.expansion import Subject
from meltano_dagster.settings.resolver import ResolvedPlugin

if TYPE_CHECKING:
    from meltano_dagster.plugins.hub import Hub


class _HasPlugins(Protocol):
    @property
    def plugins(self) -> list[Plugin]: ...

    def within(self: _Block, project: MeltanoProject) -> _Block: ...


_Block = TypeVar("_Block", bound=_HasPlugins)


def hub_of(workspace: Workspace) -> Hub:
    from meltano_dagster.plugins.hub import Hub  # Slow to import.

    settings = workspace.resolver.settings
    return Hub(
        settings["hub_url"], auth=settings["hub_url_auth"], api_root=settings["hub_api_root"]
    )


def lock_missing(context: RunContext, plugins: Iterable[Plugin]) -> RunContext:
    """Fetch the lock files that these plugins lack, and return a context that has them."""
    unlocked = [plugin for plugin in plugins if plugin.lacks_lock]
    namesakes = unlocked_namesakes(context.workspace.project, unlocked)
    missing = {plugin.definition: plugin for plugin in (*namesakes, *unlocked)}
    for definition, plugin in missing.items():
        try:
            context.workspace.raise_if_readonly()
            hub = hub_of(context.workspace)
            content = hub.definition(definition.type.value, definition.name, definition.variant)
            write_lock(context, definition, content)
        except (InstallError, ConfigurationError) as error:
            cause = plugin.problem.message if plugin.problem else ""
            raise type(error)(
                f"{cause} It could not be fetched: {error.problem.message}",
                error.problem.hint,
                plugin.location,
            ) from None
    return context.reloaded() if missing else context


def with_locks(context: RunContext, blocks: Sequence[_Block]) -> tuple[RunContext, list[_Block]]:
    """A context that has the blocks' lock files, and the same blocks in its project."""
    locked = lock_missing(context, [plugin for block in blocks for plugin in block.plugins])
    if locked is context:
        return context, list(blocks)
    return locked, [block.within(locked.workspace.project) for block in blocks]


def write_lock(context: RunContext, definition: DefinitionName, content: Mapping[str, Any]) -> None:
    project = context.workspace.project
    is_default = definition.variant != content["variant"] and not find_lock(
        project.root, definition
    )
    path = save_lock(project, definition, content)
    default = ", the Hub's default," if is_default else ""
    context.inform(
        f"Locked the variant '{content['variant']}'{default} of '{definition.name}' "
        f"in {path.relative_to(project.root)}."
    )


def environment_of(workspace: Workspace, plugin: Plugin) -> PluginEnvironment | None:
    """None for a plugin with no package. A transform's `pip_url` names a dbt package."""
    if not plugin.pip_url or plugin.type is PluginType.TRANSFORMS:
        return None
    resolver = workspace.resolver
    pip_url = resolver.expand(
        plugin.pip_url,
        _install_variables(workspace, plugin),
        Subject(f"pip_url of {plugin}", plugin.location),
    )
    try:
        pip_args = tuple(shlex.split(pip_url))
    except ValueError:
        raise ConfigurationError(
            f"The pip_url of {plugin} has a quote that is not closed.", location=plugin.location
        ) from None
    python = plugin.python or resolver.settings["python"]
    directory = workspace.directory / plugin.type.value / plugin.directory_name
    return PluginEnvironment(
        directory,
        pip_args,
        python and str(python),
        workspace.project.root,
        with_pip=resolver.settings["venv.backend"] == "virtualenv",
    )


def install(
    context: RunContext,
    plugin: Plugin,
    *,
    upgrade: bool = False,
    clean: bool = False,
    force: bool = False,
) -> bool:
    """Make a plugin's environment current, and tell whether that took any work."""
    workspace = context.workspace
    environment = environment_of(workspace, plugin)
    if environment is None or (environment.is_current() and not (upgrade or clean)):
        return False
    context.masker.add(secret for word in environment.pip_args for secret in url_secrets(word))
    context.warn_of_settings()
    variables = _install_variables(workspace, plugin)

    def run(argv: Sequence[str]) -> None:
        command = Command("uv", argv, variables, workspace.project.root)
        try:
            context.chain([command], log=lambda _, text: context.emit(Notice("debug", text))).run()
        except PluginFailedError as error:
            raise InstallError(
                f"The {plugin} could not be installed: {error}",
                "Check its pip_url and its python.",
                plugin.location,
            ) from None

    context.inform(f"Installing the {plugin}.")
    wait = context.waiter(f"another install of the {plugin}")
    environment.install(run, upgrade=upgrade, clean=clean, force=force, wait=wait)
    return True


def install_missing(context: RunContext, plugins: Iterable[Plugin]) -> None:
    automatic = context.workspace.resolver.settings["auto_install"]
    if automatic if context.installs is None else context.installs:
        for plugin in plugins:
            install(context, plugin)


def ready(context: RunContext, plugin: Plugin) -> ResolvedPlugin:
    """Resolve a plugin on its own, and install it if need be."""
    resolved = context.resolve(plugin)
    install_missing(context, [plugin])
    return resolved


def install_plugins(
    context: RunContext,
    plugins: Iterable[Plugin],
    *,
    upgrade: bool = False,
    clean: bool = False,
    force: bool = False,
    parallelism: int | None = None,
) -> dict[Plugin, MeltanoDagsterError]:
    """Install several at once. Report each failure as it happens, and return them all."""
    from concurrent.futures import ThreadPoolExecutor  # Slow to import.

    sharing: dict[tuple[str, str], list[Plugin]] = {}
    for plugin in plugins:
        sharing.setdefault((plugin.type, plugin.directory_name), []).append(plugin)
    failures: dict[Plugin, MeltanoDagsterError] = {}

    def install_shared(group: list[Plugin]) -> None:
        try:
            if install(context, group[0], upgrade=upgrade, clean=clean, force=force):
                context.inform(f"Installed the {group[0]}.")
        except MeltanoDagsterError as error:
            failures.update(dict.fromkeys(group, error))
            if not context.cancellation.reason:
                context.report(error)

    with ThreadPoolExecutor(parallelism or os.cpu_count()) as pool:
        list(pool.map(install_shared, sharing.values()))
    context.cancellation.raise_if_requested()
    return failures


def _install_variables(workspace: Workspace, plugin: Plugin) -> dict[str, str]:
    version = f"{sys.version_info.major}.{sys.version_info.minor}"
    return {"MELTANO__PYTHON_VERSION": version, **workspace.resolver.plugin(plugin).variables}
