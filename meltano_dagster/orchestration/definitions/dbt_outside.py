"""What the command line has built with dbt, as events for the sensor of outside runs."""

from __future__ import annotations

import datetime as dt
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import dagster as dg

from meltano_dagster.dbt.builds import NodeResult, results_since
from meltano_dagster.orchestration.definitions.dbt_graph import DbtGraph
from meltano_dagster.orchestration.execution.results import AssetEvent, materialization
from meltano_dagster.runtime.workspace import Workspace


@dataclass(frozen=True)
class OutsideEvent:
    """One event of a build outside Dagster, and the cursor from which to go on after it."""

    at: dt.datetime
    event: AssetEvent
    cursor: str


def outside_builds(
    graphs: Mapping[str, DbtGraph], workspace: Workspace, cursor: str | None
) -> Iterator[OutsideEvent]:
    """Oldest first, for the workspace's environment. With no cursor, each node's latest result."""
    for result in results_since(workspace, int(cursor or 0)) if graphs else ():
        graph = graphs.get(result.plugin)
        if not (graph and _is_of_the_asset(graph, result)):
            continue
        at = dt.datetime.fromtimestamp(result.microseconds / 1e6, dt.timezone.utc)
        description = f"Built outside Dagster, by the run {result.run_id} at {at:%F %T} UTC."
        events = list(graph.events(result.event))
        for event in events:
            # A sensor that stops between the events of one result starts again at the first.
            after = str(result.microseconds - (event is not events[-1]))
            if isinstance(event, dg.AssetMaterialization):
                event = materialization(event.asset_key, event.metadata, description)
            yield OutsideEvent(at, event, after)


def _is_of_the_asset(graph: DbtGraph, result: NodeResult) -> bool:
    """A variable can send a build to another schema or database than the asset's."""
    data = result.event["data"]
    unique_id, built = data["node_info"]["unique_id"], data.get("relation_name")
    if unique_id not in graph.specs or not built:
        return True
    return bool(built == graph.manifest["nodes"][unique_id].get("relation_name", built))
