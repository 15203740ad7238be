"""What a load did to each stream, as Dagster's events, checks and results."""

from __future__ import annotations

import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import dagster as dg

from meltano_dagster.orchestration.names import CheckSpec
from meltano_dagster.orchestration.project import ProjectAssets
from meltano_dagster.orchestration.translator import COLUMN_SCHEMA, column_schema
from meltano_dagster.project.pairs import pair_key
from meltano_dagster.project.plugin import Plugin
from meltano_dagster.runtime.events import LoadEnded, StreamResult
from meltano_dagster.singer.catalog import Column, Stream
from meltano_dagster.singer.exact_json import dump_json

TABLE = "dagster/table_name"
BOOKMARK = "meltano/bookmark"
STATE_ID = "meltano/state_id"
ENVIRONMENT = "meltano/environment"

AssetEvent = dg.AssetMaterialization | dg.AssetObservation | dg.AssetCheckEvaluation


@dataclass(frozen=True)
class StreamReference:
    """Where a stream was loaded, and how far. Its rows are in the destination, not here.

    Example:
        >>> @dg.asset(ins={"orders": dg.AssetIn(["target-duckdb", "tap-spreadsheets", "orders"])})
        ... def report(orders: StreamReference) -> None:
        ...     print(orders.table, orders.bookmark)
    """

    stream: str | None
    """None for a pair whose streams are not known, which is one asset."""
    table: str | None
    """As `schema.table`, where the loader's way of naming tables is known."""
    bookmark: Any
    """The stream's part of the stored state, or None if it has none."""
    state_id: str


def materialization(
    key: dg.AssetKey, metadata: Mapping[str, Any], description: str | None = None
) -> dg.AssetMaterialization:
    """Without a data version, nothing downstream would count as out of date."""
    tags = {"dagster/data_version": uuid.uuid4().hex}
    return dg.AssetMaterialization(key, description, metadata, tags=tags)


@dataclass(frozen=True)
class PairEvents:
    """The assets of one pair, and the events that a load gives them."""

    project_assets: ProjectAssets
    extractor: Plugin
    loader: Plugin

    @cached_property
    def known(self) -> Mapping[str, Stream]:
        """The streams that are assets."""
        prepared = self.project_assets.prepared_pair(self.extractor, self.loader)
        return {stream.id: stream for stream in prepared.streams} if prepared else {}

    @property
    def environment(self) -> str | None:
        """The one that its assets were prepared in, and run in unless a run chooses another."""
        planned = self.project_assets.pairs.get(pair_key(self.extractor.name, self.loader.name))
        env = planned.schedule.env if planned and planned.schedule else {}
        return env.get("MELTANO_ENVIRONMENT") or self.project_assets.environment_name

    def key(self, name: str | None) -> dg.AssetKey:
        stream = None if name is None else self.known.get(name, Stream(name, name))
        return self.project_assets.spec(self.extractor, self.loader, stream).key

    def of_load(
        self, load: LoadEnded, environment: str | None, description: str | None = None
    ) -> Iterator[dg.AssetMaterialization | dg.AssetObservation]:
        """Rows that a loader was sent have arrived only if it succeeded."""
        shared = {
            STATE_ID: load.state_id,
            ENVIRONMENT: environment,
            "meltano/duration_seconds": round(load.seconds, 3),
        }
        facts: dict[str | None, dict[str, Any]] = {
            name: {**_stream_facts(result), **shared} for name, result in load.streams.items()
        }
        if not self.known:
            rows = [result.rows for result in load.streams.values()]
            total = None if None in rows else sum(filter(None, rows))
            facts[None] = {"meltano/rows_sent": total, **shared}
        for name, values in facts.items():
            metadata = {key: value for key, value in values.items() if value is not None}
            if load.succeeded:
                yield materialization(self.key(name), metadata, description)
            else:
                metadata.pop(COLUMN_SCHEMA, None)
                yield dg.AssetObservation(self.key(name), "The load failed.", metadata)


def _stream_facts(result: StreamResult) -> dict[str, Any]:
    return {
        "meltano/rows_sent": result.rows,
        # As text, since Dagster would round a long number.
        BOOKMARK: None if result.bookmark is None else dump_json(result.bookmark),
        TABLE: result.table,
        COLUMN_SCHEMA: column_schema(result.columns) if result.columns else None,
    }


COLUMNS_CHECK = "columns_unchanged"

_MOST_LOADS_BACK = 100


def column_check_spec(key: dg.AssetKey) -> dg.AssetCheckSpec:
    return CheckSpec(
        COLUMNS_CHECK,
        asset=key,
        description="Warns when a column has vanished or changed its type since the last load.",
    )


def column_checks(
    pair: PairEvents,
    instance: dg.DagsterInstance,
    environment: str | None,
    now: Mapping[str, Sequence[Column] | None],
) -> Iterator[dg.AssetCheckEvaluation]:
    """Compare with this environment's last load, or else with `prepare`. None is a lost stream."""
    keys = {name: pair.key(name) for name in now if name in pair.known}
    latest = instance.get_latest_materialization_events(keys.values())
    for name, key in keys.items():
        event = latest.get(key)
        before = _recorded_types(_loads(instance, key, event), environment) if event else None
        if before is None and environment == pair.environment:
            before = {column.name: column.type for column in pair.known[name].columns}
        changes = _changes(before or {}, now[name])
        yield dg.AssetCheckEvaluation(
            asset_key=key,
            check_name=COLUMNS_CHECK,
            passed=not changes,
            severity=dg.AssetCheckSeverity.WARN,
            description=" ".join(changes) or "No column has vanished or changed its type.",
        )


def _loads(
    instance: dg.DagsterInstance, key: dg.AssetKey, latest: dg.EventLogEntry
) -> Iterator[dg.AssetMaterialization | None]:
    """Newest first. The latest will mostly do, which saves a query for each stream."""
    yield latest.asset_materialization
    for record in instance.fetch_materializations(key, limit=_MOST_LOADS_BACK).records:
        yield record.asset_materialization


def _recorded_types(
    loads: Iterable[dg.AssetMaterialization | None], environment: str | None
) -> dict[str, str] | None:
    """A load made outside Dagster has no columns on record."""
    for load in filter(None, loads):
        schema, where = load.metadata.get(COLUMN_SCHEMA), load.metadata.get(ENVIRONMENT)
        is_here = (where.value if where else None) == environment
        if is_here and isinstance(schema, dg.TableSchemaMetadataValue):
            return {column.name: column.type for column in schema.schema.columns}
    return None


def _changes(before: Mapping[str, str], now: Sequence[Column] | None) -> list[str]:
    if now is None:
        return ["The extractor no longer has this stream."]
    types = {column.name: column.type for column in now}
    return [
        f"`{name}` has changed from {old} to {types[name]}."
        if name in types
        else f"`{name}` has vanished."
        for name, old in before.items()
        if types.get(name) != old
    ]


def as_result(
    context: dg.OpExecutionContext, event: AssetEvent, reference: StreamReference | None = None
) -> Any:
    """What the step was selected to give is a result; anything else that it touched is an event."""
    if (
        isinstance(event, dg.AssetMaterialization)
        and event.asset_key in context.selected_asset_keys
    ):
        if reference is None:
            return dg.MaterializeResult(asset_key=event.asset_key, metadata=event.metadata)
        # The IO manager, which is called only for a result with a value, adds the bookmark.
        metadata = {key: value for key, value in event.metadata.items() if key != BOOKMARK}
        return dg.MaterializeResult(asset_key=event.asset_key, metadata=metadata, value=reference)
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
