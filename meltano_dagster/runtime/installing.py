"""Installing a plugin's package and fetching its definition, when a run finds them missing."""

from __future__ import annotations

import shlex
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from meltano_dagster.errors import ConfigurationError, InstallError, PluginFailedError
from meltano_dagster.plugins.declared import save_lock, unlocked_namesakes
from meltano_dagster.plugins.environments import PluginEnvironment
from meltano_dagster.processes.guard import Command
from meltano_dagster.project.locks import find_lock
from meltano_dagster.project.plugin import DefinitionName, Plugin, PluginType
from meltano_dagster.runtime.events import Notice
from meltano_dagster.runtime.runner import Runner
from meltano_dagster.runtime.workspace import Workspace
from meltano_dagster.settings.expander import Subject
from meltano_dagster.settings.secrets import url_secrets

if TYPE_CHECKING:
    from meltano_dagster.plugins.hub import Hub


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
    return PluginEnvironment(directory, pip_args, python and str(python), workspace.project.root)


def install(
    runner: Runner,
    plugin: Plugin,
    *,
    upgrade: bool = False,
    clean: bool = False,
    force: bool = False,
) -> bool:
    """Make a plugin's environment current, and tell whether that took any work."""
    workspace = runner.workspace
    environment = environment_of(workspace, plugin)
    if environment is None or (environment.is_current() and not (upgrade or clean)):
        return False
    runner.masker.add(secret for word in environment.pip_args for secret in url_secrets(word))
    runner.warn_of_settings()
    variables = _install_variables(workspace, plugin)

    def run(argv: Sequence[str]) -> None:
        command = Command("uv", argv, variables, workspace.project.root)
        try:
            runner.chain([command], log=lambda _, text: runner.emit(Notice("debug", text))).run()
        except PluginFailedError as error:
            raise InstallError(
                f"The {plugin} could not be installed: {error}",
                "Check its pip_url and its python.",
                plugin.location,
            ) from None

    runner.inform(f"Installing the {plugin}.")
    wait = runner.waiter(f"another install of the {plugin}")
    environment.install(run, upgrade=upgrade, clean=clean, force=force, wait=wait)
    return True


def install_missing(runner: Runner, plugins: Iterable[Plugin]) -> None:
    automatic = runner.workspace.resolver.settings["auto_install"]
    if automatic if runner.installs is None else runner.installs:
        for plugin in plugins:
            install(runner, plugin)


def hub_of(workspace: Workspace) -> Hub:
    from meltano_dagster.plugins.hub import Hub

    settings = workspace.resolver.settings
    return Hub(
        settings["hub_url"], auth=settings["hub_url_auth"], api_root=settings["hub_api_root"]
    )


def lock_missing(runner: Runner, plugins: Iterable[Plugin]) -> bool:
    """Fetch the lock files that these plugins lack, and tell whether the project was reloaded."""
    unlocked = [plugin for plugin in plugins if plugin.lacks_lock]
    namesakes = unlocked_namesakes(runner.workspace.project, unlocked)
    missing = {plugin.definition: plugin for plugin in (*namesakes, *unlocked)}
    for definition, plugin in missing.items():
        try:
            runner.workspace.raise_if_readonly()
            fetch_lock(runner, hub_of(runner.workspace), definition)
        except (InstallError, ConfigurationError) as error:
            cause = plugin.problem.message if plugin.problem else ""
            raise type(error)(
                f"{cause} It could not be fetched: {error.problem.message}",
                error.problem.hint,
                plugin.location,
            ) from None
    if missing:
        runner.switch_to(runner.workspace.reloaded())
    return bool(missing)


def fetch_lock(runner: Runner, hub: Hub, definition: DefinitionName) -> None:
    content = hub.definition(definition.type.value, definition.name, definition.variant)
    write_lock(runner, definition, content)


def write_lock(runner: Runner, definition: DefinitionName, content: Mapping[str, Any]) -> None:
    project = runner.workspace.project
    is_default = definition.variant != content["variant"] and not find_lock(
        project.root, definition
    )
    path = save_lock(project, definition, content)
    default = ", the Hub's default," if is_default else ""
    runner.inform(
        f"Locked the variant '{content['variant']}'{default} of '{definition.name}' "
        f"in {path.relative_to(project.root)}."
    )


def _install_variables(workspace: Workspace, plugin: Plugin) -> dict[str, str]:
    version = f"{sys.version_info.major}.{sys.version_info.minor}"
    return {"MELTANO__PYTHON_VERSION": version, **workspace.resolver.plugin(plugin).variables}
