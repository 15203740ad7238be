"""The plan of a load: all that is decided and checked before a row moves."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial

from msgspec import Struct
from msgspec.structs import replace

from meltano_dagster.databases.inspector import Inspector
from meltano_dagster.databases.source import SourceConnection
from meltano_dagster.errors import ConfigurationError, suggest
from meltano_dagster.load.direct.eligibility import may_copy
from meltano_dagster.load.guards.log_based import log_based_left_out, log_is_split
from meltano_dagster.load.guards.map_settings import refuse_unset_variables
from meltano_dagster.load.guards.review import SourceReview, review_source
from meltano_dagster.load.guards.shared_tables import known_tables, shared_by_streams
from meltano_dagster.load.plan.discovery import Selection, select_streams
from meltano_dagster.load.plan.lineage import find_lineage, free_streams
from meltano_dagster.load.plan.one_off import one_off_of
from meltano_dagster.load.plan.pipeline import Pipeline, resolve_pipeline
from meltano_dagster.load.plan.routes import Routes
from meltano_dagster.load.plan.settings_receipt import receipt_of
from meltano_dagster.load.plan.shards import dealt_to_shards
from meltano_dagster.load.remedies import RefusedError
from meltano_dagster.load.request import LoadRequest
from meltano_dagster.load.stored.memory import SettingsReceipt
from meltano_dagster.load.transfer.pace import last_seconds
from meltano_dagster.project.plugin import Plugin
from meltano_dagster.refusals import Refusal
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.runtime.installing import install_missing
from meltano_dagster.runtime.rotation import Credentials
from meltano_dagster.singer.catalog import Stream
from meltano_dagster.singer.separability import Lineage
from meltano_dagster.singer.state_policy import OneOff

ALL_STREAMS = "*"


class Part(Struct, frozen=True, dict=True):
    """One pipeline of processes: the whole load, or one of its shards."""

    label: str
    routes: Routes
    has_catalog: bool
    shard: int | None = None
    resumed: frozenset[str] = frozenset()
    """Once its state is known, the streams that are not read in full, or `ALL_STREAMS`."""

    @cached_property
    def streams(self) -> list[Stream] | None:
        """Those that the extractor is asked for, or None if it has no catalog."""
        return [route.stream for route in self.routes] if self.has_catalog else None

    def only(self, streams: Iterable[Stream]) -> Part:
        return replace(self, routes=self.routes.only({stream.id for stream in streams}))

    def resumes(self, stream: Stream) -> bool:
        return not self.resumed.isdisjoint({stream.id, ALL_STREAMS})


class LoadPlan(Struct, frozen=True, dict=True):
    """A request with its plugins resolved, its streams chosen and its mappings checked."""

    request: LoadRequest
    pipeline: Pipeline
    selection: Selection | None
    routes: Routes
    """Those of every selected stream, whether or not this load takes it."""
    whole: Part
    """The streams that this load takes."""
    review: SourceReview
    held: Sequence[Refusal] = ()
    """The refusals that keep other streams out of it, and fail it once it has ended."""
    shards: tuple[Part, ...] | None = None
    one_off: OneOff | None = None
    discovery_seconds: float = 0.0
    source: SourceConnection | None = None
    """The process that discovered, if a direct copy may need it. It ends with the run at last."""
    lineage: Lineage | None = None
    """Known for shards. Any other load finds it out only if it must."""

    @property
    def parts(self) -> tuple[Part, ...]:
        return (self.whole,) if self.shards is None else self.shards

    @property
    def takes_catalog(self) -> bool:
        """Whether the extractor can be asked for some streams alone."""
        return bool(self.selection and self.selection.flag)

    @property
    def state_id(self) -> str | None:
        return self.request.state_id

    @property
    def saves_state(self) -> bool:
        request = self.request
        return self.state_id is not None and request.options.save_state and request.window is None

    @property
    def moves_bookmarks(self) -> bool:
        """Whether its progress is for the usual runs of its state ID."""
        return self.saves_state and not self.one_off

    @cached_property
    def settings(self) -> SettingsReceipt:
        return receipt_of(self.pipeline)

    @property
    def takes_state(self) -> bool:
        """Whether the extractor can resume. If not, it reads every row."""
        return "state" in self.request.pair.extractor.capabilities

    @property
    def has_own_settings(self) -> bool:
        """Whether the state goes with this run's settings, and not with those that it overrides."""
        overridden = self.request.overridden
        is_vouched_for = overridden is not None and overridden.keeps_usual_state
        keeps_state = self.state_id is not None and self.takes_state
        return keeps_state and not (self.one_off or is_vouched_for)

    def source_for(self, context: RunContext, part: Part) -> SourceConnection:
        """A connection for a part alone. The first takes over the process that discovered."""
        if self.source and part is self.parts[0]:
            return self.source
        return SourceConnection(context, self.pipeline.extractor)

    def describe(self, paths: Mapping[str, str]) -> Iterator[str]:
        """A line for each part, and for each of its streams with its table and any of `paths`."""
        for part in self.parts:
            if part.shard is not None:
                yield f"  {part.label}:"
            if not part.has_catalog:
                yield "  It has no catalog, so its streams are known only as they are sent."
            for route in part.routes:
                table = route.table_name if route.loaded_as else "dropped by a mapping"
                line = f"    {route.id} -> {table}" if table else f"    {route.id}"
                yield f"{line} ({paths[route.id]})" if route.id in paths else line


def plan_load(
    context: RunContext,
    request: LoadRequest,
    inspector: Inspector | None = None,
    *,
    needs_loader: bool = True,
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
            code="backfill-overwrites",
        )
    install_missing(context, [each for each in pair.plugins if needs_loader or each != pair.loader])
    if inspector:
        inspector.start(pipeline.loader)
    if request.state_key and Credentials(context.workspace, pipeline.extractor).refresh_tokens:
        # With its successor out of reach, discovery would send a spent token. An API may then
        # revoke both.
        context.workspace.storage.states.get(request.state_key.id)
    source = None
    if may_copy(context.workspace, pipeline):
        source = SourceConnection(context, pipeline.extractor)
        source.start()
    started = time.monotonic()
    discovered = select_streams(
        context,
        pipeline.extractor,
        refresh=request.options.refresh_catalog,
        with_columns=context.reports_assets,
        source=source,
    )
    discovery_seconds = time.monotonic() - started

    review = review_source(context, request, pipeline, discovered)
    selection, asked = review.selection, _asked_for(request, review)
    streams = _chosen_streams(pair.extractor, selection, asked and asked - review.absent)
    running = {stream.id for stream in streams}
    if selection and (left_out := log_based_left_out(selection.chosen, running)):
        raise RefusedError([log_is_split(left_out)], request, context.workspace)
    catalog = selection.streams if selection else []
    selected = [stream for stream in catalog if stream.selected]
    routes = Routes.planned(pipeline, catalog, selected, review.contract.sent.names)
    whole = Part(str(pair), routes, has_catalog=selection is not None).only(streams)
    shared = shared_by_streams(routes, whole.routes.by_id, partial(known_tables, pipeline))
    held = [*review.held, *shared]
    plan = LoadPlan(
        request,
        pipeline,
        selection,
        routes,
        whole,
        review,
        held,
        one_off=one_off_of(context.workspace, request, pipeline),
        discovery_seconds=discovery_seconds,
        source=source,
    )
    if held:
        plan = replace(plan, whole=unheld(context, plan, whole, held))
    return plan if pair.extractor.annotations.shards == 1 else _in_shards(context, plan)


def unheld(context: RunContext, plan: LoadPlan, part: Part, refusals: Sequence[Refusal]) -> Part:
    """The part less the streams that some refusals hold back. This raises if none is left."""
    streams: list[Stream] = []
    if plan.selection and plan.takes_catalog and all(refusal.streams for refusal in refusals):
        lineage = plan.lineage or find_lineage(context, plan.pipeline.extractor, plan.selection)
        streams = free_streams(part.streams or (), refusals, lineage)
    if not streams:
        raise RefusedError(refusals, plan.request, context.workspace)
    return part.only(streams)


def _in_shards(context: RunContext, plan: LoadPlan) -> LoadPlan:
    request, selection, whole = plan.request, plan.selection, plan.whole
    extractor = request.pair.extractor
    lineage = find_lineage(context, plan.pipeline.extractor, selection) if selection else Lineage()
    seconds = {} if request.shard else last_seconds(context.workspace, plan.state_id)
    dealt = dealt_to_shards(extractor, selection, whole.streams, request.shard, lineage, seconds)
    shards = []
    for index in sorted(dealt):
        label = f"{whole.label} (shard {index + 1} of {extractor.annotations.shards})"
        shards.append(replace(whole.only(dealt[index]), label=label, shard=index))
    return replace(plan, shards=tuple(shards), lineage=lineage)


def _asked_for(request: LoadRequest, review: SourceReview) -> frozenset[str] | None:
    if not request.resync:
        return request.streams
    extractor, selection = request.pair.extractor, review.selection
    if not (selection and selection.flag):
        raise ConfigurationError(
            f"The {extractor} takes no catalog, so it cannot resync some streams alone.",
            "Run it with a full refresh.",
            code="no-catalog",
        )
    known = [stream.id for stream in selection.chosen]
    for name in sorted(request.resync.difference(known)):
        raise ConfigurationError(
            f"The {extractor} has no selected stream '{name}' to resync.",
            suggest(name, known),
            code="stream-unknown",
        )
    # The other log-based streams must go along, each from its own bookmark.
    log_based = {stream.id for stream in selection.chosen if stream.is_log_based}
    if request.streams is not None and log_based & request.resync & request.streams:
        return request.streams | log_based
    return request.streams


def _chosen_streams(
    extractor: Plugin, selection: Selection | None, only: frozenset[str] | None
) -> list[Stream]:
    """The streams to ask the extractor for: none, if it has no catalog."""
    if only is None:
        return selection.chosen if selection else []
    if not (selection and selection.flag):
        raise ConfigurationError(
            f"The {extractor} takes no catalog, so it cannot send some streams alone.",
            "Run all of its streams.",
            code="no-catalog",
        )
    if gone := sorted(only - {stream.id for stream in selection.chosen}):
        raise ConfigurationError(
            f"The {extractor} has no selected stream {', '.join(map(repr, gone))}.",
            "Run `meltano-dagster prepare` to bring its list of streams up to date.",
            code="stream-unknown",
        )
    return [stream for stream in selection.chosen if stream.id in only]
