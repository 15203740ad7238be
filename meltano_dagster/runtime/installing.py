"""Installing plugins' packages."""

from __future__ import annotations

import os
import shlex
import sys
from collections.abc import Iterable, Sequence

from meltano_dagster.errors import (
    ConfigurationError,
    InstallError,
    MeltanoDagsterError,
    PluginFailedError,
)
from meltano_dagster.plugins.environments import PluginEnvironment
from meltano_dagster.processes.guard import Command
from meltano_dagster.project.plugin import Plugin, PluginType
from meltano_dagster.runtime.events import Notice
from meltano_dagster.runtime.runner import Runner
from meltano_dagster.runtime.workspace import Workspace
from meltano_dagster.settings.expander import Subject
from meltano_dagster.settings.secrets import url_secrets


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


def install_plugins(
    runner: Runner,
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
            if install(runner, group[0], upgrade=upgrade, clean=clean, force=force):
                runner.inform(f"Installed the {group[0]}.")
        except MeltanoDagsterError as error:
            failures.update(dict.fromkeys(group, error))
            if not runner.cancellation.reason:
                runner.report(error)

    with ThreadPoolExecutor(parallelism or os.cpu_count()) as pool:
        list(pool.map(install_shared, sharing.values()))
    runner.cancellation.raise_if_requested()
    return failures


def _install_variables(workspace: Workspace, plugin: Plugin) -> dict[str, str]:
    version = f"{sys.version_info.major}.{sys.version_info.minor}"
    return {"MELTANO__PYTHON_VERSION": version, **workspace.resolver.plugin(plugin).variables}
