"""The rule by which a stream keeps its data version: a load has left its table as it was."""

from __future__ import annotations

from collections.abc import Mapping
from uuid import UUID

import dagster as dg

from meltano_dagster.orchestration.execution.facts import (
    BOOKMARK,
    FULL_TABLE,
    IS_ESTIMATE,
    ROW_COUNT,
    ROWS_SENT,
    STATE_ID,
)
from meltano_dagster.orchestration.execution.history import (
    AssetHistory,
    Made,
    fact_of,
    tagged,
    version_of,
)
from meltano_dagster.orchestration.internals import DATA_VERSION_TAG
from meltano_dagster.storage.runs import Run, Runs, RunState

_MOST_RUNS_BACK = 256


class DataVersions:
    """The versions for one step or tick. `run_id` is the step's, which its other shards share."""

    def __init__(self, history: AssetHistory, runs: Runs, run_id: UUID | None = None) -> None:
        self._history, self._runs, self._run_id = history, runs, run_id
        self._read: dict[str, tuple[int, list[Run]]] = {}

    def kept(
        self,
        idle: Mapping[str | None, dg.AssetMaterialization],
        state_id: str | None,
        partition: str | None = None,
    ) -> dict[str | None, dg.AssetMaterialization]:
        """Of the streams that got no new rows, those that keep their version, each with it."""
        latest = self._history.latest([event.asset_key for event in idle.values()], partition)
        kept = {}
        for stream, event in idle.items():
            before = latest.get(event.asset_key)
            version = before and version_of(before.event)
            if before and version and self._is_same(event, before, state_id, stream):
                kept[stream] = tagged(event, {DATA_VERSION_TAG: version})
        return kept

    def _is_same(
        self, event: dg.AssetMaterialization, before: Made, state_id: str | None, stream: str | None
    ) -> bool:
        """Whether the table is known to be as the materialization `before` left it."""
        both = (event, before.event)
        counts = [fact_of(each, ROW_COUNT) for each in both]
        is_exact = not any(IS_ESTIMATE in each.metadata for each in both)
        if is_exact and None not in counts and counts[0] != counts[1]:
            return False  # A loader may delete the rows that a tap no longer sends.
        is_unmoved = BOOKMARK in event.metadata and all(
            fact_of(event, name) == fact_of(before.event, name)
            for name in (BOOKMARK, STATE_ID, FULL_TABLE)
        )
        # A row that came late moves no bookmark, and may be among those that were read again.
        if state_id is None or (is_unmoved and fact_of(event, ROWS_SENT) == 0):
            return True
        # A run that failed, or that Dagster has not heard of, may have loaded the rows already.
        runs = self._runs_since(state_id, before.ended_at)
        return runs is not None and not any(self._may_have_sent(run, stream) for run in runs)

    def _runs_since(self, state_id: str, since: float) -> list[Run] | None:
        """A state ID's runs that started since a time, or None if they are too many to read."""
        limit, runs = self._read.get(state_id, (0, []))
        while len(runs) == limit and not (runs and runs[-1].started_at.timestamp() < since):
            if limit >= _MOST_RUNS_BACK:
                return None
            limit = max(limit, 1) * 4
            runs = self._runs.latest(state_id, limit=limit)
            self._read[state_id] = limit, runs
        return [run for run in runs if run.started_at.timestamp() >= since]

    def _may_have_sent(self, run: Run, stream: str | None) -> bool:
        if run.state is RunState.RUNNING and run.run_id == self._run_id:  # Another shard.
            return False
        if run.state is not RunState.SUCCESS or (rows := run.details.get("rows")) is None:
            return True
        names = rows if stream is None else [stream]
        read_again = run.details.get("read_again", ())
        return any(rows.get(name, 0) != 0 and name not in read_again for name in names)
