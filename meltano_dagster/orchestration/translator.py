"""From a stream to the spec of its asset: the one place to change how assets look."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import dagster as dg

from meltano_dagster.destinations.destination import storage_kinds
from meltano_dagster.orchestration.attributes import (
    automation_condition,
    code_reference,
    owners_and_tags,
)
from meltano_dagster.orchestration.names import sanitized
from meltano_dagster.project.plugin import Plugin
from meltano_dagster.singer.catalog import Column, Stream

COLUMN_SCHEMA = "dagster/column_schema"


@dataclass(frozen=True)
class MeltanoStreamData:
    """A stream of one pair. `stream` is None for a pair whose streams are not known yet."""

    extractor: Plugin
    loader: Plugin
    stream: Stream | None


class DagsterMeltanoTranslator:
    """Subclass it to change keys, groups or anything else. dbt's sources follow the new keys.

    Example:
        >>> class ByStream(DagsterMeltanoTranslator):
        ...     def get_asset_spec(self, data):
        ...         spec = super().get_asset_spec(data)
        ...         return spec.replace_attributes(key=["raw", *spec.key.path[1:]])
    """

    def get_asset_spec(self, data: MeltanoStreamData) -> dg.AssetSpec:
        extractor, loader, stream = data.extractor, data.loader, data.stream
        annotations = extractor.annotations
        route = f"from `{extractor.name}` into `{loader.name}`"
        return dg.AssetSpec(
            key=default_key(data),
            description=(
                f"The stream `{stream.id}`, loaded {route}."
                if stream
                else f"Every stream, loaded {route}."
            ),
            group_name=group_name(annotations.group or extractor.name),
            kinds={"meltano", *storage_kinds(loader)},
            automation_condition=automation_condition(extractor),
            metadata={
                **(_stream_metadata(stream) if stream else {}),
                **code_reference(extractor.location),
            },
            **owners_and_tags(annotations, extractor.location),
        )


def default_key(data: MeltanoStreamData) -> dg.AssetKey:
    stream = [data.stream.id] if data.stream else []
    return dg.AssetKey([data.loader.name, data.extractor.name, *stream])


def group_name(text: str) -> str:
    return "/".join(map(sanitized, text.split("/")))


def column_schema(columns: Iterable[Column]) -> dg.TableSchema:
    return dg.TableSchema([dg.TableColumn(c.name, c.type, c.description) for c in columns])


def _stream_metadata(stream: Stream) -> dict[str, Any]:
    facts = {
        COLUMN_SCHEMA: stream.columns and column_schema(stream.columns),
        "meltano/key_properties": ", ".join(stream.key_properties),
        "meltano/replication_method": stream.replication_method,
        "meltano/replication_key": stream.replication_key,
    }
    return {key: value for key, value in facts.items() if value}
