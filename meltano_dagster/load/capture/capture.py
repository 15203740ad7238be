"""Change capture: what a load does so that a failure loses none of the changes in a slot.

MeltanoLabs' tap-postgres confirms changes whatever the loader has stored. So it reads a copy of the
slot, and the real one moves once the state is saved. Of a tap that we cannot give a copy, we
remember that it has read changes which are not yet loaded.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import msgspec

from meltano_dagster.databases.process import CannotLookError
from meltano_dagster.databases.slots import NoCopyError, Slot
from meltano_dagster.databases.source import SourceConnection
from meltano_dagster.errors import PluginFailedError, Problem
from meltano_dagster.load.capture.completion import Completion
from meltano_dagster.load.capture.log_stages import (
    Consumption,
    positions_in,
)
from meltano_dagster.load.capture.slot_owners import take_slot
from meltano_dagster.load.capture.slot_reading import SlotReading, catalog_of
from meltano_dagster.load.guards import log_based, slots
from meltano_dagster.load.guards.log_based import SAFE_SETTINGS
from meltano_dagster.load.plan.plan import LoadPlan, Part
from meltano_dagster.load.remedies import worded
from meltano_dagster.load.stored.memory import recall, remember
from meltano_dagster.load.transfer.account import Account
from meltano_dagster.load.transfer.stages import Stage
from meltano_dagster.refusals import Refusal
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.singer.state import State, bookmarks_in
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
    with _asking(plan):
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


def _source_refusals(
    context: RunContext, plan: LoadPlan, slot: Slot, streams: Sequence[str], policy: StatePolicy
) -> list[Refusal]:
    """What the source's tables and its slot say against a run. Leftover copies go in any case."""
    bookmarks = positions_in(policy.given(), streams).values()
    with _asking(plan):
        slot.drop_copies()
        refusals = slots.unlogged_tables(slot.tables(catalog_of(context, plan, streams)))
        gap = slots.gap_in(slot.name, slot.status(), slot.end_of_log(), bookmarks, streams)
    starts_anew = policy.is_refresh and not bookmarks
    return [*refusals, gap] if gap and not starts_anew else refusals


@dataclass(frozen=True)
class Capture:
    """How an extractor is run for the sake of its slot. With no slot, that is as usual."""

    context: RunContext
    plan: LoadPlan
    """With the settings to give the extractor."""
    state: State
    """The one to give it."""
    streams: Sequence[str] = ()
    stages: Sequence[Stage] = ()
    consumption: Consumption | None = None
    reading: SlotReading | None = None

    def checked(self, account: Account, *, has_lost_rows: bool) -> None:
        """Note whether the changes that were read are in the tables."""
        read = self.consumption
        is_whole = account.error is None
        if read and read.has_records:
            is_whole = is_whole or (read.ends_with_state and account.is_confirmed)
        if self.streams and is_whole and not has_lost_rows:
            _note_consumed(self.context, self.plan, is_consumed=False)
        elif read and read.has_records:
            refusal = slots.changes_consumed(self.streams)
            self.context.warn(worded(refusal, self.plan.request, self.context.workspace))

    def committed(self, saved: State) -> None:
        """Move the real slot. The load is whole without that, so a fault here only warns."""
        try:
            if self.reading and not self.reading.advance(saved):
                self.context.warn(_behind(self.plan))
        except CannotLookError as error:
            message = f"The replication slot was not moved, because {error}."
            hint = "The next run reads the same changes again."
            self.context.warn(Problem(message, hint, code="slot-not-moved"))


@contextmanager
def capturing(
    context: RunContext, plan: LoadPlan, part: Part, state: State, source: SourceConnection
) -> Iterator[Capture]:
    """Have the slot ready for a run from this state. Leaving the block drops its copy."""
    extractor = plan.pipeline.extractor
    streams = log_based.read_from_a_slot(extractor, part.streams or ())
    if not streams:
        yield Capture(context, plan, state)
        return
    consumption = _consumption(context, plan, part, streams)
    if not source.is_known or source.obstacle:
        if source.is_known:
            context.warn(_unprotected(plan, f"Upgrade it: {source.obstacle}."))
        yield Capture(context, plan, state, streams, [consumption], consumption)
        return

    slot = Slot.of(source, extractor)
    with ExitStack() as stack:
        with _asking(plan):
            reading, state = SlotReading.starting(context, plan, slot, streams, state)
            stages = [reading.progress, _completion(plan, part, slot, reading.catalog_file)]
            stack.callback(_drop_copies, context, slot)
            copy = _copy_of(context, plan, slot)
        plan = _with_settings(plan, {**SAFE_SETTINGS, "replication_slot_name": copy or slot.name})
        capture = Capture(context, plan, state, streams, stages, reading=reading)
        if copy is None:
            capture = replace(capture, stages=[consumption, *stages], consumption=consumption)
        yield capture


def _copy_of(context: RunContext, plan: LoadPlan, slot: Slot) -> str | None:
    try:
        return slot.copy()
    except NoCopyError as remedy:
        context.warn(_unprotected(plan, str(remedy)))
        return None


def _with_settings(plan: LoadPlan, settings: Mapping[str, Any]) -> LoadPlan:
    extractor = replace(plan.pipeline.extractor, mapping=settings)
    return replace(plan, pipeline=replace(plan.pipeline, extractor=extractor))


def _completion(plan: LoadPlan, part: Part, slot: Slot, catalog_file: str) -> Completion:
    # After the extractor's own maps, a column may hold anything.
    config = plan.pipeline.extractor.config()
    is_mapped = config.get("stream_maps") or config.get("flattening_enabled")
    logged_as_text = {
        name: () if is_mapped else table.logged_as_text
        for stream, table in slot.tables(catalog_file).items()
        for name in part.routes.by_id[stream].extracted_as
    }
    return Completion(slot.source, catalog_file, logged_as_text)


def _consumption(
    context: RunContext, plan: LoadPlan, part: Part, streams: Sequence[str]
) -> Consumption:
    @cache
    def is_from_slot(name: str) -> bool:
        routes = part.routes.sent_under(name)
        return not routes or any(route.id in streams for route in routes)

    return Consumption(is_from_slot, lambda: _note_consumed(context, plan, is_consumed=True))


def _note_consumed(context: RunContext, plan: LoadPlan, *, is_consumed: bool) -> None:
    remember(
        context.workspace.storage.ledger,
        plan.state_id,
        lambda memory: msgspec.structs.replace(memory, is_slot_consumed=is_consumed),
    )


def _drop_copies(context: RunContext, slot: Slot) -> None:
    try:
        slot.drop_copies()
    except CannotLookError as error:
        message = f"The copy of the slot '{slot.name}' was not dropped, because {error}."
        hint = "The source keeps its log for it until the next run drops it."
        context.warn(Problem(message, hint, code="slot-copy-left"))


@contextmanager
def _asking(plan: LoadPlan) -> Iterator[None]:
    """Fail the run if the source does not answer. Going on unprotected could lose changes."""
    try:
        yield
    except CannotLookError as error:
        message = f"The slot of the {plan.request.pair.extractor} was not read, because {error}."
        raise PluginFailedError(message, code="slot-not-read") from None


def _unprotected(plan: LoadPlan, remedy: str) -> Problem:
    return Problem(
        f"The {plan.request.pair.extractor} cannot be given a copy of its replication slot, so a "
        "run that fails will need a `resync`.",
        remedy,
        code="slot-unprotected",
    )


def _behind(plan: LoadPlan) -> Problem:
    return Problem(
        f"The {plan.request.pair.extractor} ended before it had read the changes that there were "
        "when it began. They stay in its replication slot for the next run.",
        "If this repeats, raise its `replication_max_run_seconds` and "
        "`replication_idle_exit_seconds`: a transaction must be read within one run.",
        code="slot-behind",
    )
