"""Reading log-based streams from their tables, for a run that must leave the log alone."""

from __future__ import annotations

from typing import Any, cast

from msgspec.structs import replace

from meltano_dagster.errors import ConfigurationError
from meltano_dagster.load.guards.log_based import has_airbyte_slot
from meltano_dagster.load.plan.plan import LoadPlan
from meltano_dagster.singer.catalog import CatalogEntry, MetadataEntry, own_metadata

_OF_THE_LOG = ("replication-key", "replication_key", "forced-replication-method")


def as_full_tables(plan: LoadPlan) -> LoadPlan:
    """The plan with a catalog in which each log-based stream is FULL_TABLE."""
    selection, extractor = plan.selection, plan.pipeline.extractor
    ids = {stream.id for stream in selection.streams if stream.is_log_based} if selection else set()
    if has_airbyte_slot(extractor) or (ids and not plan.takes_catalog):
        raise ConfigurationError(
            f"The {extractor.plugin} would read its source's log, and no catalog can tell it not "
            "to. That may use up changes that the next load needs.",
            "Use an extractor that inherits from this one, and is set to read the tables.",
            extractor.plugin.location,
            code="log-unavoidable",
        )
    if not (selection and ids):
        return plan
    entries = [
        _full_table(entry) if entry["tap_stream_id"] in ids else entry
        for entry in selection.catalog["streams"]
    ]
    catalog = selection.catalog.copy()
    catalog["streams"] = entries
    return replace(plan, selection=replace(selection, catalog=catalog))


def _full_table(entry: CatalogEntry) -> CatalogEntry:
    own = MetadataEntry(
        breadcrumb=[],
        metadata=_without_log(own_metadata(entry)) | {"replication-method": "FULL_TABLE"},
    )
    of_columns = [each for each in entry.get("metadata") or () if each["breadcrumb"]]
    changed = {"replication_method": "FULL_TABLE", "metadata": [own, *of_columns]}
    return cast(CatalogEntry, _without_log(dict(entry)) | changed)


def _without_log(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name not in _OF_THE_LOG}
