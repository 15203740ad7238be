"""The plan of a load: all that is decided and checked before a row moves."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from meltano_dagster.errors import ConfigurationError
from meltano_dagster.load.discovery import Selection, select_streams
from meltano_dagster.load.mappings import catalog_problems
from meltano_dagster.load.pipeline import Pipeline, resolve_pipeline
from meltano_dagster.load.request import LoadRequest, StateKeyKind
from meltano_dagster.load.subsets import Ancestors, chosen_streams, dealt_to_shards, find_ancestors
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.runtime.installing import install_missing
from meltano_dagster.singer.catalog import Stream


@dataclass(frozen=True)
class Part:
    """One pipeline of processes: the whole load, or one of its shards."""

    label: str
    streams: list[Stream] | None
    """Those that the extractor is asked for, or None if it has no catalog."""
    shard: int | None = None


@dataclass(frozen=True)
class LoadPlan:
    """A request with its plugins resolved, its streams chosen and its mappings checked."""

    request: LoadRequest
    pipeline: Pipeline
    selection: Selection | None
    parts: tuple[Part, ...]
    ancestors: Ancestors

    @property
    def ledger_key(self) -> str | None:
        """What to remember things about this load under. None if it keeps no state."""
        key = self.request.state_key
        return key.id if key and key.kind is not StateKeyKind.GENERATED else None

    def describe(self) -> Iterator[str]:
        """A line for each part, and for each of its streams with the table that it goes to."""
        for part in self.parts:
            if part.shard is not None:
                yield f"  {part.label}:"
            if part.streams is None:
                yield "  It has no catalog, so its streams are known only as they are sent."
            for stream in part.streams or ():
                is_loaded = self.pipeline.loaded_as(stream.id)
                table = self.pipeline.table_name(stream.id) if is_loaded else "dropped by a mapping"
                yield f"    {stream.id}{f' -> {table}' if table else ''}"


def plan_load(context: RunContext, request: LoadRequest) -> LoadPlan:
    """Resolve, install and discover. This raises for whatever is known to make the load unsafe."""
    pair = request.pair
    pipeline = resolve_pipeline(context, pair)
    install_missing(context, pair.plugins)
    selection = select_streams(
        context,
        pipeline.extractor,
        refresh=request.options.refresh_catalog,
        with_columns=context.reports_assets,
    )
    for problem, is_fatal in catalog_problems(pipeline, selection.catalog) if selection else ():
        if is_fatal:
            raise ConfigurationError.of(problem)
        context.warn(problem)
    streams = chosen_streams(pair.extractor, selection, request.streams)
    shards = pair.extractor.annotations.shards
    ancestors: Ancestors = {}
    if selection and request.state_key and (shards > 1 or not selection.is_all(streams)):
        ancestors = find_ancestors(context, pipeline.extractor, selection)
    parts = [Part(str(pair), streams)]
    if shards > 1:
        dealt = dealt_to_shards(pair.extractor, selection, streams, request.shard, ancestors)
        parts = [Part(f"{pair} (shard {i + 1} of {shards})", dealt[i], i) for i in sorted(dealt)]
    return LoadPlan(request, pipeline, selection, tuple(parts), ancestors)
