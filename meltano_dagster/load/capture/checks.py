"""The checks before a run reads a log: that it may, and that its slot has every change."""

from __future__ import annotations

from collections.abc import Sequence

from meltano_dagster.databases.slots import Slot
from meltano_dagster.databases.source import SourceConnection
from meltano_dagster.load.capture.log_stages import (
    positions_in,
)
from meltano_dagster.load.capture.slot_owners import take_slot
from meltano_dagster.load.capture.slot_reading import asking, catalog_of
from meltano_dagster.load.guards import log_based, slots
from meltano_dagster.load.plan.plan import LoadPlan, Part
from meltano_dagster.load.remedies import worded
from meltano_dagster.load.stored.memory import recall
from meltano_dagster.refusals import Refusal
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.singer.state import bookmarks_in
from meltano_dagster.singer.state_policy import StatePolicy


def log_refusals(
    context: RunContext, plan: LoadPlan, part: Part, policy: StatePolicy, source: SourceConnection
) -> list[Refusal]:
    """The refusals of the part's log-based streams. Their slot becomes this state ID's."""
    if plan.selection:
        chosen = {stream.id for stream in plan.selection.chosen}
        left_out = log_based.log_based_left_out(plan.selection.streams, chosen)
        if at_risk := [name for name in left_out if name in bookmarks_in(policy.stored.state)]:
            return [log_based.log_is_split(at_risk)]
        if left_out:
            context.warn(worded(log_based.log_is_split(left_out), plan.request, context.workspace))
    extractor = plan.pipeline.extractor
    streams = log_based.read_from_a_slot(extractor, part.streams or ())
    if not streams:
        return []
    with asking(plan):
        is_known = source.is_known and not source.obstacle
    refusal = log_based.progress_not_kept(plan.request, extractor, streams, policy)
    if not is_known:
        refusal = refusal or log_based.refresh_without_copy(extractor, streams, policy)
    refusal = refusal or take_slot(context, plan.request, extractor, streams, policy)
    if refusal:
        return [refusal]

    slot = Slot.of(source, extractor)
    refusals = _source_refusals(context, plan, slot, streams, policy) if is_known else []
    is_refresh = policy.full_refresh or policy.resync.issuperset(streams)
    memory = recall(context.workspace.storage.ledger, plan.state_id)
    if memory.is_slot_consumed and not (is_refresh or refusals):
        return [slots.changes_consumed(streams)]
    return refusals


def loses_changes(plan: LoadPlan, part: Part, policy: StatePolicy) -> bool:
    """Whether what is left of a part would consume changes that the usual load still needs."""
    extractor = plan.pipeline.extractor
    streams = log_based.read_from_a_slot(extractor, part.streams or ())
    return bool(streams and log_based.progress_not_kept(plan.request, extractor, streams, policy))


def _source_refusals(
    context: RunContext, plan: LoadPlan, slot: Slot, streams: Sequence[str], policy: StatePolicy
) -> list[Refusal]:
    """What the source's tables and its slot say against a run. Leftover copies go in any case."""
    bookmarks = positions_in(policy.given(), streams).values()
    with asking(plan):
        slot.drop_copies()
        refusals = slots.unlogged_tables(slot.tables(catalog_of(context, plan, streams)))
        gap = slots.gap_in(slot.name, slot.status(), slot.end_of_log(), bookmarks, streams)
    starts_anew = policy.is_refresh and not bookmarks
    return [*refusals, gap] if gap and not starts_anew else refusals
