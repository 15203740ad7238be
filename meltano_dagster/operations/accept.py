"""`accept`: taking a source's streams and columns, as they are now, for the expected ones."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from meltano_dagster.errors import ConfigurationError
from meltano_dagster.load.guards.review import review_source
from meltano_dagster.load.plan.discovery import select_streams
from meltano_dagster.load.plan.pipeline import resolve_pipeline
from meltano_dagster.load.request import LoadOptions, LoadRequest, StateKey
from meltano_dagster.operations.options import stages_of
from meltano_dagster.project.blocks import Pair
from meltano_dagster.project.pairs import scheduled_pair, standing_mappings
from meltano_dagster.project.project import MeltanoProject, find_mapping
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.runtime.installing import install_missing, with_locks


def accept(
    context: RunContext,
    words: Sequence[str],
    *,
    state_id: str | None = None,
    state_id_suffix: str | None = None,
    dry_run: bool = False,
) -> None:
    """Discover and accept for each pair that the words name: as for `run`, or as one schedule."""
    flags = {"state_id_suffix": state_id_suffix}
    found = list(_pairs(context, words, flags))
    if not found or (state_id and len(found) > 1):
        raise ConfigurationError(
            f"'{' '.join(words)}' must name {'one pair' if found else 'a pair'}.",
            "Give an extractor and a loader, or a job or a schedule that runs them.",
        )
    for own, pair, key in found:
        own, [pair] = with_locks(own, [_as_it_runs(own.workspace.project, pair)])
        options = LoadOptions(accept_changes=True)
        _accept(own, LoadRequest(pair, StateKey(state_id) if state_id else key, options), dry_run)


def _pairs(
    context: RunContext, words: Sequence[str], flags: Mapping[str, Any]
) -> Iterator[tuple[RunContext, Pair, StateKey]]:
    """The pairs that the words name, each in its own context: an `env` may choose its source."""
    project = context.workspace.project
    name = words[0] if len(words) == 1 else ""
    schedule = None if name in project.jobs else project.schedules.get(name)
    context = context.within(context.workspace.for_schedule(schedule))
    if schedule and not schedule.job:
        pair = scheduled_pair(project, schedule)
        yield (
            context,
            pair,
            StateKey.of(context.workspace, pair, schedule, flags["state_id_suffix"]),
        )
        return
    for stage in stages_of(context, [str(schedule.job)] if schedule else words, flags, schedule):
        workspace, suffix = stage.context.workspace, stage.options.state_id_suffix
        for block in stage.blocks:
            if isinstance(block, Pair):
                yield stage.context, block, StateKey.of(workspace, block, suffix=suffix)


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
        raise ConfigurationError(
            f"The {extractor} has no catalog, so only a load shows its streams and columns.",
            f"Accept them as they load: `meltano-dagster run {request.pair} --accept-changes`.",
        )
    review = review_source(context, request, pipeline, selection)
    if dry_run:
        context.inform(f"Dry run: nothing is accepted for {request.pair}.")
        return
    review.commit(review.source, review.subjects, review.check.remembered)
    context.inform(f"The streams and columns of {request.pair} are accepted as they are now.")
    if (
        any(change.added for change in review.drift.values())
        and review.policy.new_columns == "block"
    ):
        context.inform("Rows that are already loaded lack the new columns. `resync` reloads them.")
