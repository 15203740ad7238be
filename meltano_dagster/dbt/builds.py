"""The dbt results that 0.2.0 stored, which the sensor may have yet to report."""

from __future__ import annotations

import datetime as dt

import msgspec

from meltano_dagster.runtime.events import DbtNodeEnded
from meltano_dagster.runtime.results import BuildResult, Origin
from meltano_dagster.runtime.workspace import Workspace
from meltano_dagster.storage.ledger import Topic


class _Builds(msgspec.Struct):
    """An environment's latest result of each node."""

    results: dict[str, dict[str, tuple[str, int, DbtNodeEnded]]] = {}
    """By plugin and node: the run's ID, the microseconds since 1970, and how the node ended."""


_BUILDS = Topic("dbt-builds", 1, _Builds)


def earlier_builds(workspace: Workspace, since: int) -> list[tuple[int, BuildResult]]:
    """Those after a position of the journal, each with its own, oldest first."""
    environment = workspace.environment_name
    record = workspace.storage.ledger.read(_BUILDS, environment or "") or _Builds()
    builds = []
    for plugin, nodes in record.results.items():
        for run_id, position, node in nodes.values():
            if position > since:
                ended_at = dt.datetime.fromtimestamp(position / 1e6, dt.timezone.utc)
                origin = Origin(run_id, "cli", environment, ended_at)
                builds.append((position, BuildResult(origin, plugin, (node,))))
    return sorted(builds, key=lambda build: build[0])
