"""The rule by which a stream keeps its data version: a load has left its table as it was."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cache

import dagster as dg

from meltano_dagster.orchestration.execution.facts import (
    BOOKMARK,
    FULL_TABLE,
    IS_ESTIMATE,
    ROW_COUNT,
    ROWS_SENT,
    STATE_ID,
)
from meltano_dagster.orchestration.execution.history import Made, fact_of, tagged, version_of
from meltano_dagster.orchestration.internals import DATA_VERSION_TAG
from meltano_dagster.storage.runs import Run, Runs, RunState

# A row holds a whole state, so a few are read before many.
_RUNS_BACK = (4, 32, 256)


def with_kept_versions(
    idle: Mapping[str | None, dg.AssetMaterialization],
    latest: Mapping[dg.AssetKey, Made],
    runs: Runs,
    state_id: str | None,
    run_id: str,
) -> dict[str | None, dg.AssetMaterialization]:
    """Of the streams that a run sent no new rows of, those that keep their version, with it."""
    last_runs = cache(lambda limit: runs.latest(state_id, limit=limit))

    def is_unchanged(stream: str | None, event: dg.AssetMaterialization, before: Made) -> bool:
        if _counts_differ(event, before.event):
            return False  # A loader may delete the rows that a tap no longer sends.
        if state_id is None or _is_unmoved(event, before.event):
            return True
        # A run that failed, or that Dagster has not heard of, may have loaded the rows already.
        since = _runs_since(last_runs, before.ended_at)
        return since is not None and not any(_may_have_sent(run, stream, run_id) for run in since)

    kept = {}
    for stream, event in idle.items():
        before = latest.get(event.asset_key)
        version = before and version_of(before.event)
        if before and version and is_unchanged(stream, event, before):
            kept[stream] = tagged(event, {DATA_VERSION_TAG: version})
    return kept


def _counts_differ(*events: dg.AssetMaterialization) -> bool:
    exact = {fact_of(each, ROW_COUNT) for each in events if IS_ESTIMATE not in each.metadata}
    return len(exact - {None}) > 1


def _is_unmoved(event: dg.AssetMaterialization, before: dg.AssetMaterialization) -> bool:
    """A row that came late moves no bookmark, and may be among any that were read again."""
    place = (BOOKMARK, STATE_ID, FULL_TABLE)
    is_same = all(fact_of(event, name) == fact_of(before, name) for name in place)
    return is_same and BOOKMARK in event.metadata and fact_of(event, ROWS_SENT) == 0


def _runs_since(last_runs: Callable[[int], list[Run]], moment: float) -> list[Run] | None:
    """The runs that started since a time, or None if they are too many to read."""
    for limit in _RUNS_BACK:
        since = [run for run in last_runs(limit) if run.started_at.timestamp() >= moment]
        if len(since) < limit:
            return since
    return None


def _may_have_sent(run: Run, stream: str | None, own_run_id: str) -> bool:
    if run.state is RunState.RUNNING and str(run.run_id) == own_run_id:  # Another shard.
        return False
    rows = run.details.get("rows")
    if run.state is not RunState.SUCCESS or rows is None:
        return True
    names = rows if stream is None else [stream]
    read_again = run.details.get("read_again", ())
    return any(rows.get(name, 0) != 0 and name not in read_again for name in names)
