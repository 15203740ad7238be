"""What Dagster has stored of assets, from which new events take their versions and lineage."""

from __future__ import annotations

import uuid
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import dagster as dg
from msgspec import Struct

from meltano_dagster.orchestration.internals import (
    DATA_VERSION_TAG,
    latest_records,
    provenance_tags,
)

COLUMN_LINEAGE = "dagster/column_lineage"

# The sensor stores an event some time after what it tells of.
ENDED_AT = "meltano/ended_at"


def materialization(
    key: dg.AssetKey, metadata: Mapping[str, Any], description: str | None = None
) -> dg.AssetMaterialization:
    """A materialization with a new data version, without which no reader would be out of date."""
    return dg.AssetMaterialization(
        key, description, metadata, tags={DATA_VERSION_TAG: uuid.uuid4().hex}
    )


def tagged(event: dg.AssetMaterialization, tags: Mapping[str, str]) -> dg.AssetMaterialization:
    all_tags = {**(event.tags or {}), **tags}
    return dg.AssetMaterialization(
        event.asset_key, event.description, event.metadata, tags=all_tags
    )


def version_of(event: dg.AssetMaterialization | dg.AssetObservation) -> str | None:
    return (event.tags or {}).get(DATA_VERSION_TAG)


def fact_of(event: dg.AssetMaterialization | dg.AssetObservation, name: str) -> Any:
    return event.metadata[name].value if name in event.metadata else None


class Made(Struct, frozen=True):
    """A materialization, and when the work ended. It has no `storage_id` until it is stored."""

    event: dg.AssetMaterialization
    ended_at: float
    storage_id: int | None = None


class AssetHistory:
    """The latest materialization of each asset, counting those that Dagster has yet to store."""

    def __init__(self, instance: dg.DagsterInstance) -> None:
        self._instance = instance
        self.unstored: dict[dg.AssetKey, Made] = {}

    def expect(self, event: dg.AssetMaterialization) -> None:
        """Note an event that a sensor is about to return."""
        self.unstored[event.asset_key] = Made(event, float((event.tags or {})[ENDED_AT]))

    def latest(
        self, keys: Collection[dg.AssetKey], partition: str | None = None
    ) -> dict[dg.AssetKey, Made]:
        found = {key: self.unstored[key] for key in keys if key in self.unstored}
        for record in self._records([key for key in keys if key not in found], partition):
            if event := record.asset_materialization:
                ended_at = float((event.tags or {}).get(ENDED_AT, record.timestamp))
                found[event.asset_key] = Made(event, ended_at, record.storage_id)
        return found

    def made_at(self, key: dg.AssetKey) -> float:
        """When the work that last made an asset ended, or 0 if none has."""
        made = self.latest([key]).get(key)
        return made.ended_at if made else 0

    def with_inputs(
        self, event: dg.AssetMaterialization, spec: dg.AssetSpec
    ) -> dg.AssetMaterialization:
        """The event with the versions of its inputs, which Dagster adds only to a step's outputs.

        Without them, it would call an asset out of date after any load, even of no rows.
        """
        parents = [dep.asset_key for dep in spec.deps]
        if not parents:
            return event
        made = self.latest(parents)
        inputs = {key: self._observed(key) for key in parents if key not in made}
        inputs |= {key: (version_of(each.event), each.storage_id) for key, each in made.items()}
        return tagged(event, provenance_tags(spec.code_version or uuid.uuid4().hex, inputs))

    def origins(
        self, lineage: dg.TableColumnLineage
    ) -> Iterator[tuple[str, list[dg.TableColumnDep]]]:
        """Each column, with the columns at which its lineage starts, through all earlier models."""
        known: dict[dg.AssetKey, Mapping[str, Any]] = {}

        def parents_of(column: dg.TableColumnDep) -> list[dg.TableColumnDep] | None:
            key = column.asset_key
            if key not in known:
                made = self.latest([key]).get(key)
                stored = made and fact_of(made.event, COLUMN_LINEAGE)
                known[key] = stored.deps_by_column if stored else {}
            return known[key].get(column.column_name)

        for name, direct in lineage.deps_by_column.items():
            reached, starts = list(direct), []
            for column in reached:
                parents = parents_of(column) or []
                reached += [parent for parent in parents if parent not in reached]
                if not parents:
                    starts.append(column)
            yield name, starts

    def _records(self, keys: list[dg.AssetKey], partition: str | None) -> list[dg.EventLogRecord]:
        if partition is None:
            return latest_records(self._instance, keys)
        filters = (dg.AssetRecordsFilter(key, asset_partitions=[partition]) for key in keys)
        pages = (self._instance.fetch_materializations(each, limit=1) for each in filters)
        return [record for page in pages for record in page.records]

    def _observed(self, key: dg.AssetKey) -> tuple[str | None, int | None]:
        """The version and storage ID of an input that is only ever observed, if it has been."""
        for record in self._instance.fetch_observations(key, limit=1).records:
            if record.asset_observation:
                return version_of(record.asset_observation), record.storage_id
        return None, None
