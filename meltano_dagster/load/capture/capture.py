"""Change capture: what a load does so that a failure loses none of the changes in a slot.

MeltanoLabs' tap-postgres confirms changes whatever the loader has stored. So it reads a copy of the
slot, and the real one moves once the state is saved. Of a tap that we cannot give a copy, we
remember that it has read changes which are not yet loaded.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from meltano_dagster.databases.process import CannotLookError
from meltano_dagster.databases.slots import NoCopyError, Slot
from meltano_dagster.databases.source import SourceConnection
from meltano_dagster.errors import Problem
from meltano_dagster.load.capture.completion import Completion
from meltano_dagster.load.capture.log_stages import (
    Consumption,
)
from meltano_dagster.load.capture.slot_reading import SlotReading, asking
from meltano_dagster.load.guards import log_based, slots
from meltano_dagster.load.guards.log_based import SAFE_SETTINGS
from meltano_dagster.load.plan.plan import LoadPlan, Part
from meltano_dagster.load.remedies import worded
from meltano_dagster.load.resume.start import Start
from meltano_dagster.load.stored.memory import remember
from meltano_dagster.load.transfer.account import Account
from meltano_dagster.load.transfer.stages import Stage
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.singer.state import State


class Capture(Struct, frozen=True):
    """How an extractor is run for the sake of its slot. With no slot, that is as usual."""

    plan: LoadPlan
    """With the settings to give the extractor."""
    state: State
    """The one to give it."""
    streams: Sequence[str] = ()
    stages: Sequence[Stage] = ()
    consumption: Consumption | None = None
    reading: SlotReading | None = None


@contextmanager
def capturing(context: RunContext, start: Start, source: SourceConnection) -> Iterator[Capture]:
    """Have the slot ready for a run. Leaving the block drops its copy."""
    plan, part, state = start.plan, start.part, start.state
    extractor = plan.pipeline.extractor
    streams = log_based.read_from_a_slot(extractor, part.streams or ())
    if not streams:
        yield Capture(plan, state)
        return
    consumption = _consumption(context, plan, part, streams)
    if not source.is_known or source.obstacle:
        if source.is_known:
            context.warn(_unprotected(plan, f"Upgrade it: {source.obstacle}."))
        yield Capture(plan, state, streams, [consumption], consumption)
        return

    slot = Slot.of(source, extractor)
    with ExitStack() as stack:
        with asking(plan):
            reading, state = SlotReading.starting(context, plan, slot, streams, state)
            stages = [reading.progress, _completion(plan, part, slot, reading.catalog_file)]
            stack.callback(_drop_copies, context, slot)
            copy = _copy_of(context, plan, slot)
        plan = _with_settings(plan, {**SAFE_SETTINGS, "replication_slot_name": copy or slot.name})
        capture = Capture(plan, state, streams, stages, reading=reading)
        if copy is None:
            capture = replace(capture, stages=[consumption, *stages], consumption=consumption)
        yield capture


def settle_consumption(
    context: RunContext, capture: Capture, account: Account, *, has_lost_rows: bool
) -> None:
    """Note that the changes which were read are in the tables, or else warn that they are not."""
    read, plan = capture.consumption, capture.plan
    is_whole = account.error is None
    if read and read.has_records:
        is_whole = is_whole or (read.ends_with_state and account.is_confirmed)
    if capture.streams and is_whole and not has_lost_rows:
        _note_consumed(context, plan, is_consumed=False)
    elif read and read.has_records:
        refusal = slots.changes_consumed(capture.streams)
        context.warn(worded(refusal, plan.request, context.workspace))


def advance_slot(context: RunContext, capture: Capture, saved: State) -> None:
    """Move the real slot. The load is whole without that, so a fault here only warns."""
    try:
        if capture.reading and not capture.reading.advance(saved):
            context.warn(_behind(capture.plan))
    except CannotLookError as error:
        message = f"The replication slot was not moved, because {error}."
        hint = "The next run reads the same changes again."
        context.warn(Problem(message, hint, code="slot-not-moved"))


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
