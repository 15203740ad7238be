"""The check that warns when one of a stream's columns has vanished or changed its type."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence

import dagster as dg

from meltano_dagster.orchestration.load_events import ENVIRONMENT, PairEvents
from meltano_dagster.orchestration.names import CheckSpec
from meltano_dagster.orchestration.translator import COLUMN_SCHEMA
from meltano_dagster.singer.catalog import Column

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
