"""Change capture: what a load does so that a failure loses none of the changes in a slot.

MeltanoLabs' tap-postgres confirms changes whatever the loader has stored. So it reads a copy of the
slot, and the real one moves once the state is saved. Of a tap that we cannot give a copy, we
remember that it has read changes which are not yet loaded.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from msgspec import Struct
from msgspec.structs import replace

from meltano_dagster.databases.process import CannotLookError
from meltano_dagster.databases.slots import SlotStatus, logged_tables, slot_name, slot_status
from meltano_dagster.databases.source import SourceConnection
from meltano_dagster.errors import Problem
from meltano_dagster.load.capture.checks import asking, catalog_of
from meltano_dagster.load.capture.completion import Completion
from meltano_dagster.load.capture.consumption import Consumption, note_consumed
from meltano_dagster.load.capture.slot_reading import SlotReading, positions_in
from meltano_dagster.load.guards.log_based import SAFE_SETTINGS, read_from_a_slot
from meltano_dagster.load.guards.slots import changes_consumed
from meltano_dagster.load.plan.plan import LoadPlan
from meltano_dagster.load.remedies import worded
from meltano_dagster.load.resume.start import Start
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
    consumption: Consumption | None = None
    reading: SlotReading | None = None
    completion: Completion | None = None

    @property
    def stages(self) -> list[Stage]:
        return [each for each in (self.consumption, self.reading, self.completion) if each]


@contextmanager
def capturing(context: RunContext, start: Start, source: SourceConnection) -> Iterator[Capture]:
    """Have the slot ready for a run. Leaving the block drops its copy."""
    plan, extractor = start.plan, start.plan.pipeline.extractor
    streams = read_from_a_slot(extractor, start.part.streams or ())
    consumption = Consumption(context, plan, start.part, streams) if streams else None
    if not (streams and source.is_known) or source.obstacle:
        if streams and source.is_known:
            context.warn(_unprotected(plan, f"Upgrade it: {source.obstacle}."))
        yield Capture(plan, start.state, streams, consumption)
        return

    with ExitStack() as stack:
        with asking(plan):
            reading = _reading(context, start, source, streams)
            completion = _completion(start, source, reading.catalog_file)
            stack.callback(_drop_copies, context, source, reading.slot)
            copy, remedy = source.ask("copy_slot", reading.slot)
        if copy:
            consumption = None
        else:
            context.warn(_unprotected(plan, remedy))
        settings = {**SAFE_SETTINGS, "replication_slot_name": copy or reading.slot}
        pipeline = replace(plan.pipeline, extractor=replace(extractor, mapping=settings))
        plan, state = replace(plan, pipeline=pipeline), reading.rewound(start.state)
        yield Capture(plan, state, streams, consumption, reading, completion)


def settle_consumption(
    context: RunContext, capture: Capture, account: Account, *, has_lost_rows: bool
) -> None:
    """Note that the changes which were read are in the tables, or else warn that they are not."""
    read, plan = capture.consumption, capture.plan
    is_whole = account.error is None or (read and read.is_confirmed(account))
    if capture.streams and is_whole and not has_lost_rows:
        note_consumed(context, plan, is_consumed=False)
    elif read and read.has_records:
        context.warn(worded(changes_consumed(capture.streams), plan.request, context.workspace))


def advance_slot(context: RunContext, capture: Capture, saved: State) -> None:
    """Move the real slot. The load is whole without that, so a fault here only warns."""
    try:
        if capture.reading and not capture.reading.advance(saved):
            context.warn(_behind(capture.plan))
    except CannotLookError as error:
        message = f"The replication slot was not moved, because {error}."
        hint = "The next run reads the same changes again."
        context.warn(Problem(message, hint, code="slot-not-moved"))


def _reading(
    context: RunContext, start: Start, source: SourceConnection, streams: Sequence[str]
) -> SlotReading:
    """The checks have let only a run that starts anew come to a slot that is missing or lost."""
    slot = slot_name(start.plan.pipeline.extractor)
    status = slot_status(source, slot)
    if status is None or status.is_lost:
        context.inform(f"Creating the replication slot '{slot}'.")
        status = SlotStatus(*source.ask("create_slot", slot, seconds=math.inf))
    positions = positions_in(start.state, streams)
    resumed = {name: at for name, at in positions.items() if at >= status.confirmed}
    if passed := sorted(positions.keys() - resumed.keys()):
        context.inform(f"The slot has moved on without {', '.join(passed)}: copying again.")
    catalog_file = catalog_of(context, start.plan, streams)
    return SlotReading(source, slot, status, catalog_file, streams, resumed)


def _completion(start: Start, source: SourceConnection, catalog_file: str) -> Completion:
    # After the extractor's own maps, a column may hold anything.
    config = start.plan.pipeline.extractor.config()
    is_mapped = config.get("stream_maps") or config.get("flattening_enabled")
    tables = {
        name: replace(table, logged_as_text=()) if is_mapped else table
        for stream, table in logged_tables(source, catalog_file).items()
        for name in start.part.routes.by_id[stream].extracted_as
    }
    return Completion(source, catalog_file, tables)


def _drop_copies(context: RunContext, source: SourceConnection, slot: str) -> None:
    try:
        source.ask("drop_copies", slot, seconds=30, is_cancellable=False)
    except CannotLookError as error:
        message = f"The copy of the slot '{slot}' was not dropped, because {error}."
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
