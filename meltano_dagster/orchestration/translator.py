"""The translator, which makes a stream's `AssetSpec`: the one place to change how assets look."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import dagster as dg

from meltano_dagster.destinations.destination import storage_kinds
from meltano_dagster.orchestration.attributes import (
    annotated_deps,
    automation_condition,
    code_reference,
    freshness_policy,
    owners_and_tags,
    stream_partitions,
)
from meltano_dagster.orchestration.names import sanitized
from meltano_dagster.project.annotations import Annotations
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
    """The maker of each stream's `AssetSpec`.

    Subclass it to change keys, groups or anything else. dbt's sources follow the new keys.

    Example:
        >>> class ByStream(DagsterMeltanoTranslator):
        ...     def get_asset_spec(self, data):
        ...         spec = super().get_asset_spec(data)
        ...         return spec.replace_attributes(key=["raw", *spec.key.path[1:]])
    """

    def get_asset_spec(self, data: MeltanoStreamData) -> dg.AssetSpec:
        extractor, loader, stream = data.extractor, data.loader, data.stream
        annotations = _annotations(extractor, stream)
        route = f"from `{extractor.name}` into `{loader.name}`"
        return dg.AssetSpec(
            key=default_key(data),
            description=(
                f"The stream `{stream.id}`, loaded {route}."
                if stream
                else f"Every stream, loaded {route}."
            ),
            kinds={"meltano", *storage_kinds(loader)},
            deps=annotated_deps(annotations),
            automation_condition=automation_condition(extractor, annotations),
            freshness_policy=freshness_policy(annotations),
            partitions_def=stream_partitions(annotations),
            **stream_attributes(extractor, stream),
        )


def stream_attributes(extractor: Plugin, stream: Stream | None) -> dict[str, Any]:
    """Those of a stream's attributes that it has with any loader, and with none."""
    annotations = _annotations(extractor, stream)
    return {
        "group_name": group_name(annotations.group or extractor.name),
        "metadata": {
            **(_stream_metadata(stream) if stream else {}),
            **code_reference(extractor.location),
        },
        **owners_and_tags(annotations, extractor.location),
    }


def _annotations(extractor: Plugin, stream: Stream | None) -> Annotations:
    return extractor.annotations.for_stream(stream.id) if stream else extractor.annotations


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
