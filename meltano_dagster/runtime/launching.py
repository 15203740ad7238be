"""Launching a plugin: its command, its variables, and its turn with a rotating token."""

from __future__ import annotations

import os
import shlex
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from meltano_dagster.errors import ConfigurationError, Problem, StorageError
from meltano_dagster.plugins.environments import interpreter_of
from meltano_dagster.processes.guard import Command, write_private
from meltano_dagster.project.plugin import Plugin, PluginType
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.runtime.installing import environment_of
from meltano_dagster.runtime.rotation import Credentials
from meltano_dagster.runtime.workspace import Workspace
from meltano_dagster.settings.expansion import expand
from meltano_dagster.settings.resolver import ResolvedPlugin

# Linux starts no program that has a longer variable, or more in all, whatever its stack's limit.
_LONGEST_VARIABLE_BYTES = 128 * 1024 - 1
_MOST_BYTES = 6 * 2**20
_POINTER_BYTES = 8


def launch_command(
    context: RunContext,
    resolved: ResolvedPlugin,
    arguments: Sequence[str] = (),
    *,
    command: str | None = None,
    executable: str | None = None,
) -> Command:
    """The command that starts a plugin: a named one, or for a Singer plugin with its config."""
    plugin, workspace = resolved.plugin, context.workspace
    first: list[str] = []
    if plugin.type.is_singer:
        credentials = Credentials(workspace, resolved)
        resolved, path = context.configs.prepare(credentials, discovers="--discover" in arguments)
        first = ["--config", str(path)]
        fault = credentials.refresh_tokens and workspace.storage.ledger.fault
        if fault:
            message = f"The {plugin} gets the refresh token that you gave, and no later one."
            context.warn(Problem(message, str(fault), code="token-not-kept"))
    variables = {"MELTANO_JOB_TRIGGER": context.trigger, **process_variables(workspace, resolved)}
    _refuse_too_much(plugin, variables)
    if command:
        executable = executable or plugin.command(command).executable
        first = command_arguments(plugin, command, variables)
    program = _program(workspace, plugin, executable or plugin.executable)
    cwd = workspace.cwd
    if plugin.type is PluginType.TRANSFORMERS:
        cwd = cwd / (resolved.settings.get("project_dir") or "")
    return Command(plugin.name, [program, *first, *arguments], variables, cwd)


def python_script(command: Command) -> tuple[list[str], Path] | None:
    """The Python that would run a command's program, and that program. None if it is no script."""
    with suppress(OSError, ValueError):  # The program says why when it is run.
        if script := shutil.which(command.argv[0], path=command.env.get("PATH")):
            python = interpreter_of(Path(script))
            if any(Path(word).name.startswith("python") for word in python):
                return python, Path(script)
    return None


@contextmanager
def taking_turns(
    context: RunContext, plugins: Sequence[ResolvedPlugin], *, is_shard: bool = False
) -> Iterator[None]:
    """Hold the plugins' rotating tokens while they run, and wait while another process does.

    Two that started with one single-use token would both try to spend it. Shards start at the same
    moment, so they take turns with any refresh token until its program is seen not to rotate it.
    """
    everyone = [Credentials(context.workspace, plugin) for plugin in plugins]
    context.configs.save()
    locks = {lock for each in everyone for lock in each.locks(is_shard=is_shard)}
    with ExitStack() as turn:
        if locks:
            wait = context.waiter("another process that uses the same rotating token")
            turn.enter_context(context.workspace.storage.database.holding(locks, wait))
            if is_shard and not any(each.locks(is_shard=True) for each in everyone):
                turn.close()  # The shard before this one has shown that there is no need.
        try:
            yield
        finally:
            with suppress(StorageError):  # The end of the run reports it.
                context.configs.save()
        if is_shard and locks:
            for each in everyone:
                if each.refresh_tokens and not each.kept():
                    each.tokens.note_as_steady()


def process_variables(workspace: Workspace, resolved: ResolvedPlugin) -> dict[str, str]:
    variables = resolved.process_variables()
    for name in ("VIRTUAL_ENV", "PYTHONPATH"):  # They are ours, not the plugin's.
        variables.pop(name, None)
    if environment := environment_of(workspace, resolved.plugin):
        variables["VIRTUAL_ENV"] = str(environment.venv)
        variables["PATH"] = os.pathsep.join([str(environment.bin), *os.get_exec_path(variables)])
    if resolved.plugin.type.is_singer and workspace.resolver.settings["cli.log_level"] == "debug":
        variables.setdefault("LOGLEVEL", "DEBUG")  # The Singer SDK's.
    return _fitted(resolved, variables)


def _fitted(resolved: ResolvedPlugin, variables: dict[str, str]) -> dict[str, str]:
    """Leave out the longest copies of settings until the rest fit, with room to start others.

    A Singer plugin has its own in its config file, and those of the plugins before it in a pipeline
    have already gone into any value that refers to them.
    """
    is_singer = resolved.plugin.type.is_singer
    sizes = _sizes(variables)
    surplus = sum(sizes.values()) - _room() // 2
    if surplus <= 0 and max(sizes.values()) <= _LONGEST_VARIABLE_BYTES:
        return variables
    copies = set(resolved.pipeline)
    if is_singer:
        copies.update(resolved.settings.as_variables())
    for name in sorted(sizes, key=sizes.__getitem__, reverse=True):
        is_too_long = sizes[name] - _POINTER_BYTES > _LONGEST_VARIABLE_BYTES
        if (name in copies and (surplus > 0 or is_too_long)) or (is_singer and is_too_long):
            surplus -= sizes[name]
            del variables[name]
    return variables


def _refuse_too_much(plugin: Plugin, variables: dict[str, str]) -> None:
    sizes = _sizes(variables)
    total, longest = sum(sizes.values()), max(sizes, key=sizes.__getitem__)
    if total > _room() or sizes[longest] - _POINTER_BYTES > _LONGEST_VARIABLE_BYTES:
        raise ConfigurationError(
            f"The {plugin} cannot be started with so much in its variables: {total:,} bytes, of "
            f"which {longest} has {sizes[longest]:,}. The system takes {_room():,} in all, and "
            f"{_LONGEST_VARIABLE_BYTES:,} in one.",
            "Keep long values in files, and give the plugin their paths.",
            plugin.location,
            code="variables-too-long",
        )


def _sizes(variables: dict[str, str]) -> dict[str, int]:
    return {
        name: len(f"{name}={value}\0".encode(errors="replace")) + _POINTER_BYTES
        for name, value in variables.items()
    }


def _room() -> int:
    """How many bytes a new process can have in its arguments and variables."""
    return min(os.sysconf("SC_ARG_MAX"), _MOST_BYTES)


def private_json(context: RunContext, name: str, text: str) -> str:
    return write_private(context.guard.private_directory() / f"{name}.json", text)


def command_arguments(plugin: Plugin, command: str, variables: dict[str, str]) -> list[str]:
    """A command's arguments. They are split before they are expanded, so a value is one word."""
    try:
        words = shlex.split(plugin.command(command).args)
    except ValueError:
        raise ConfigurationError(
            f"The command '{command}' of {plugin} has a quote that is not closed.",
            location=plugin.location,
        ) from None
    arguments = [expand(word, variables) for word in words]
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
