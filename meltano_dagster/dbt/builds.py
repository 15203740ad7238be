"""The record of what the command line has built with dbt, from which Dagster's sensor reports."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass

from meltano_dagster.runtime.context import RunContext
from meltano_dagster.runtime.events import DbtNodeEnded
from meltano_dagster.runtime.workspace import Workspace
from meltano_dagster.storage.ledger import Record, Topic

# For each environment, the latest result of each node of each plugin, so it stays bounded.
_BUILDS = Topic("dbt-builds", 1, Record)


@dataclass(frozen=True)
class NodeResult:
    """How one model, test or source last ended outside Dagster."""

    plugin: str
    run_id: str
    microseconds: int
    """Since 1970. No two results have the same, and a later one has more, whatever the clocks."""
    node: DbtNodeEnded


def record_results(context: RunContext, plugin: str, nodes: Sequence[DbtNodeEnded]) -> None:
    """Store the results of one command. They must be masked, and in the order that they ended."""

    def add(record: Record | None) -> Record:
        record = {"latest": 0, "results": {}, **(record or {})}
        results = record["results"].setdefault(plugin, {})
        for node in nodes:
            record["latest"] = max(time.time_ns() // 1000, record["latest"] + 1)
            known = {name: value for name, value in vars(node).items() if value not in (None, ())}
            results[node.unique_id] = [str(context.run_id), record["latest"], known]
        return record

    if nodes:
        context.workspace.storage.ledger.update(_BUILDS, _key(context.workspace), add)


def results_since(workspace: Workspace, since: int) -> list[NodeResult]:
    """The results in the workspace's environment after so many `microseconds`, oldest first."""
    record = workspace.storage.ledger.read(_BUILDS, _key(workspace)) or {}
    results = [
        NodeResult(plugin, run_id, microseconds, DbtNodeEnded(**node))
        for plugin, stored in record.get("results", {}).items()
        for run_id, microseconds, node in stored.values()
        if microseconds > since
    ]
    return sorted(results, key=lambda result: result.microseconds)


def _key(workspace: Workspace) -> str:
    return workspace.environment_name or ""
