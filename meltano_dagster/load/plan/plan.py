"""The plan of a load: all that is decided and checked before a row moves."""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from meltano_dagster.databases.inspector import Inspector
from meltano_dagster.errors import ConfigurationError, suggest
from meltano_dagster.load.guards.log_based import refuse_partial_log
from meltano_dagster.load.guards.mappings import refuse_unset_variables
from meltano_dagster.load.guards.review import SourceReview, review_source
from meltano_dagster.load.guards.shared_tables import refuse_shared_tables
from meltano_dagster.load.plan.discovery import Selection, select_streams
from meltano_dagster.load.plan.lineage import find_lineage
from meltano_dagster.load.plan.one_off import one_off_of
from meltano_dagster.load.plan.pipeline import Pipeline, resolve_pipeline
from meltano_dagster.load.plan.shards import dealt_to_shards
from meltano_dagster.load.request import LoadRequest, StateKeyKind
from meltano_dagster.load.transfer.pace import last_seconds
from meltano_dagster.project.plugin import Plugin
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.runtime.installing import install_missing
from meltano_dagster.runtime.rotation import Credentials
from meltano_dagster.singer.catalog import Stream
from meltano_dagster.singer.separability import Lineage
from meltano_dagster.singer.state_policy import OneOff


@dataclass(frozen=True)
class Part:
    """One pipeline of processes: the whole load, or one of its shards."""

    label: str
    streams: list[Stream] | None
    """Those that the extractor is asked for, or None if it has no catalog."""
    shard: int | None = None

    @cached_property
    def by_id(self) -> dict[str, Stream]:
        return {stream.id: stream for stream in self.streams or ()}


@dataclass(frozen=True)
class LoadPlan:
    """A request with its plugins resolved, its streams chosen and its mappings checked."""

    request: LoadRequest
    pipeline: Pipeline
    selection: Selection | None
    parts: tuple[Part, ...]
    review: SourceReview
    one_off: OneOff | None = None
    discovery_seconds: float = 0.0
    lineage: Lineage | None = None
    """Known for shards. Any other load finds it out only if its state calls for it."""

    @property
    def ledger_key(self) -> str | None:
        """What to remember things about this load under. None if it keeps no state."""
        key = self.request.state_key
        if key is None or key.kind is StateKeyKind.GENERATED:
            return None
        return f"{key.id}~{self.one_off.digest}" if self.one_off else key.id

    @property
    def leaves_streams_out(self) -> bool:
        """Whether it lacks a selected stream that no shard of the same run sends either."""
        selection = self.selection
        is_filtered = selection is not None and not selection.is_all(selection.chosen)
        return is_filtered or self.request.streams is not None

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


def plan_load(
    context: RunContext, request: LoadRequest, inspector: Inspector | None = None
) -> LoadPlan:
    """Resolve, install and discover. This raises for whatever is known to make the load unsafe."""
    pair = request.pair
    pipeline = resolve_pipeline(context, pair)
    refuse_unset_variables(pipeline)
    if request.window is not None and pipeline.destination.overwrites:
        raise ConfigurationError(
            f"The {pair.loader} is set to overwrite its tables, so each window of a backfill "
            "would replace all the others.",
            "Backfill through a loader that inherits from it, and is set to upsert or append.",
            pair.loader.location,
        )
    install_missing(context, pair.plugins)
    if inspector:
        inspector.start(pipeline.loader)
    if request.state_key and Credentials(context.workspace, pipeline.extractor).refresh_tokens:
        # With its successor out of reach, discovery would send a spent token. An API may then
        # revoke both.
        context.workspace.storage.states.get(request.state_key.id)
    started = time.monotonic()
    discovered = select_streams(
        context,
        pipeline.extractor,
        refresh=request.options.refresh_catalog,
        with_columns=context.reports_assets,
    )
    discovery_seconds = time.monotonic() - started

    review = review_source(context, request, pipeline, discovered)
    selection, asked = review.selection, _asked_for(request, review)
    streams = _chosen_streams(pair.extractor, selection, asked and asked - review.absent)
    if selection:
        refuse_shared_tables(pipeline, selection.streams, streams)
    one_off = one_off_of(context.workspace, request, pipeline)
    whole = Part(str(pair), streams)
    plan = LoadPlan(request, pipeline, selection, (whole,), review, one_off, discovery_seconds)
    return plan if pair.extractor.annotations.shards == 1 else _in_shards(context, plan)


def _in_shards(context: RunContext, plan: LoadPlan) -> LoadPlan:
    request, selection, [whole] = plan.request, plan.selection, plan.parts
    extractor = request.pair.extractor
    lineage = find_lineage(context, plan.pipeline.extractor, selection) if selection else Lineage()
    seconds = {} if request.shard else last_seconds(context.workspace, plan.ledger_key)
    dealt = dealt_to_shards(extractor, selection, whole.streams, request.shard, lineage, seconds)
    count = extractor.annotations.shards
    parts = (Part(f"{whole.label} (shard {i + 1} of {count})", dealt[i], i) for i in sorted(dealt))
    return replace(plan, parts=tuple(parts), lineage=lineage)


def _asked_for(request: LoadRequest, review: SourceReview) -> frozenset[str] | None:
    if not request.resync:
        return request.streams
    extractor, selection = request.pair.extractor, review.selection
    if not (selection and selection.flag):
        raise ConfigurationError(
            f"The {extractor} takes no catalog, so it cannot resync some streams alone.",
            "Run it with a full refresh.",
        )
    known = [stream.id for stream in selection.chosen]
    for name in sorted(request.resync.difference(known)):
        raise ConfigurationError(
            f"The {extractor} has no selected stream '{name}' to resync.", suggest(name, known)
        )
    # The other log-based streams must go along, each from its own bookmark.
    log_based = {stream.id for stream in selection.chosen if stream.is_log_based}
    if request.streams is not None and log_based & request.resync & request.streams:
        return request.streams | log_based
    return request.streams


def _chosen_streams(
    extractor: Plugin, selection: Selection | None, only: frozenset[str] | None
) -> list[Stream] | None:
    """The streams to ask the extractor for, or None if it has no catalog."""
    if only is None:
        return selection.chosen if selection else None
    if not (selection and selection.flag):
        raise ConfigurationError(
            f"The {extractor} takes no catalog, so it cannot send some streams alone.",
            "Run all of its streams.",
        )
    refuse_partial_log(selection, only)
    if gone := sorted(only - {stream.id for stream in selection.chosen}):
        raise ConfigurationError(
            f"The {extractor} has no selected stream {', '.join(map(repr, gone))}.",
            "Run `meltano-dagster prepare` to bring its list of streams up to date.",
        )
    return [stream for stream in selection.chosen if stream.id in only]
