"""The check for copies of a replication slot that a killed run has left."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import suppress

from meltano_dagster.databases.process import CannotLookError
from meltano_dagster.databases.slots import slot_name
from meltano_dagster.databases.source import SourceConnection
from meltano_dagster.errors import ConfigurationError, Problem
from meltano_dagster.operations.check.findings import Finding, Usage
from meltano_dagster.project.plugin import Plugin, PluginType
from meltano_dagster.runtime.context import RunContext


def check_slots(context: RunContext, not_ready: Collection[Plugin]) -> Iterator[Finding]:
    """Ask the source of each extractor that may have log-based streams, if we know how."""
    workspace = context.workspace
    usage = Usage(workspace.project)
    for plugin in workspace.project.plugins_of(PluginType.EXTRACTORS):
        if plugin in not_ready:
            continue
        # An error in its settings is a finding of its own.
        with suppress(ConfigurationError), workspace.with_env(usage.envs(plugin)[0]) as own:
            yield from list(_leftover_copies(context.within(own), plugin))


def _leftover_copies(context: RunContext, plugin: Plugin) -> Iterator[Finding]:
    extractor = context.workspace.resolver.plugin(plugin)
    if not (extractor.settings["_catalog"] or "LOG_BASED" in str(extractor.settings["_metadata"])):
        return
    with SourceConnection(context, context.register(extractor)) as source:
        try:
            copies = source.ask("unused_copies", slot_name(extractor)) if source.is_known else []
        except CannotLookError as error:
            message = f"The replication slots of the {plugin} were not checked, because {error}."
            yield Finding("note", "not-checked", Problem(message, None, plugin.location))
            return
    for name in copies:
        problem = Problem(
            f"The source of the {plugin} keeps its log for the replication slot '{name}', a copy "
            "that was made for one run and that nothing is reading.",
            f"The next run drops it. If no run is under way, `SELECT "
            f"pg_drop_replication_slot('{name}')` does so now.",
            plugin.location,
            code="slot-copy-left",
        )
        yield Finding("warning", "slot-copy-left", problem)
