"""`invoke` and `test`: one plugin, on its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress

from meltano_dagster.dbt.commands import runs_dbt
from meltano_dagster.dbt.transforms import ready_dbt
from meltano_dagster.errors import ConfigurationError, PluginFailedError
from meltano_dagster.load.plan.discovery import select_streams
from meltano_dagster.processes.attached import run_attached
from meltano_dagster.project.blocks import CommandBlock
from meltano_dagster.project.plugin import Plugin, PluginType
from meltano_dagster.project.project import find_plugin_or_mapping
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.runtime.installing import lock_missing, ready
from meltano_dagster.runtime.launching import launch_command, taking_turns
from meltano_dagster.settings.resolver import ResolvedPlugin
from meltano_dagster.singer.messages import Tally


def locked_plugin(
    context: RunContext, name: str, plugin_type: PluginType | None = None
) -> tuple[RunContext, Plugin]:
    """Look a plugin up, in a context that has its lock file."""
    plugin = find_plugin_or_mapping(context.workspace.project, name, plugin_type)
    if plugin.lacks_lock:
        context = lock_missing(context, [plugin])
        plugin = find_plugin_or_mapping(context.workspace.project, name, plugin_type)
    plugin.raise_if_broken()
    return context, plugin


def invoke(
    context: RunContext,
    block: CommandBlock,
    arguments: Sequence[str],
    write_stderr: Callable[[str], None],
    *,
    refresh_catalog: bool = False,
    on_start: Callable[[], object] = lambda: None,
) -> int:
    """Run a plugin on the user's own input and output, and return its exit code."""
    plugin = block.plugin
    with ExitStack() as stack:
        if runs_dbt(plugin, block.command):
            dbt = ready_dbt(context, plugin)
            command = dbt.command(arguments, block.command)
            stack.enter_context(dbt.running(command))
        else:
            resolved = ready(context, plugin)
            if plugin.type is PluginType.EXTRACTORS and not (arguments or block.command):
                arguments = _catalog_arguments(context, resolved, refresh=refresh_catalog)
            stack.enter_context(taking_turns(context, [resolved]))
            command = launch_command(context, resolved, arguments, command=block.command)
        on_start()
        return run_attached(
            command, context.guard, context.masker, context.cancellation, write_stderr
        )


def chosen_tests(
    context: RunContext, names: Sequence[str], *, everything: bool
) -> tuple[RunContext, list[CommandBlock]]:
    """Find the commands to run. A plugin's name stands for each that starts with `test`."""
    if everything:
        names = [plugin.name for plugin in context.workspace.project.plugins if _tests(plugin)]
    tests = []
    for word in names:
        name, _, command = word.partition(":")
        context, plugin = locked_plugin(context, name)
        if command:
            plugin.command(command)
        elif not _tests(plugin):
            raise ConfigurationError(f"The {plugin} has no command whose name starts with `test`.")
        tests += [(name, test) for test in ([command] if command else _tests(plugin))]
    project = context.workspace.project
    return context, [
        CommandBlock(find_plugin_or_mapping(project, name), test)
        for name, test in dict.fromkeys(tests)
    ]


def try_extractor(context: RunContext, plugin: Plugin) -> None:
    """Run an extractor until its first record, and raise if it sends none."""
    if plugin.type is not PluginType.EXTRACTORS:
        raise ConfigurationError(f"Only an extractor can be tested, not the {plugin}.")
    resolved, tally = ready(context, plugin), Tally()

    def look_for_a_record(block: bytes) -> None:
        tally.observe(block)
        if tally.rows or tally.batched:
            raise _SeenEnoughError

    arguments = _catalog_arguments(context, resolved, refresh=False)
    with taking_turns(context, [resolved]), suppress(_SeenEnoughError):
        command = launch_command(context, resolved, arguments)
        context.chain([command], output=look_for_a_record).run()
        raise PluginFailedError(
            f"The {plugin} ended without sending a record.",
            f"Check what it selects with `meltano-dagster select {plugin.name} --list`.",
        )


class _SeenEnoughError(Exception):
    """The end of a test of an extractor, once that has sent a record."""


def _catalog_arguments(
    context: RunContext, extractor: ResolvedPlugin, *, refresh: bool
) -> list[str]:
    selection = select_streams(context, extractor, refresh=refresh)
    return selection.arguments(context, {s.id for s in selection.chosen}) if selection else []


def _tests(plugin: Plugin) -> list[str]:
    return [name for name in plugin.commands if name.startswith("test")]
