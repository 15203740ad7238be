"""The checks before a run reads a log: that it may, and that its slot has every change."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from meltano_dagster.databases.process import CannotLookError
from meltano_dagster.databases.slots import logged_tables, slot_name, slot_status
from meltano_dagster.databases.source import SourceConnection
from meltano_dagster.errors import PluginFailedError
from meltano_dagster.load.capture.slot_owners import take_slot
from meltano_dagster.load.capture.slot_reading import positions_in
from meltano_dagster.load.guards import log_based, slots
from meltano_dagster.load.plan.plan import LoadPlan, Part
from meltano_dagster.load.remedies import worded
from meltano_dagster.load.stored.memory import recall
from meltano_dagster.refusals import Refusal
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.runtime.launching import private_json
from meltano_dagster.singer.catalog import dump_catalog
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

    refusals = _source_refusals(context, plan, source, streams, policy) if is_known else []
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


def catalog_of(context: RunContext, plan: LoadPlan, streams: Sequence[str]) -> str:
    """A file with the catalog in which only these streams are selected."""
    assert plan.selection
    return private_json(context, "catalog", dump_catalog(plan.selection.narrowed(streams)))


@contextmanager
def asking(plan: LoadPlan) -> Iterator[None]:
    """Fail the run if the source does not answer. Going on unprotected could lose changes."""
    try:
        yield
    except CannotLookError as error:
        message = f"The slot of the {plan.request.pair.extractor} was not read, because {error}."
        raise PluginFailedError(message, code="slot-not-read") from None


def _source_refusals(
    context: RunContext,
    plan: LoadPlan,
    source: SourceConnection,
    streams: Sequence[str],
    policy: StatePolicy,
) -> list[Refusal]:
    """What the source's tables and its slot say against a run. Leftover copies go in any case."""
    bookmarks = positions_in(policy.given(), streams).values()
    slot = slot_name(plan.pipeline.extractor)
    with asking(plan):
        source.ask("drop_copies", slot)
        refusals = slots.unlogged_tables(logged_tables(source, catalog_of(context, plan, streams)))
        gap = slots.gap_in(slot, slot_status(source, slot), bookmarks, streams)
    starts_anew = policy.is_refresh and not bookmarks
    return [*refusals, gap] if gap and not starts_anew else refusals
