"""`invoke` and `test`: one plugin, on its own."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from meltano_dagster.dbt.commands import runs_dbt
from meltano_dagster.errors import ConfigurationError, PluginFailedError
from meltano_dagster.processes.attached import run_attached
from meltano_dagster.project.mappings import find_plugin_or_mapping
from meltano_dagster.project.plugin import Plugin, PluginType
from meltano_dagster.runtime.blocks import CommandBlock
from meltano_dagster.runtime.commands import ready
from meltano_dagster.runtime.discovery import select_streams
from meltano_dagster.runtime.file_locks import holding
from meltano_dagster.runtime.hub_definitions import lock_missing
from meltano_dagster.runtime.launching import launch_command
from meltano_dagster.runtime.runner import Runner
from meltano_dagster.runtime.transforms import ready_dbt
from meltano_dagster.settings.resolved import ResolvedPlugin
from meltano_dagster.singer.messages import Tally


def locked_plugin(runner: Runner, name: str, plugin_type: PluginType | None = None) -> Plugin:
    """Look a plugin up, fetching its lock file if it has none."""
    lock_missing(runner, [find_plugin_or_mapping(runner.workspace.project, name, plugin_type)])
    plugin = find_plugin_or_mapping(runner.workspace.project, name, plugin_type)
    plugin.raise_if_broken()
    return plugin


def invoke(
    runner: Runner,
    block: CommandBlock,
    arguments: Sequence[str],
    write_stderr: Callable[[str], None],
    *,
    refresh_catalog: bool = False,
) -> int:
    """Run a plugin on the user's own input and output, and return its exit code."""
    plugin, files = block.plugin, []
    if runs_dbt(plugin, block.command):
        dbt = ready_dbt(runner, plugin)
        command = dbt.command(arguments, block.command)
        files = dbt.files(command)
    else:
        resolved = ready(runner, plugin)
        if plugin.type is PluginType.EXTRACTORS and not (arguments or block.command):
            arguments = _catalog_arguments(runner, resolved, refresh=refresh_catalog)
        command = launch_command(runner, resolved, arguments, command=block.command)
    with holding(runner, files):
        return run_attached(command, runner.guard, runner.masker, runner.cancellation, write_stderr)


def chosen_tests(
    runner: Runner, names: Sequence[str], *, everything: bool
) -> Iterator[CommandBlock]:
    """A test is a command whose name starts with `test`. A plugin's name stands for all of its."""
    if everything:
        names = [plugin.name for plugin in runner.workspace.project.plugins if _tests(plugin)]
    for word in names:
        name, _, command = word.partition(":")
        plugin = locked_plugin(runner, name)
        if command:
            plugin.command(command)
        elif not _tests(plugin):
            raise ConfigurationError(f"The {plugin} has no command whose name starts with `test`.")
        yield from (
            CommandBlock(plugin, test) for test in ([command] if command else _tests(plugin))
        )


def try_extractor(runner: Runner, plugin: Plugin) -> None:
    """Run an extractor until its first record, and raise if it sends none."""
    if plugin.type is not PluginType.EXTRACTORS:
        raise ConfigurationError(f"Only an extractor can be tested, not the {plugin}.")
    resolved, tally = ready(runner, plugin), Tally()

    def look_for_a_record(block: bytes) -> None:
        tally.observe(block)
        if tally.rows or tally.batched:
            raise _SeenEnoughError

    command = launch_command(runner, resolved, _catalog_arguments(runner, resolved, refresh=False))
    with suppress(_SeenEnoughError):
        runner.chain([command], output=look_for_a_record).run()
        raise PluginFailedError(
            f"The {plugin} ended without sending a record.",
            f"Check what it selects with `meltano-dagster select {plugin.name} --list`.",
        )


class _SeenEnoughError(Exception):
    pass


def _catalog_arguments(runner: Runner, extractor: ResolvedPlugin, *, refresh: bool) -> list[str]:
    selection = select_streams(runner, extractor, refresh=refresh)
    return selection.arguments(runner, {s.id for s in selection.chosen}) if selection else []


def _tests(plugin: Plugin) -> list[str]:
    return [name for name in plugin.commands if name.startswith("test")]
