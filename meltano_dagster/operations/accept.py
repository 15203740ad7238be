"""`accept`: taking a source's streams and columns, as they are now, for the expected ones."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from meltano_dagster.errors import ConfigurationError
from meltano_dagster.load.guards.review import (
    SourceReview,
    commit_review,
    resuming_streams,
    review_source,
)
from meltano_dagster.load.guards.stored_values import accept_alterations
from meltano_dagster.load.plan.discovery import select_streams
from meltano_dagster.load.plan.pipeline import resolve_pipeline
from meltano_dagster.load.remedies import RefusedError, command_of
from meltano_dagster.load.request import LoadOptions, LoadRequest, StateKey
from meltano_dagster.operations.options import segments_of
from meltano_dagster.project.blocks import Pair
from meltano_dagster.project.pairs import scheduled_pair, standing_mappings
from meltano_dagster.project.project import MeltanoProject, find_mapping
from meltano_dagster.refusals import Remedy
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.runtime.installing import install_missing, with_locks
from meltano_dagster.runtime.results import AcceptResult, Origin, record


def accept(
    context: RunContext,
    words: Sequence[str],
    *,
    state_id: str | None = None,
    state_id_suffix: str | None = None,
    dry_run: bool = False,
) -> None:
    """Discover and accept for each pair that the words name: as for `run`, or as one schedule."""
    found = list(_requests(context, words, {"state_id_suffix": state_id_suffix}))
    if not found or (state_id and len(found) > 1):
        raise ConfigurationError(
            f"'{' '.join(words)}' must name {'one pair' if found else 'a pair'}.",
            "Give an extractor and a loader, or a job or a schedule that runs them.",
        )
    options = LoadOptions(accept_changes=True)
    for own, request in found:
        own, [pair] = with_locks(own, [_as_it_runs(own.workspace.project, request.pair)])
        key = StateKey(state_id) if state_id else request.state_key
        _accept(own, replace(request, pair=pair, state_key=key, options=options), dry_run)


def _requests(
    context: RunContext, words: Sequence[str], flags: Mapping[str, Any]
) -> Iterator[tuple[RunContext, LoadRequest]]:
    """The pairs that the words name, each in its own context: an `env` may choose its source."""
    project = context.workspace.project
    name = words[0] if len(words) == 1 else ""
    schedule = None if name in project.jobs else project.schedules.get(name)
    context = context.within(context.workspace.for_schedule(schedule))
    if schedule and not schedule.job:
        pair = scheduled_pair(project, schedule)
        key = StateKey.of(context.workspace, pair, schedule, flags["state_id_suffix"])
        yield context, LoadRequest(pair, key, task=schedule.name)
        return
    named = [str(schedule.job)] if schedule else words
    for segment in segments_of(context, named, flags, schedule):
        workspace, suffix = segment.context.workspace, segment.options.state_id_suffix
        for block in segment.blocks:
            if isinstance(block, Pair):
                key = StateKey.of(workspace, block, suffix=suffix)
                yield segment.context, LoadRequest(block, key, task=segment.task)


def _as_it_runs(project: MeltanoProject, pair: Pair) -> Pair:
    """The pair with its mappings, so that no renamed column is accepted which they would miss."""
    names = () if pair.mappings else standing_mappings(project, pair.extractor, pair.loader)
    mappings = tuple(find_mapping(project, name) for name in names or ())
    return replace(pair, mappings=pair.mappings or mappings)


def _accept(context: RunContext, request: LoadRequest, dry_run: bool) -> None:
    extractor = request.pair.extractor
    pipeline = resolve_pipeline(context, request.pair)
    install_missing(context, [extractor])
    selection = select_streams(context.quiet(), pipeline.extractor, refresh=True)
    if selection is None:
        loading = Remedy("", "run", options={"accept_changes": True})
        raise ConfigurationError(
            f"The {extractor} has no catalog, so only a load shows its streams and columns.",
            f"Accept them as they load: `{command_of(loading, request, context.workspace)}`.",
            code="no-catalog",
        )
    review = review_source(context, request, pipeline, selection)
    if dry_run:
        context.inform(f"Dry run: nothing is accepted for {request.pair}.")
    else:
        _store(context, review)
    if review.held:  # Accepting cannot end these, and they keep no other stream waiting.
        raise RefusedError(review.held, request, context.workspace)


def _store(context: RunContext, review: SourceReview) -> None:
    request, held = review.request, review.held_streams
    pair = request.pair
    commit_review(context.workspace, review, review.source, review.subjects, review.matches)
    accept_alterations(context, review.pipeline)
    names = (pair.extractor.name, pair.loader.name, review.party.state_id)
    record(context, AcceptResult(Origin.of(context), *names))
    but = f", but for {', '.join(sorted(held))}" if held else ""
    context.inform(f"The streams and columns of {pair} are accepted as they are now{but}.")
    grown = {name for name, change in review.drift.items() if change.added or change.selected}
    if incomplete := tuple(sorted(grown & resuming_streams(review) - held)):
        resync = command_of(Remedy("", "resync", incomplete), request, context.workspace)
        context.inform(
            f"Rows that are already loaded lack the new columns. To fill them in, run `{resync}`."
        )
