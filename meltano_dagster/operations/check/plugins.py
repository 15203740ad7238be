"""The checks of each plugin: its definition, its packages, and whether it can be started."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterable, Iterator

from meltano_dagster.errors import ConfigurationError, Location, Problem
from meltano_dagster.operations.check.findings import Finding, Usage
from meltano_dagster.operations.check.settings import check_settings, check_written_settings
from meltano_dagster.operations.prepare import is_needed
from meltano_dagster.plugins.environments import PluginEnvironment
from meltano_dagster.plugins.lock_files import implied_variants, package_lock_path
from meltano_dagster.plugins.package_locks import PackageLock
from meltano_dagster.project.plugin import Plugin, PluginType
from meltano_dagster.project.project import MeltanoProject
from meltano_dagster.runtime.installing import environment_of, pip_url_of
from meltano_dagster.runtime.workspace import Workspace

_LOCK_PACKAGES = "Run `meltano-dagster lock --packages`, and commit its files."
# By a finding's code, the gravest first. A definition may be wrong about a `missing-setting`.
_OBSTACLES = {
    "definition": "no usable definition",
    "unlocked": "no usable definition",
    "installed-elsewhere": "moved, and not run since",
    "not-installed": "not installed",
    "setting": "settings not in order",
}


def check_plugin(workspace: Workspace, usage: Usage, plugin: Plugin) -> Iterator[Finding]:
    if plugin.problem:
        code = "unlocked" if plugin.lacks_lock else "definition"
        yield Finding("error" if is_needed(plugin) else "warning", code, plugin.problem)
        if plugin.lacks_lock and is_needed(plugin):
            yield from check_written_settings(workspace.resolver, plugin)
    elif is_needed(plugin):
        yield from check_settings(workspace, usage, plugin)
        try:
            yield from _check_installation(workspace, usage, plugin)
        except ConfigurationError as error:
            yield Finding("error", "setting", error.problem)


def obstacle_in(findings: Iterable[Finding]) -> str | None:
    """Why the plugin that these findings are of cannot be started, if so."""
    codes = {finding.code for finding in findings}
    return next((words for code, words in _OBSTACLES.items() if code in codes), None)


def check_pins(project: MeltanoProject) -> Iterator[Finding]:
    """Note what a later install may choose anew: variants that are not stated, and packages."""
    for plugin, text in implied_variants(project).items():
        hint = "State it with `variant`, which Meltano 4 needs."
        yield Finding("note", "variant", Problem(text, hint, plugin.location))
    unpinned = [
        plugin.name
        for plugin in filter(is_needed, project.plugins)
        if plugin.pip_url and plugin.type is not PluginType.TRANSFORMS and not plugin.problem
        if _owner(plugin) is plugin and not package_lock_path(project.root, plugin).exists()
    ]
    if unpinned:
        message = (
            f"The packages of {', '.join(unpinned)} are not locked, so an install takes the "
            "newest that fit."
        )
        yield Finding("note", "unpinned", Problem(message, _LOCK_PACKAGES))


def _owner(plugin: Plugin) -> Plugin:
    """The plugin whose installation this one uses. All who share it then have the same findings."""
    return [each for each in plugin.lineage() if each.directory_name == plugin.directory_name][-1]


def _check_installation(workspace: Workspace, usage: Usage, plugin: Plugin) -> Iterator[Finding]:
    environment = environment_of(workspace, plugin)
    if environment and not environment.is_current():
        yield _not_installed(workspace, _owner(plugin), environment)
    elif plugin.type.is_singer:  # Others may have a program for each command.
        program = plugin.executable
        variables = workspace.resolver.plugin(plugin).variables
        path = str(environment.bin) if environment else variables.get("PATH", os.defpath)
        command = workspace.project.root / program if "/" in program else program
        if not shutil.which(command, path=path):
            message = f"The executable '{program}' of the {plugin} is not to be found."
            problem = Problem(
                message, "Check the plugin's `executable` and `pip_url`.", plugin.location
            )
            yield Finding(usage.level(plugin), "not-installed", problem)
    if environment and _owner(plugin) is plugin:
        yield from _check_package_lock(workspace, plugin, environment)


def _not_installed(workspace: Workspace, plugin: Plugin, environment: PluginEnvironment) -> Finding:
    is_automatic = workspace.resolver.settings["auto_install"]
    if not is_automatic and environment.is_current(even_if_moved=True):
        message = f"The {plugin} was installed in another folder. Its first run adopts it."
        return Finding("note", "installed-elsewhere", Problem(message, None, plugin.location))
    state = "is out of date" if environment.venv.exists() else "is not installed"
    ending = "or leave it to the first run" if is_automatic else "as auto_install is off"
    problem = Problem(
        f"The {plugin} {state}.", f"Run `meltano-dagster install`, {ending}.", plugin.location
    )
    return Finding("warning" if is_automatic else "error", "not-installed", problem)


def _check_package_lock(
    workspace: Workspace, plugin: Plugin, environment: PluginEnvironment
) -> Iterator[Finding]:
    path = package_lock_path(workspace.project.root, plugin)
    if not path.exists():
        return
    try:
        if not PackageLock.read(path).was_made_for(pip_url_of(workspace, plugin, environment)):
            message = (
                f"The pip_url of the {plugin}, or a file that it names, has changed since its "
                "packages were locked."
            )
            yield Finding(
                "warning", "package-lock", Problem(message, _LOCK_PACKAGES, Location(path))
            )
    except ConfigurationError as error:
        yield Finding("error", "package-lock", error.problem)
