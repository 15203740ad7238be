"""A run's way through a replication slot.

The slot says what is sent: every transaction that commits after its position. A bookmark says only
that its stream has been copied, and has missed nothing.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from msgspec import Struct

from meltano_dagster.databases.process import CannotLookError
from meltano_dagster.databases.slots import Slot
from meltano_dagster.errors import PluginFailedError
from meltano_dagster.load.capture.log_stages import LogProgress, positions_in, with_positions
from meltano_dagster.load.plan.plan import LoadPlan
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.runtime.launching import private_json
from meltano_dagster.singer.catalog import dump_catalog
from meltano_dagster.singer.state import State


class SlotReading(Struct, frozen=True):
    """Where one run of tap-postgres starts in a slot, and how far the slot may then move."""

    slot: Slot
    catalog_file: str
    progress: LogProgress
    end_of_log: int
    """As the run began."""

    @classmethod
    def starting(
        cls, context: RunContext, plan: LoadPlan, slot: Slot, streams: Sequence[str], state: State
    ) -> tuple[SlotReading, State]:
        """The reading, and the state with which the tap passes on all that the slot sends it."""
        status = slot.status()
        if status is None or status.is_lost:
            context.inform(f"Creating the replication slot '{slot.name}'.")
            status = slot.create()
        positions = positions_in(state, streams)
        stored = {name: at for name, at in positions.items() if at >= status.confirmed}
        if passed := sorted(positions.keys() - stored.keys()):
            context.inform(f"The slot has moved on without {', '.join(passed)}: copying again.")
        catalog_file = catalog_of(context, plan, streams)
        reading = cls(slot, catalog_file, LogProgress(streams, stored), slot.end_of_log())
        # The tap drops a change from before its bookmark, even if that was committed after it.
        starts = {name: status.restart if name in stored else None for name in streams}
        return reading, with_positions(state, starts)

    def advance(self, saved: State) -> bool:
        """Move the slot to where every stream is loaded. False if older changes are left in it."""
        progress, slot = self.progress, self.slot
        kept = positions_in(saved, progress.streams)
        position = min(min(kept.get(s, 0), progress.reached.get(s, 0)) for s in progress.streams)
        is_resumed = len(progress.stored) == len(progress.streams)
        if not is_resumed:
            # The tap has dropped what a transaction wrote before a copy and committed after it.
            position = min(position, self.end_of_log)
        status = slot.status()
        if status and position > status.confirmed:
            # A tap that hears nothing in its idle time jumps to the end of the log.
            if not progress.has_changes and self._has_changes_before(position):
                return False
            slot.advance(position)
        return position >= self.end_of_log or not self._has_changes_before(self.end_of_log)

    def _has_changes_before(self, position: int) -> bool:
        resumed = list(self.progress.stored)
        return bool(resumed) and self.slot.has_changes(position, self.catalog_file, resumed)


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
