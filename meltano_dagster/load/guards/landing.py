"""Whether a load's rows have landed: what the loader was sent, set against the destination."""

from __future__ import annotations

import json
import re
import sqlite3
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from meltano_dagster.databases.inspector import (
    CannotLookError,
    Expectation,
    Inspector,
    Shortfall,
    TableStatus,
    Traits,
)
from meltano_dagster.destinations.pipelinewise import DuckDb
from meltano_dagster.errors import ConfigurationError, MeltanoDagsterError
from meltano_dagster.load.guards.earlier_rows import (
    ACCEPT,
    EarlierRows,
    listed,
)
from meltano_dagster.load.guards.shared_tables import SharedTableGuard, refuse_shared_tables
from meltano_dagster.load.guards.tables import Place, Tables
from meltano_dagster.load.plan.plan import LoadPlan, Part
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.runtime.events import Verification
from meltano_dagster.singer.state import State
from meltano_dagster.storage.ledger import Record, Topic

if TYPE_CHECKING:
    from meltano_dagster.load.transfer.sent_keys import SentKeys, SentStream

# By the loader's name for a stream, an `Expectation` that a saved state rests on, until its check.
UNCHECKED = Topic("unchecked-keys", 1, Record)

ALL_STREAMS = "*"
_UNCHECKED_KEYS = 10_000
# A number, a time, a UUID, a digest or an ID such as `cus_9f2`: no name, address or other prose.
_CODE = re.compile(r"(?=.*\d)[\w:.+-]+|\d{4}-[\d :.+-]+Z?", re.ASCII)


@dataclass(frozen=True)
class LandingResult:
    """What the look after a load found, by stream ID."""

    verifications: Mapping[str, Verification] = field(default_factory=dict)
    lost: frozenset[str] = frozenset()
    """The streams whose bookmarks must go back to where they started."""
    error: MeltanoDagsterError | None = None


class Landing:
    """The check of one part's rows: `before`, then `observe` and `confirmed`, and then `after`.

    A *stream* is the extractor's, and a *name* is one under which the loader gets it.
    """

    def __init__(
        self, context: RunContext, plan: LoadPlan, part: Part, inspector: Inspector
    ) -> None:
        self._context, self._plan, self._part, self._inspector = context, plan, part, inspector
        self._pipeline, self._loader = plan.pipeline, plan.pipeline.pair.loader
        self._ledger = context.workspace.storage.ledger
        self._tables = Tables(context, plan, part, inspector)
        self._earlier = EarlierRows(self._tables)
        # A load that moves no bookmark must not vouch for a destination that it only added to.
        saves = plan.request.options.save_state and plan.request.window is None
        self._saves_under = plan.ledger_key if saves else None
        self._traits: Traits | None = None
        self._keys: SentKeys | None = None
        self._why_not: str | None = None
        """Why no stream can be verified."""
        self._shared_tables = SharedTableGuard(plan.pipeline)
        self._all_rows_before: Mapping[str, int] | None = None
        self._rows_before: dict[str, int | None] = {}
        """For each table of a stream with no key, its rows before any were sent, if counted."""
        self._keyless: dict[str, dict[str, SentStream]] = {}
        """For each such table, the streams that add to it."""
        self._other_names: Mapping[str, str] = {}
        self._has_sent = False
        self._has_noted_places = False
        self._noted_keys: dict[str, int] = {}
        self._started = time.monotonic()
        self._noting_seconds = 0.0

    # Before the load.

    def before(
        self,
        resuming: Collection[str],
        with_children: Callable[[], Collection[str]],
        apart: Callable[[frozenset[str]], frozenset[str]],
    ) -> frozenset[str]:
        """Raise if a stream would resume after rows that the destination does not have.

        `resuming` has the streams that will not be read in full, or `ALL_STREAMS`. `with_children`
        adds those that resume from a parent's bookmark, which takes time to find out. The result
        has those that must be read in full after all, of which `apart` says that they can be.
        """
        earlier, request = self._earlier, self._plan.request
        known = self._part.by_id if self._part.streams is not None else self._tables.places
        chosen = dict.fromkeys([*(known if ALL_STREAMS in resuming else ()), *sorted(resuming)])
        chosen.pop(ALL_STREAMS, None)
        again: frozenset[str] = frozenset()
        with self._inspector.visit():
            try:
                self._traits = self._inspector.traits()
                if (selection := self._plan.selection) and not self._family_is_known:
                    tables = self._inspector.tables
                    refuse_shared_tables(
                        self._pipeline, selection.streams, self._part.streams, tables
                    )
                if self._traits.is_exclusive:
                    self._all_rows_before = self._inspector.count_all()
            except CannotLookError as error:
                self._why_not = None if self._traits else str(error)
            if chosen and not request.options.accept_destination:
                again = earlier.require(chosen, with_children, apart)
                self._refuse_unchecked_losses()
            key = request.state_key
            if key and self._plan.ledger_key and self._saves_under != key.id:
                earlier.note_emptied_tables(key.id)
        return again

    def _refuse_unchecked_losses(self) -> None:
        """Make the check that a killed run never reached, for the states that it saved."""
        if self._loader.annotations.emptied_tables or not self._traits:
            return
        unchecked, lost = self._ledger.entries(UNCHECKED, self._plan.ledger_key), {}
        for stream in self._earlier.resuming:
            for name in filter(unchecked.__contains__, self._tables.possible_names(stream)):
                expectation = Expectation(**unchecked[name])
                with suppress(CannotLookError):
                    if losses := _losses(self._inspector.check(expectation), expectation):
                        lost[stream] = losses
        if lost:
            raise ConfigurationError(
                f"The last run ended before its check, and the {self._loader} had confirmed rows "
                f"that are not at the destination:{listed(lost)}",
                f"{self._earlier.resync_hint(lost)}\nIf they were deleted on purpose, {ACCEPT}",
            )

    # During the load.

    def observe(self, block: bytes) -> None:
        """See a block of messages before the loader does."""
        self._has_sent = True
        if self._traits is None or self._why_not:
            return
        try:
            if self._keys is None:
                from meltano_dagster.load.transfer.sent_keys import SentKeys  # Slow to import.

                maps = self._pipeline.destination.config.get("stream_maps")
                self._keys = SentKeys(
                    self._context.guard.private_directory() / "keys.db",
                    maps if self._traits.follows_maps else None,
                    self._on_schema,
                    self._on_records,
                    replication_keys=self._replication_keys(),
                )
            self._keys.observe(block)
        except sqlite3.Error as error:
            self._why_not = f"its keys could not be kept in the temporary folder: {error}"

    def _replication_keys(self) -> dict[str, str | None] | None:
        """The catalog's replication keys by name, or None if streams may share a table."""
        pipeline = self._pipeline
        if pipeline.pair.extractor.annotations.shared_tables or pipeline.destination.has_one_table:
            return None
        return {
            name: stream.replication_key
            for stream in self._part.by_id.values()
            for name in self._tables.possible_names(stream.id)
        }

    def _on_schema(self, sent: SentStream) -> None:
        with suppress(CannotLookError):
            self._shared_tables.add(self._inspector.tables(sent.name))

    def _on_records(self, sent: SentStream) -> None:
        """Count the tables of a stream with no key, before the first row goes into them."""
        if not sent.may_have_no_key:
            return
        tables = self._stored_in(sent.name)
        for table in tables:
            self._keyless.setdefault(table, {})[sent.name] = sent
        if uncounted := [table for table in tables if table not in self._rows_before]:
            counts = self._all_rows_before
            if not (self._traits and self._traits.is_exclusive):
                with self._inspector.visit(), suppress(CannotLookError):
                    counts = self._inspector.count(sent.name)
            for table in uncounted:
                self._rows_before[table] = None if counts is None else counts.get(table.lower(), 0)

    def confirmed(self, state: State) -> None:
        """Note what a state rests on before it is saved, in case the run is killed."""
        if not self._has_noted_places:
            self._has_noted_places = True
            self._tables.remember(
                self._saves_under,
                {stream: self._place(stream, None) for stream in self._part.by_id},
            )
        if self._keys is None or self._why_not:
            return
        self._keys.states.confirm(state)
        started, vouched_for = time.monotonic(), self._keys.states.vouched_for
        # A loader that confirms each row must not be held up by this.
        if self._saves_under is None or self._noting_seconds > 1 + (started - self._started) / 20:
            return
        # Whole records are not stored, as the loader's own maps have yet to mask them.
        streams = [each for each in self._keys.streams.values() if each.rows and not each.schema]
        size = max(_UNCHECKED_KEYS // max(len(streams), 1), 2)
        notes = {}
        for each in streams:
            if self._noted_keys.get(each.name, 0) < (position := vouched_for(each.name)):
                self._noted_keys[each.name] = position
                notes[each.name] = vars(_without_prose(self._expectation(each, position, size)))
        self._ledger.update_entries(UNCHECKED, self._saves_under, notes)
        self._noting_seconds += time.monotonic() - started

    # After the load.

    def after(
        self, streams: Iterable[str], sent_as: Mapping[str, str], *, completed: bool
    ) -> LandingResult:
        """Look for what was sent of these streams or, unless it `completed`, what was confirmed.

        `sent_as` has the other name of each stream whose messages did not carry its ID.
        """
        self._other_names = sent_as
        try:
            with self._inspector.visit():
                return self._after(list(streams), completed)
        finally:
            if self._keys:
                self._keys.close()

    def _after(self, streams: list[str], completed: bool) -> LandingResult:
        # Only the tables that this load has left alone are still as they were found before it.
        for name in list(filter(self._has_touched, self._tables.found)):
            del self._tables.found[name]
        expected = {name for stream in streams for name in self._names(stream)}
        streams += [name for name in self._sent if name not in expected and name not in streams]
        verifications, lost, places, checked = {}, {}, {}, []
        for stream in streams:
            names, tables, reason = self._names(stream), None, self._earlier.unseen.get(stream)
            try:
                if losses := self._check(names, completed):
                    reason = lost[stream] = losses
                elif not (completed or self._is_confirmed(names)):
                    reason = reason or "the load failed before the loader had confirmed it"
                checked.append(stream)
            except CannotLookError as error:
                reason = str(error)
            try:
                was_sent = any(self._sent[name].rows for name in names if name in self._sent)
                tables = self._tables.look(names, counts=was_sent)
            except CannotLookError as error:
                reason = reason or str(error)
            verifications[stream] = self._verification(stream, tables, self._why_not or reason)
            places[stream] = self._place(stream, tables)
        if completed or self._has_sent:
            self._tables.remember(self._saves_under, places)
            checked = streams if completed else checked if self._keys and not self._why_not else []
            names = [name for stream in checked for name in self._names(stream)]
            names += [name for stream in checked for name in self._tables.possible_names(stream)]
            self._ledger.update_entries(UNCHECKED, self._saves_under, dict.fromkeys(names))
        return LandingResult(verifications, frozenset(lost), self._lost(lost) if lost else None)

    def _is_confirmed(self, names: Iterable[str]) -> bool:
        if (keys := self._keys) is None:
            return False
        sent = [keys.streams[name] for name in names if name in keys.streams]
        return bool(sent) and all(s.ends_at <= keys.states.vouched_for(s.name) for s in sent)

    def _has_touched(self, name: str) -> bool:
        sent = self._sent.get(name)
        if sent is None:
            return self._why_not is not None
        is_replaced = sent.is_versioned or self._pipeline.destination.overwrites
        is_created = not all(each.exists for each in self._tables.found[name])
        return bool(sent.rows or sent.is_batched or is_replaced or is_created)

    def _check(self, names: Iterable[str], completed: bool) -> str | None:
        """Say what is missing, if anything is."""
        if self._keys is None or self._why_not:
            return None
        losses: list[str | None] = []
        doubt = None
        for sent in (self._sent[name] for name in names if name in self._sent):
            if sent.is_batched:
                doubt = CannotLookError("it was sent as batch files")
            elif sent.has_changed_key:
                doubt = CannotLookError("its key changed, so its first records were not looked up")
            before = None if completed else self._keys.states.vouched_for(sent.name)
            expectation = self._expectation(sent, before, None)
            try:
                if expectation.rows or expectation.records:
                    losses.append(_losses(self._inspector.check(expectation), expectation))
            except CannotLookError as error:
                doubt = error
        if doubt and not any(losses):
            raise doubt
        return "; ".join(filter(None, losses)) or None

    def _expectation(self, sent: SentStream, before: int | None, size: int | None) -> Expectation:
        assert self._keys
        expectation = self._keys.expectation(sent, before=before, size=size)
        return replace(expectation, rows_before=self._other_rows(sent, is_complete=before is None))

    def _other_rows(self, sent: SentStream, *, is_complete: bool) -> dict[str, int] | None:
        """The rows that each table of a stream with no key must hold beside the stream's own."""
        rows = {}
        for table in self._stored_in(sent.name) if sent.may_have_no_key else ():
            streams = self._keyless.get(table, {}).values()
            if any(map(self._may_replace_table, streams)):
                continue
            if (counted := self._rows_before.get(table)) is None:
                return None
            # Or another stream's rows would make up for those that this one lost.
            others = (each for each in streams if each is not sent and not each.schema)
            added = sum(each.rows - each.deletions for each in others)
            rows[table.lower()] = counted + (added if is_complete else 0)
        return rows

    def _may_replace_table(self, sent: SentStream) -> bool:
        assert self._traits
        is_replaced = sent.is_versioned and self._traits.deletes_old_versions
        return is_replaced or self._pipeline.destination.family.overwrites(sent.name)

    def _verification(
        self, stream: str, tables: Sequence[TableStatus] | None, reason: str | None
    ) -> Verification:
        if not tables:
            named = self._tables.configured(stream) if self._family_is_known else []
            return Verification(reason is None, reason, named[0] if named else None)
        first = tables[0]
        return Verification(reason is None, reason, first.table, first.row_count, first.is_estimate)

    # What is remembered.

    def _place(self, stream: str, tables: Sequence[TableStatus] | None) -> Place | None:
        """Where a stream now is, given how its tables were found. None if there is no telling."""
        earlier = self._tables.places.get(stream)
        resumes = stream in self._earlier.resuming
        filled = earlier.filled if earlier and resumes else None
        sent = [self._sent[name] for name in self._names(stream) if name in self._sent]
        if tables is not None:
            found = [each.output for each in tables if each.has_rows]
            # A table that has lost its rows to anything but this load must still stop the next.
            deletes = any(each.deletions or each.is_versioned for each in sent)
            if not resumes or deletes or self._pipeline.destination.overwrites:
                filled = found
            elif any(each.exists or each.is_certain for each in tables):
                filled = sorted({*found, *(filled or ())})
        elif filled == [] and (self._why_not or any(each.rows for each in sent)):
            filled = None
        address = self._tables.address
        if address is None and filled is None and earlier is None:
            return None
        counted = (each for each in tables or () if not each.is_estimate)
        rows = {each.output: each.row_count for each in counted if each.row_count}
        if earlier and resumes and not any(each.rows or each.is_versioned for each in sent):
            rows = {**earlier.rows, **rows}
        # It stands only where the look before this load failed, and so could not settle it.
        was_emptied = bool(
            earlier and earlier.was_emptied and resumes and stream in self._earlier.unseen
        )
        return Place(
            address,
            self._tables.configured(stream),
            self._sent_as(stream),
            filled,
            rows,
            was_emptied,
        )

    # Streams, names and tables.

    @property
    def _sent(self) -> Mapping[str, SentStream]:
        return self._keys.streams if self._keys else {}

    @property
    def _family_is_known(self) -> bool:
        return self._pipeline.destination.family.is_known

    def _sent_as(self, stream: str) -> str:
        if stream in self._other_names:
            return self._other_names[stream]
        place = self._tables.places.get(stream)
        is_by_id = any(name in self._sent for name in self._pipeline.loaded_as(stream))
        return place.sent_as if place and not is_by_id else stream

    def _names(self, stream: str) -> list[str]:
        names = self._pipeline.loaded_as(self._sent_as(stream))
        is_made_up = stream not in self._part.by_id and not any(
            name in self._sent for name in names
        )
        return [stream] if is_made_up and stream in self._sent else names

    def _stored_in(self, name: str) -> list[str]:
        try:
            return list(self._inspector.tables(name).values())
        except CannotLookError:
            return [name]  # Nor can it be counted.

    def _lost(self, lost: Mapping[str, str]) -> MeltanoDagsterError:
        advice = "Look in its output for rows that it skipped, and at the versions in its pip_url."
        if isinstance(self._pipeline.destination.family, DuckDb):
            advice = (
                "target-duckdb 0.8 may take the first row of a batch for a header: from duckdb 1.3 "
                "on, or if all columns are text. Have `duckdb==1.2.2` in its pip_url, and set "
                "`add_metadata_columns: true`."
            )
        if self._loader.annotations.emptied_tables:
            advice += " If its tables are emptied during a load, annotate it `look_seconds: 0`."
        again = " The next run reads these streams again from where this one started."
        return MeltanoDagsterError(
            f"The {self._loader} did not store all the rows that it was sent:{listed(lost)}",
            advice + (again if self._plan.request.state_key else ""),
            self._loader.location,
        )


def _without_prose(expectation: Expectation) -> Expectation:
    """The expectation without the keys that may be names or addresses, and so are not stored."""
    decode = json.JSONDecoder(parse_int=str, parse_float=str).decode
    records = [
        record
        for record in expectation.records
        if all(
            value is None or (isinstance(value, str) and _CODE.fullmatch(value))
            for value in decode(record).values()
        )
    ]
    is_sample = expectation.is_sample or len(records) < len(expectation.records)
    return replace(expectation, records=records, is_sample=is_sample)


def _losses(shortfalls: Iterable[Shortfall], expectation: Expectation) -> str | None:
    losses = []
    sample = f", in a sample of the {expectation.rows:,} rows sent" if expectation.is_sample else ""
    for each in shortfalls:
        if each.missing:
            counts = f"{each.missing:,} of {each.checked:,} {'keys' if each.by_key else 'rows'}"
            text = f"{counts} {'is' if each.missing == 1 else 'are'} missing from {each.table}"
            text += sample if each.by_key else ""
            coarse = "as its key's column is too coarse to tell them from others"
            losses.append(f"{text} ({each.merged:,} {coarse})" if each.merged else text)
        if each.outdated:
            losses.append(
                f"{each.outdated:,} of {each.checked:,} rows in {each.table} "
                f"{'has' if each.outdated == 1 else 'have'} an older "
                f"`{expectation.replication_key}` than was sent{sample}"
            )
    return "; ".join(losses) or None
