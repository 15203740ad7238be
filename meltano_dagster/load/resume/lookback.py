"""The lookback of a load: how far each stream goes back, and what is noted for the next load."""

from __future__ import annotations

import datetime as dt
from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from meltano_dagster.errors import Problem
from meltano_dagster.load.plan.lineage import tables_of_a_database
from meltano_dagster.load.plan.plan import LoadPlan, Part
from meltano_dagster.load.resume.newest_rows import NewestRows
from meltano_dagster.load.resume.start import Start
from meltano_dagster.load.stored.memory import Reading, remember
from meltano_dagster.refusals import listed
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.singer.catalog import Stream
from meltano_dagster.singer.lookback import Horizon, Rewind, parse_time, times_in
from meltano_dagster.singer.state import State, bookmark_of
from meltano_dagster.storage.ledger import Ledger
from meltano_dagster.storage.runs import Run, RunState

DEFAULT_MARGIN = dt.timedelta(minutes=15)


class Lookback(Struct, frozen=True):
    """One part's state as it is set back, and the stage that watches the rows which follow."""

    rewind: Rewind
    newest: NewestRows
    readings: Mapping[str, Reading]
    """Those of the earlier runs."""
    started_at: dt.datetime

    @property
    def read_again(self) -> list[str]:
        """The streams that were sent nothing but rows which the last run had loaded."""
        return [
            id_
            for id_, sums in self.newest.sums.items()
            if sums.total and id_ in self.readings and sums.total == self.readings[id_].repeated
        ]


def lookback_of(start: Start, state: State) -> Lookback:
    part, now = start.part, dt.datetime.now(dt.timezone.utc)
    readings, margins = start.resumption.memory.readings, _margins(start.plan, part)
    horizons = {}
    for id_, margin in margins.items():
        stream = part.routes.by_id[id_].stream
        written = _latest_time(state, stream)
        reading = readings.get(id_) or _assumed_reading(start.resumption.runs)
        if written and reading:
            time = _read_at(reading, written, now) - margin
            horizons[id_] = Horizon(time, stream.replication_key)
    next_horizons = {id_: now - margin for id_, margin in margins.items()}
    newest = NewestRows(part.routes, part.resumed, next_horizons)
    return Lookback(Rewind(start.policy.layout, state, horizons), newest, readings, now)


def remember_readings(ledger: Ledger, start: Start, lookback: Lookback, stored: State) -> None:
    """After a success, remember when each stream was read."""
    readings = {}
    for route in start.part.routes:
        written, sums = _latest_time(stored, route.stream), lookback.newest.sums.get(route.id)
        reading = Reading(lookback.started_at, written, sums.repeated if sums else 0)
        if (written or sums) and not _is_idle(lookback, route.id, reading):
            readings[route.id] = reading

    if readings and start.plan.moves_bookmarks:
        state_id = start.plan.state_id
        remember(ledger, state_id, lambda now: replace(now, readings=now.readings | readings))


def warn_of_nulls(context: RunContext, lookback: Lookback) -> None:
    nulls = {
        id_: f"{sums.nulls:,} with no {sums.replication_key}"
        for id_, sums in lookback.newest.sums.items()
        if sums.nulls and not sums.is_resumed
    }
    if nulls:
        message = (
            "These streams have rows whose replication key is null. A run that resumes "
            f"loads no such row, new or changed:{listed(nulls)}"
        )
        hint = "Fill that column at the source, or replicate by another key or in full."
        context.warn(Problem(message, hint, code="null-replication-key"))


def _is_idle(lookback: Lookback, stream: str, reading: Reading) -> bool:
    """Whether the earlier reading does as well, as for a quiet table. That saves a write."""
    before, horizon = lookback.readings.get(stream), lookback.rewind.horizons.get(stream)
    if before is None or replace(before, started_at=reading.started_at) != reading:
        return False
    bookmark = parse_time(reading.bookmark or "")
    return not (horizon and bookmark) or bookmark <= horizon.time


def _assumed_reading(runs: Sequence[Run]) -> Reading | None:
    """For a stream whose reading is not remembered, the earliest of the state ID's latest runs.

    A later one need not have read it, as a subset or a repair does not.
    """
    ended = [run for run in runs if run.state is not RunState.RUNNING]
    return Reading(ended[-1].started_at) if ended else None


def _margins(plan: LoadPlan, part: Part) -> dict[str, dt.timedelta]:
    """The lookback of each stream that has one. By default that needs a loader which merges."""
    extractor, destination = plan.pipeline.extractor, plan.pipeline.destination
    if not plan.selection or extractor.settings["_state"]:  # A state in a file is meant as it is.
        return {}
    merges = destination.family.is_known and not (destination.appends or destination.overwrites)
    tables = tables_of_a_database(plan.selection) if merges else set()
    margins = {}
    for route in part.routes:
        stream = route.stream
        margin = extractor.plugin.annotations.for_stream(stream.id).lookback
        if margin is None and stream.id in tables and route.has_key:
            margin = DEFAULT_MARGIN
        if margin is not None and stream.replication_method not in ("FULL_TABLE", "LOG_BASED"):
            margins[stream.id] = margin
    return margins


def _latest_time(state: State, stream: Stream) -> str | None:
    bookmark = bookmark_of(state, stream.id, stream.name)
    return max(times_in(bookmark, stream.replication_key).values(), default=None)


def _read_at(reading: Reading, written: str, now: dt.datetime) -> dt.datetime:
    """When a stream was last read, or earlier.

    Meltano, or a run that failed, may have moved its bookmark since. That ran no earlier than the
    rows which it read.
    """
    bookmark = parse_time(written)
    if bookmark and written != reading.bookmark and reading.started_at < bookmark <= now:
        return bookmark
    return reading.started_at
