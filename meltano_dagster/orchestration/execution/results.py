"""Results: what a load did to each stream, as Dagster's events, checks and data versions."""

from __future__ import annotations

import uuid
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import dagster as dg

from meltano_dagster.orchestration.internals import DATA_VERSION_TAG, CheckSpec
from meltano_dagster.orchestration.project import ProjectAssets
from meltano_dagster.orchestration.translator import COLUMN_SCHEMA, column_schema
from meltano_dagster.project.pairs import pair_key
from meltano_dagster.project.plugin import Plugin
from meltano_dagster.runtime.events import LoadEnded, StreamResult
from meltano_dagster.runtime.workspace import Workspace
from meltano_dagster.singer.catalog import Stream
from meltano_dagster.singer.exact_json import dump_json
from meltano_dagster.storage.runs import Run, RunState

ROWS_SENT = "meltano/rows_sent"
ROW_COUNT = "dagster/row_count"
FULL_TABLE = "dagster/table_name"
TABLE = "meltano/table"
BOOKMARK = "meltano/bookmark"
STATE_ID = "meltano/state_id"
ENVIRONMENT = "meltano/environment"
COLUMNS_CHECK = "columns_unchanged"

_IS_ESTIMATE = "meltano/row_count_is_estimate"
_MOST_RUNS_BACK = 256

AssetEvent = dg.AssetMaterialization | dg.AssetObservation | dg.AssetCheckEvaluation
StreamEvent = dg.AssetMaterialization | dg.AssetObservation
_Event = TypeVar("_Event", bound=AssetEvent)


def materialization(
    key: dg.AssetKey,
    metadata: Mapping[str, Any],
    description: str | None = None,
    data_version: str | None = None,
) -> dg.AssetMaterialization:
    """A materialization with a data version, without which no reader would be out of date."""
    tags = {DATA_VERSION_TAG: data_version or uuid.uuid4().hex}
    return dg.AssetMaterialization(key, description, metadata, tags=tags)


def with_version_of(entry: dg.EventLogEntry, event: _Event) -> _Event | dg.AssetMaterialization:
    """The event, with the data version of a stored materialization if it is one itself."""
    if not (isinstance(event, dg.AssetMaterialization) and entry.asset_materialization):
        return event
    version = (entry.asset_materialization.tags or {}).get(DATA_VERSION_TAG)
    return materialization(event.asset_key, event.metadata, event.description, version)


def column_check_spec(key: dg.AssetKey) -> dg.AssetCheckSpec:
    return CheckSpec(
        COLUMNS_CHECK,
        asset=key,
        description="Warns of a change at the source, such as a lost column, until it is accepted.",
    )


@dataclass(frozen=True)
class PairEvents:
    """The assets of one pair, and the events that a load gives them."""

    project_assets: ProjectAssets
    extractor: Plugin
    loader: Plugin

    @cached_property
    def known(self) -> Mapping[str, Stream]:
        """The streams that are assets, by their IDs."""
        prepared = self.project_assets.prepared_pair(self.extractor, self.loader)
        return {stream.id: stream for stream in prepared.streams} if prepared else {}

    @property
    def environment(self) -> str | None:
        """The environment that the assets run in, unless a run chooses another."""
        planned = self.project_assets.pairs.get(pair_key(self.extractor.name, self.loader.name))
        env = planned.env if planned else {}
        return env.get("MELTANO_ENVIRONMENT") or self.project_assets.environment_name

    def key(self, name: str | None) -> dg.AssetKey:
        return self._spec(name).key

    def streams_by_key(self, names: Iterable[str]) -> dict[dg.AssetKey, str | None]:
        """These streams by their keys, with None for the whole pair while that is one asset."""
        return {self.key(name): name for name in [*names, *([] if self.known else [None])]}

    def of_load(
        self,
        load: LoadEnded,
        facts: Mapping[str, Any],
        description: str | None = None,
        partitioned: Collection[dg.AssetKey] = (),
    ) -> Iterator[StreamEvent]:
        """A materialization for each stream that has landed, and an observation for any other.

        `facts` go on each event. `partitioned` are the assets whose partitions the load fills.
        """
        shared = {
            STATE_ID: load.state_id,
            **facts,
            "meltano/duration_seconds": round(load.seconds, 3),
        }
        results: dict[str | None, StreamResult] = dict(load.streams.items())
        if not self.known:
            rows = [result.rows for result in load.streams.values()]
            results[None] = StreamResult("", None if None in rows else sum(filter(None, rows)))
        for name, result in results.items():
            spec = self._spec(name)
            values = {**_stream_facts(result), **shared}
            if load.state_id is None:  # What the tap last said of a window is stored nowhere.
                del values[BOOKMARK]
            metadata = {key: value for key, value in values.items() if value is not None}
            if not (load.succeeded or result.has_landed):
                metadata.pop(COLUMN_SCHEMA, None)
                yield dg.AssetObservation(spec.key, "The load failed.", metadata)
            elif spec.partitions_def and spec.key not in partitioned:
                yield dg.AssetObservation(spec.key, "Loaded outside its partitions.", metadata)
            else:
                yield materialization(spec.key, metadata, description)

    def column_checks(
        self, names: Iterable[str], changes: Mapping[str, Sequence[str]]
    ) -> Iterator[dg.AssetCheckEvaluation]:
        """The check of each of these streams that is an asset, given the unaccepted `changes`."""
        for name in filter(self.known.__contains__, names):
            found = changes.get(name, ())
            advice = "To accept that, run with `accept_changes: true` in the launchpad."
            yield dg.AssetCheckEvaluation(
                asset_key=self.key(name),
                check_name=COLUMNS_CHECK,
                passed=not found,
                severity=dg.AssetCheckSeverity.WARN,
                description=(
                    " ".join([*found, advice])
                    if found
                    else "No column has vanished or changed its type."
                ),
            )

    def _spec(self, name: str | None) -> dg.AssetSpec:
        stream = None if name is None else self.known.get(name) or Stream(name, name)
        return self.project_assets.spec(self.extractor, self.loader, stream)


def _stream_facts(result: StreamResult) -> dict[str, Any]:
    facts = {
        ROWS_SENT: result.rows,
        # As text, since Dagster would round a long number.
        BOOKMARK: None if result.bookmark is None else dump_json(result.bookmark),
        FULL_TABLE: result.table,
        COLUMN_SCHEMA: column_schema(result.columns) if result.columns else None,
        "meltano/stream_seconds": result.seconds and round(result.seconds, 3),
        "meltano/bytes_sent": result.bytes,
        "meltano/http_requests": result.requests,
    }
    if result.is_silent:
        facts["meltano/silent"] = "The extractor sent nothing of this stream, not even its schema."
    if seen := result.verification:
        facts |= {
            ROW_COUNT: seen.row_count,
            _IS_ESTIMATE: seen.is_estimate or None,
            "meltano/verified": seen.is_verified,
            "meltano/why_unverified": None if seen.is_verified else seen.reason,
        }
        if seen.table and seen.table != result.table:
            facts |= {FULL_TABLE: seen.table, TABLE: result.table}
    return facts


class DataVersions:
    """The rule by which a stream keeps its data version, if a load left its table as it was."""

    def __init__(
        self, instance: dg.DagsterInstance, workspace: Workspace, run_id: uuid.UUID | None
    ):
        self._instance, self._workspace, self._run_id = instance, workspace, run_id
        self._runs: dict[str, tuple[int, list[Run]]] = {}

    def kept(
        self,
        events: Iterable[StreamEvent],
        state_id: str | None,
        streams: Mapping[dg.AssetKey, str | None],
        partition: str | None = None,
    ) -> Iterator[StreamEvent]:
        """The events, where those with no rows have the version of the last materialization.

        Only the assets of `streams` may keep theirs.
        """
        events = list(events)
        idle = [
            event.asset_key
            for event in events
            if isinstance(event, dg.AssetMaterialization)
            and event.asset_key in streams
            and _value(event, ROWS_SENT) == 0
        ]
        latest = self._latest(idle, partition)
        for event in events:
            key, entry = event.asset_key, latest.get(event.asset_key)
            before = entry.asset_materialization if entry else None
            if entry and before and self._is_same(event, before, entry, state_id, streams[key]):
                yield with_version_of(entry, event)
            else:
                yield event

    def _latest(
        self, keys: Sequence[dg.AssetKey], partition: str | None
    ) -> Mapping[dg.AssetKey, dg.EventLogEntry | None]:
        if partition is None:
            return self._instance.get_latest_materialization_events(keys) if keys else {}
        return {
            key: record.event_log_entry
            for key in keys
            for record in self._instance.fetch_materializations(
                dg.AssetRecordsFilter(key, asset_partitions=[partition]), limit=1
            ).records
        }

    def _is_same(
        self,
        event: StreamEvent,
        before: dg.AssetMaterialization,
        entry: dg.EventLogEntry,
        state_id: str | None,
        stream: str | None,
    ) -> bool:
        """Whether the table is known to be as the materialization `before` left it."""
        counts = [_value(each, ROW_COUNT) for each in (event, before)]
        is_exact = not any(_IS_ESTIMATE in each.metadata for each in (event, before))
        if is_exact and None not in counts and counts[0] != counts[1]:
            return False  # A loader may delete the rows that a tap no longer sends.
        is_unmoved = BOOKMARK in event.metadata and all(
            _value(event, key) == _value(before, key) for key in (BOOKMARK, STATE_ID, FULL_TABLE)
        )
        if state_id is None or is_unmoved:
            return True
        # A run that failed, or that Dagster has not heard of, may have loaded the rows already.
        runs = self._runs_since(state_id, entry.timestamp)
        return runs is not None and not any(self._may_have_sent(run, stream) for run in runs)

    def _runs_since(self, state_id: str, since: float) -> list[Run] | None:
        """A state ID's runs that started since a time, or None if they are too many to read."""
        limit, runs = self._runs.get(state_id, (0, []))
        while len(runs) == limit and not (runs and runs[-1].started_at.timestamp() < since):
            if limit >= _MOST_RUNS_BACK:
                return None
            limit = max(limit, 1) * 4
            runs = self._workspace.storage.runs.latest(state_id, limit=limit)
            self._runs[state_id] = limit, runs
        return [run for run in runs if run.started_at.timestamp() >= since]

    def _may_have_sent(self, run: Run, stream: str | None) -> bool:
        if run.state is RunState.RUNNING and run.run_id == self._run_id:  # Another shard.
            return False
        if run.state is not RunState.SUCCESS or (rows := run.details.get("rows")) is None:
            return True
        counts = rows.values() if stream is None else [rows.get(stream, 0)]
        return any(count != 0 for count in counts)


def _value(event: StreamEvent, key: str) -> Any:
    return event.metadata[key].value if key in event.metadata else None


def as_result(context: dg.OpExecutionContext, event: AssetEvent) -> Any:
    """The event as a step's result, if it is of a selected asset or check, and else unchanged."""
    if (
        isinstance(event, dg.AssetMaterialization)
        and event.asset_key in context.selected_asset_keys
    ):
        version = (event.tags or {}).get(DATA_VERSION_TAG)
        return dg.MaterializeResult(
            asset_key=event.asset_key,
            metadata=event.metadata,
            data_version=dg.DataVersion(version) if version else None,
        )
    if (
        isinstance(event, dg.AssetCheckEvaluation)
        and event.asset_check_key in context.selected_asset_check_keys
    ):
        return dg.AssetCheckResult(
            asset_key=event.asset_key,
            check_name=event.check_name,
            passed=event.passed,
            severity=event.severity,
            description=event.description,
            metadata=event.metadata,
        )
    return event
