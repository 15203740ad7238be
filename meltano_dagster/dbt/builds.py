"""The record of what the command line has built with dbt, from which Dagster's sensor reports."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass

from meltano_dagster.dbt.log import node_of
from meltano_dagster.dbt.results import LogEvent
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.runtime.workspace import Workspace
from meltano_dagster.storage.ledger import Record, Topic

# For each environment, the latest result of each node of each plugin, so it stays bounded.
_BUILDS = Topic("dbt-builds", 1)


@dataclass(frozen=True)
class NodeResult:
    """How one model, test or source last ended outside Dagster."""

    plugin: str
    run_id: str
    microseconds: int
    """Since 1970. No two results have the same, and a later one has more, whatever the clocks."""
    event: LogEvent


def record_results(context: RunContext, plugin: str, events: Sequence[LogEvent]) -> None:
    """The events must be masked, and in the order in which their nodes ended."""

    def add(record: Record | None) -> Record:
        record = record or {"latest": 0, "plugins": {}}
        nodes = record["plugins"].setdefault(plugin, {})
        for event in events:
            record["latest"] = max(time.time_ns() // 1000, record["latest"] + 1)
            nodes[node_of(event)] = [str(context.run_id), record["latest"], event]
        return record

    if events:
        context.workspace.storage.ledger.update(_BUILDS, _key(context.workspace), add)


def results_since(workspace: Workspace, microseconds: int) -> list[NodeResult]:
    """Those of the workspace's environment, oldest first."""
    record = workspace.storage.ledger.read(_BUILDS, _key(workspace)) or {"plugins": {}}
    results = [
        NodeResult(plugin, *stored)
        for plugin, nodes in record["plugins"].items()
        for stored in nodes.values()
        if stored[1] > microseconds
    ]
    return sorted(results, key=lambda result: result.microseconds)


def _key(workspace: Workspace) -> str:
    return workspace.environment_name or ""
