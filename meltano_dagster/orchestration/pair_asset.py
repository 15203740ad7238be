"""What the asset of a pair remembers about itself, for the step that materializes it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast

import dagster as dg

from meltano_dagster.orchestration.internals import ObjectMetadataValue
from meltano_dagster.orchestration.scope import Scope
from meltano_dagster.runtime.pairs import PlannedPair
from meltano_dagster.runtime.stream_choice import ShardChoice
from meltano_dagster.singer.catalog import Stream

_KEY = "meltano/pair"


@dataclass(frozen=True, eq=False)
class PairAsset:
    """A pair, or one of its shards. It has no `streams` while it is a single asset."""

    scope: Scope
    planned: PlannedPair
    streams: tuple[Stream, ...]
    shard: ShardChoice | None = None

    def metadata(self, stream: Stream | None) -> dict[str, Any]:
        """In the UI this shows as the pair's words; in a step it gives this object back."""
        planned = self.planned
        words = [planned.extractor.name, *(planned.mappings or ()), planned.loader.name]
        return {_KEY: ObjectMetadataValue(" ".join(words), instance=(self, stream))}

    @staticmethod
    def of(metadata: Mapping[str, Any]) -> tuple[PairAsset, Stream | None]:
        value = metadata.get(_KEY)
        if not isinstance(value, ObjectMetadataValue):
            raise dg.DagsterInvariantViolationError(
                "This asset was not made by @meltano_assets or build_meltano_definitions."
            )
        return cast("tuple[PairAsset, Stream | None]", value.instance)
