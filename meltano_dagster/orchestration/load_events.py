"""What a load did to each stream, as Dagster's events."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import dagster as dg

from meltano_dagster.orchestration.scope import Scope
from meltano_dagster.orchestration.translator import COLUMN_SCHEMA, column_schema
from meltano_dagster.project.plugin import Plugin
from meltano_dagster.runtime.events import LoadEnded, StreamResult
from meltano_dagster.runtime.pairs import pair_key
from meltano_dagster.singer.catalog import Stream
from meltano_dagster.singer.exact_json import dump_json

TABLE = "dagster/table_name"
BOOKMARK = "meltano/bookmark"
STATE_ID = "meltano/state_id"
ENVIRONMENT = "meltano/environment"

AssetEvent = dg.AssetMaterialization | dg.AssetObservation | dg.AssetCheckEvaluation
Mask = Callable[[Any], Any]


def materialization(
    key: dg.AssetKey, metadata: Mapping[str, Any], description: str | None = None
) -> dg.AssetMaterialization:
    """Without a data version, nothing downstream would count as out of date."""
    tags = {"dagster/data_version": uuid.uuid4().hex}
    return dg.AssetMaterialization(key, description, metadata, tags=tags)


@dataclass(frozen=True)
class PairEvents:
    scope: Scope
    extractor: Plugin
    loader: Plugin

    @cached_property
    def known(self) -> Mapping[str, Stream]:
        """The streams that are assets."""
        prepared = self.scope.prepared_pair(self.extractor, self.loader)
        return {stream.id: stream for stream in prepared.streams} if prepared else {}

    @property
    def environment(self) -> str | None:
        """The one that its assets were prepared in, and run in unless a run chooses another."""
        planned = self.scope.pairs.get(pair_key(self.extractor.name, self.loader.name))
        env = planned.schedule.env if planned and planned.schedule else {}
        return env.get("MELTANO_ENVIRONMENT") or self.scope.environment_name

    def key(self, name: str | None) -> dg.AssetKey:
        stream = None if name is None else self.known.get(name, Stream(name, name))
        return self.scope.spec(self.extractor, self.loader, stream).key

    def of_load(
        self, load: LoadEnded, environment: str | None, mask: Mask, description: str | None = None
    ) -> Iterator[dg.AssetMaterialization | dg.AssetObservation]:
        """Rows that a loader was sent have arrived only if it succeeded."""
        shared = {
            STATE_ID: load.state_id,
            ENVIRONMENT: environment,
            "meltano/duration_seconds": round(load.seconds, 3),
        }
        facts: dict[str | None, dict[str, Any]] = {
            name: {**_stream_facts(result, mask), **shared} for name, result in load.streams.items()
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


def _stream_facts(result: StreamResult, mask: Mask) -> dict[str, Any]:
    return {
        "meltano/rows_sent": result.rows,
        # As text, since Dagster would round a long number.
        BOOKMARK: None if result.bookmark is None else dump_json(mask(result.bookmark)),
        TABLE: result.table,
        COLUMN_SCHEMA: column_schema(result.columns) if result.columns else None,
    }
