"""From a resolved plugin to the command that starts it."""

from __future__ import annotations

import json
import os
import shlex
from collections.abc import Sequence
from pathlib import Path

from meltano_dagster.errors import ConfigurationError
from meltano_dagster.processes.guard import Command, write_private
from meltano_dagster.project.plugin import Plugin, PluginType
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.runtime.installing import environment_of
from meltano_dagster.runtime.workspace import Workspace
from meltano_dagster.settings.expansion import expand
from meltano_dagster.settings.resolver import ResolvedPlugin

# Linux starts no program that has a longer variable.
_LONGEST_VARIABLE_BYTES = 128 * 1024 - 1


def launch_command(
    context: RunContext,
    resolved: ResolvedPlugin,
    arguments: Sequence[str] = (),
    *,
    command: str | None = None,
    executable: str | None = None,
) -> Command:
    """A named command brings its own arguments; without one, a Singer plugin gets its config."""
    plugin, workspace = resolved.plugin, context.workspace
    variables = {"MELTANO_JOB_TRIGGER": context.trigger, **process_variables(workspace, resolved)}
    first: list[str] = []
    if command:
        executable = executable or plugin.command(command).executable
        first = command_arguments(plugin, command, variables)
    elif plugin.type.is_singer:
        first = ["--config", private_json(context, "config", json.dumps(resolved.config()))]
    program = _program(workspace, plugin, executable or plugin.executable)
    cwd = workspace.cwd
    if plugin.type is PluginType.TRANSFORMERS:
        cwd = cwd / (resolved.settings.get("project_dir") or "")
    return Command(plugin.name, [program, *first, *arguments], variables, cwd)


def process_variables(workspace: Workspace, resolved: ResolvedPlugin) -> dict[str, str]:
    variables = resolved.process_variables()
    for name in ("VIRTUAL_ENV", "PYTHONPATH"):  # They are ours, not the plugin's.
        variables.pop(name, None)
    if environment := environment_of(workspace, resolved.plugin):
        variables["VIRTUAL_ENV"] = str(environment.venv)
        variables["PATH"] = os.pathsep.join([str(environment.bin), *os.get_exec_path(variables)])
    if resolved.plugin.type.is_singer:  # A setting that is too long is in its config file anyway.
        if workspace.resolver.settings["cli.log_level"] == "debug":
            variables.setdefault("SINGER_SDK_LOG_LEVEL", "DEBUG")
        return {
            name: value
            for name, value in variables.items()
            if len(f"{name}={value}".encode(errors="replace")) < _LONGEST_VARIABLE_BYTES
        }
    return variables


def private_json(context: RunContext, name: str, text: str) -> str:
    return write_private(context.guard.private_directory() / f"{name}.json", text)


def command_arguments(plugin: Plugin, command: str, variables: dict[str, str]) -> list[str]:
    """Words are split before they are expanded, so that a value is never more than one."""
    try:
        words = shlex.split(plugin.command(command).args)
    except ValueError:
        raise ConfigurationError(
            f"The command '{command}' of {plugin} has a quote that is not closed.",
            location=plugin.location,
        ) from None
    arguments = [expand(word, variables, lambda _: None) for word in words]
    for word, argument in zip(words, arguments, strict=True):
        if word and not argument:
            raise ConfigurationError(
                f"The command '{command}' of {plugin} refers to {word}, which is unset or empty.",
                "Set that variable, or change the command.",
                plugin.location,
            )
    return arguments


def _program(workspace: Workspace, plugin: Plugin, executable: str) -> str:
    environment = environment_of(workspace, plugin)
    if environment and (environment.bin / executable).exists():
        return str(environment.bin / executable)
    if "/" in executable:
        return str(Path(workspace.project.root, executable))
    # A program of that name on PATH would not be the version that pip_url asks for.
    return str(environment.bin / executable) if environment else executable
