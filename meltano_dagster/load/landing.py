"""Whether a load's rows have landed: the looks at the destination before and after it."""

from __future__ import annotations

import json
import re
import shlex
import sqlite3
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

from meltano_dagster.destinations.inspector import (
    CannotLookError,
    Expectation,
    Finding,
    Inspector,
    Sighting,
    Traits,
)
from meltano_dagster.destinations.pipelinewise import DuckDb
from meltano_dagster.errors import ConfigurationError, MeltanoDagsterError, Problem
from meltano_dagster.load.plan import LoadPlan, Part
from meltano_dagster.load.request import StateKey
from meltano_dagster.load.shared_tables import TableClaims, refuse_shared_tables
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.runtime.events import Verification
from meltano_dagster.singer.state import State
from meltano_dagster.storage.ledger import Record, Topic

if TYPE_CHECKING:
    from meltano_dagster.load.sent_keys import SentKeys, SentStream

# By stream ID, a `Place`.
_PLACES = Topic("destinations", 1)
# By the loader's name for a stream, an `Expectation` that a saved state rests on, until its check.
_UNCHECKED = Topic("unchecked-keys", 1)

ALL_STREAMS = "*"
_UNCHECKED_KEYS = 10_000
_MOST_LISTED = 20
_ACCEPT = "run once with --accept-destination, or `accept_destination: true` in the launchpad."


@dataclass(frozen=True)
class Place:
    """Where a stream was last loaded."""

    address: str | None
    tables: list[str]
    """As the loader's settings name them, so that a move shows without a look."""
    sent_as: str
    """The name that the extractor's messages give it, which is usually its ID."""
    filled: list[str] | None = None
    """The outputs whose tables had rows, or None if they have never been seen."""
    rows: Mapping[str, int] = field(default_factory=dict)
    """By output, where they were counted. After a move, these tell a table from an old copy."""
    was_emptied: bool = False
    """Whether a load that leaves the bookmarks alone has found its rows gone, and added some."""


@dataclass(frozen=True)
class Outcome:
    """What the look after a load found, by stream ID."""

    verifications: Mapping[str, Verification] = field(default_factory=dict)
    lost: frozenset[str] = frozenset()
    """The streams whose bookmarks must go back to where they started."""
    error: MeltanoDagsterError | None = None


class Landing:
    """Watches one part of a load: `before`, then `observe` and `confirmed`, and then `after`.

    A *stream* is the extractor's, and a *name* is one under which the loader gets it.
    """

    def __init__(
        self, context: RunContext, plan: LoadPlan, part: Part, inspector: Inspector
    ) -> None:
        self._context = context
        self._plan = plan
        self._part = part
        self._pipeline = plan.pipeline
        self._loader = plan.pipeline.pair.loader
        self._inspector = inspector
        self._catalog = {stream.id: stream for stream in part.streams or ()}
        self._is_accepted = plan.request.options.accept_destination
        # A load that moves no bookmark must not vouch for a destination that it only added to.
        saves = plan.request.options.save_state and not plan.request.window
        self._saves_under = plan.ledger_key if saves else None
        self._resuming: list[str] = []
        self._traits: Traits | None = None
        self._keys: SentKeys | None = None
        self._why_not: str | None = None
        """Why no stream can be verified."""
        self._claims = TableClaims(plan.pipeline)
        self._claimed: set[str] = set()
        self._sightings: dict[str, list[Sighting]] = {}
        self._rows_before: dict[str, Mapping[str, int] | None] = {}
        self._all_rows_before: Mapping[str, int] | None = None
        self._other_names: Mapping[str, str] = {}
        self._has_sent = False
        self._has_noted_places = False
        self._noted_keys: dict[str, int] = {}
        self._started = time.monotonic()
        self._noting_seconds = 0.0
        self._unseen_before: dict[str, str] = {}

    # Before the load.

    def before(
        self, resuming: Collection[str], with_children: Callable[[], Collection[str]] = frozenset
    ) -> None:
        """Raise if a stream would resume after rows that the destination does not have.

        `resuming` has the streams that will not be read in full, or `ALL_STREAMS`. `with_children`
        adds those that resume from a parent's bookmark, which takes time to find out.
        """
        known = [*self._catalog] if self._part.streams is not None else [*self._places]
        chosen = [*(known if ALL_STREAMS in resuming else ()), *sorted(resuming)]
        self._resuming = [stream for stream in dict.fromkeys(chosen) if stream != ALL_STREAMS]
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
            if self._resuming and not self._is_accepted:
                others = self._catalog.keys() - self._resuming
                if any(self._may_lack_rows(stream) for stream in others):
                    self._resuming += sorted(others.intersection(with_children()))
                self._refuse_gaps()
                self._refuse_unchecked_losses()
            self._note_emptied_tables()

    def _note_emptied_tables(self) -> None:
        """A backfill would otherwise hide from the next ordinary run that a table was dropped."""
        key = self._plan.request.state_key
        if key is None or self._plan.ledger_key is None or self._saves_under == key.id:
            return
        places = {stream: Place(**place) for stream, place in self._read(_PLACES, key.id).items()}
        emptied = {
            stream: vars(replace(place, was_emptied=True))
            for stream, place in places.items()
            if (stream in self._catalog or self._part.streams is None)
            and not self._has_moved(stream, place)
            and self._is_emptied(stream, place)
        }
        self._update(_PLACES, key.id, emptied)

    def _may_lack_rows(self, stream: str) -> bool:
        if (place := self._places.get(stream)) is None:
            return False
        return (
            place.was_emptied or self._has_moved(stream, place) or self._is_emptied(stream, place)
        )

    def _is_emptied(self, stream: str, place: Place) -> bool:
        if not place.filled:
            return False
        try:
            sightings = self._look(self._names(stream), counts=self._context.reports_assets)
        except CannotLookError:
            return False
        return self._lacking(sightings, place, has_moved=False) is not None

    def _refuse_gaps(self) -> None:
        gone: dict[str, str] = {}
        unknown: dict[str, str] = {}
        unseen: dict[str, str] = {}
        for stream in self._resuming:
            place = self._places.get(stream)
            has_moved = place is not None and self._has_moved(stream, place)
            may_be_short = place is not None and (has_moved or place.was_emptied)
            names = self._names(stream) if place else self._possible_names(stream)
            try:
                sightings = self._look(names, counts=may_be_short or self._context.reports_assets)
            except CannotLookError as error:
                self._unseen_before[stream] = str(error)
                if has_moved:
                    unseen[stream] = str(error)
                continue
            if lacking := self._lacking(sightings, place, has_moved):
                state = "is empty" if lacking.exists else "does not exist"
                is_sure = place is not None and (has_moved or place.filled)
                (gone if is_sure else unknown)[stream] = f"{lacking.table} {state}"
            elif place and may_be_short and (fewer := self._fewer_rows(sightings, place)):
                gone[stream] = fewer
        if gone:
            raise self._gone(gone)
        if unseen:
            raise self._moved_unseen(unseen)
        if unknown:
            self._context.warn(
                Problem(
                    "These streams resume from a bookmark, but have no table. Any rows from before "
                    f"it are not loaded again:{_listed(unknown)}",
                    self._resync_hint(unknown),
                )
            )

    def _lacking(
        self, sightings: Sequence[Sighting], place: Place | None, has_moved: bool
    ) -> Sighting | None:
        """A table without the rows that the stream has loaded so far, or may have."""
        filled = place.filled if place else None
        is_emptied = self._loader.annotations.emptied_tables
        if filled == [] or (is_emptied and not has_moved):
            return None
        needs_rows = not is_emptied and (filled or has_moved)
        lacking = [each for each in sightings if not (each.has_rows if needs_rows else each.exists)]
        if any(each.output in (filled or ()) for each in sightings):
            return next((each for each in lacking if each.output in (filled or ())), None)
        return lacking[0] if lacking and len(lacking) == len(sightings) else None

    def _fewer_rows(self, sightings: Sequence[Sighting], place: Place) -> str | None:
        for each in () if self._loader.annotations.emptied_tables else sightings:
            had = place.rows.get(each.output, 0)
            if place.was_emptied and not had and each.output in (place.filled or ()):
                return f"{each.table} has been emptied since"
            if each.row_count is not None and not each.is_estimate and each.row_count < had:
                return f"{each.table} has {each.row_count:,} of the {had:,} rows"
        return None

    def _refuse_unchecked_losses(self) -> None:
        """A run that was killed has saved the states that the loader confirmed, with no check."""
        if self._loader.annotations.emptied_tables or not self._traits:
            return
        unchecked, lost = self._read(_UNCHECKED, self._plan.ledger_key), {}
        for stream in self._resuming:
            for name in filter(unchecked.__contains__, self._possible_names(stream)):
                expectation = Expectation(**unchecked[name])
                with suppress(CannotLookError):
                    if losses := _losses(self._inspector.check(expectation), expectation):
                        lost[stream] = losses
        if lost:
            raise ConfigurationError(
                f"The last run ended before its check, and the {self._loader} had confirmed rows "
                f"that are not at the destination:{_listed(lost)}",
                f"{self._resync_hint(lost)}\nIf they were deleted on purpose, {_ACCEPT}",
            )

    # During the load.

    def observe(self, block: bytes) -> None:
        """See a block of messages before the loader does."""
        self._has_sent = True
        if self._traits is None or self._why_not:
            return
        try:
            if self._keys is None:
                from meltano_dagster.load.sent_keys import SentKeys  # Slow to import.

                maps = self._pipeline.destination.config.get("stream_maps")
                self._keys = SentKeys(
                    self._context.guard.private_directory() / "keys.db",
                    maps if self._traits.follows_maps else None,
                    self._on_schema,
                )
            self._keys.observe(block)
        except sqlite3.Error as error:
            self._why_not = f"its keys could not be kept in the temporary folder: {error}"

    def _on_schema(self, stream: SentStream) -> None:
        name = stream.name
        if name not in self._claimed:
            self._claimed.add(name)
            with suppress(CannotLookError):
                self._claims.claim(self._inspector.tables(name))
        if not stream.may_have_no_key or name in self._rows_before:
            return
        self._rows_before[name] = self._all_rows_before
        if not (self._traits and self._traits.is_exclusive):
            with self._inspector.visit(), suppress(CannotLookError):
                self._rows_before[name] = self._inspector.count(name)

    def confirmed(self, state: State) -> None:
        """Note what a state rests on before it is saved, in case the run is killed."""
        if not self._has_noted_places:
            self._has_noted_places = True
            self._remember({stream: self._place(stream, None) for stream in self._catalog})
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
                notes[each.name] = vars(self._expectation(each, position, size))
        self._update(_UNCHECKED, self._saves_under, notes)
        self._noting_seconds += time.monotonic() - started

    # After the load.

    def after(
        self, streams: Iterable[str], sent_as: Mapping[str, str], *, completed: bool
    ) -> Outcome:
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

    def _after(self, streams: list[str], completed: bool) -> Outcome:
        # Only the tables that this load has left alone are still as they were found before it.
        self._sightings = {n: s for n, s in self._sightings.items() if not self._has_touched(n)}
        claimed = {name for stream in streams for name in self._names(stream)}
        streams += [name for name in self._sent if name not in claimed and name not in streams]
        verifications, lost, places, checked = {}, {}, {}, []
        for stream in streams:
            names, sightings, reason = self._names(stream), None, self._unseen_before.get(stream)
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
                sightings = self._look(names, counts=was_sent or self._context.reports_assets)
            except CannotLookError as error:
                reason = reason or str(error)
            verifications[stream] = self._verification(stream, sightings, self._why_not or reason)
            places[stream] = self._place(stream, sightings)
        if completed or self._has_sent:
            self._remember(places)
            checked = streams if completed else checked if self._keys and not self._why_not else []
            names = [name for stream in checked for name in self._possible_names(stream)]
            self._update(_UNCHECKED, self._saves_under, dict.fromkeys(names))
        return Outcome(verifications, frozenset(lost), self._lost(lost) if lost else None)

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
        is_created = not all(each.exists for each in self._sightings[name])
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
        rows_before = self._rows_before.get(sent.name)
        if sent.is_versioned or self._pipeline.destination.family.overwrites(sent.name):
            rows_before = {}  # The loader may have deleted all that was there.
        elif rows_before:
            with suppress(CannotLookError):
                tables = [table.lower() for table in self._inspector.tables(sent.name).values()]
                rows_before = {table: rows_before.get(table, 0) for table in tables}
        expectation = self._keys.expectation(sent, before=before, size=size)
        return replace(expectation, rows_before=rows_before)

    def _verification(
        self, stream: str, sightings: Sequence[Sighting] | None, reason: str | None
    ) -> Verification:
        if not sightings:
            tables = self._pipeline.tables(stream) if self._family_is_known else []
            return Verification(reason is None, reason, str(tables[0]) if tables else None)
        first = sightings[0]
        return Verification(reason is None, reason, first.table, first.row_count, first.is_estimate)

    # What is remembered.

    @cached_property
    def _places(self) -> dict[str, Place]:
        """A one-off load that has no record of its own yet starts from its state ID's."""
        key = self._plan.request.state_key
        usual = self._read(_PLACES, key.id) if key and self._plan.one_off else {}
        places = {**usual, **self._read(_PLACES, self._plan.ledger_key)}
        return {stream: Place(**place) for stream, place in places.items()}

    def _place(self, stream: str, sightings: Sequence[Sighting] | None) -> Place | None:
        """Where a stream now is, given how its tables were found. None if there is no telling."""
        earlier = self._places.get(stream)
        resumes = stream in self._resuming and not self._is_accepted
        filled = earlier.filled if earlier and resumes else None
        sent = [self._sent[name] for name in self._names(stream) if name in self._sent]
        if sightings is not None:
            found = [each.output for each in sightings if each.has_rows]
            # A table that has lost its rows to anything but this load must still stop the next.
            deletes = any(each.deletions or each.is_versioned for each in sent)
            if not resumes or deletes or self._pipeline.destination.overwrites:
                filled = found
            elif found:
                filled = sorted({*found, *(filled or ())})
        elif filled == [] and (self._why_not or any(each.rows for each in sent)):
            filled = None
        address = self._address
        if address is None and filled is None and earlier is None:
            return None
        counted = (each for each in sightings or () if not each.is_estimate)
        rows = {each.output: each.row_count for each in counted if each.row_count}
        if earlier and resumes and not any(each.rows or each.is_versioned for each in sent):
            rows = {**earlier.rows, **rows}
        # It stands only where the look before this load failed, and so could not settle it.
        was_emptied = bool(
            earlier and earlier.was_emptied and resumes and stream in self._unseen_before
        )
        return Place(
            address, self._tables(stream), self._sent_as(stream), filled, rows, was_emptied
        )

    def _has_moved(self, stream: str, place: Place) -> bool:
        """A mapping's new copy of a stream has not moved what was there."""
        address, tables = self._address, self._tables(stream)
        is_renamed = bool(tables and place.tables) and not set(tables) & set(place.tables)
        return None not in (address, place.address) and (address != place.address or is_renamed)

    def _remember(self, places: Mapping[str, Place | None]) -> None:
        entries = {stream: vars(place) for stream, place in places.items() if place}
        self._update(_PLACES, self._saves_under, entries)

    def _read(self, topic: Topic, key: str | None) -> Record:
        return (self._context.workspace.storage.ledger.read(topic, key) if key else None) or {}

    def _update(self, topic: Topic, key: str | None, entries: Mapping[str, Record | None]) -> None:
        """Other entries stay: they are of streams that a partial run, or a shard, leaves out."""

        def change(record: Record | None) -> Record | None:
            merged = {**(record or {}), **entries}
            return {name: entry for name, entry in merged.items() if entry is not None} or None

        if key and entries:
            stored = self._read(topic, key) or None
            if change(stored) != stored:  # Most runs change nothing, and so need take no lock.
                self._context.workspace.storage.ledger.update(topic, key, change)

    # Streams, names and tables.

    @property
    def _sent(self) -> Mapping[str, SentStream]:
        return self._keys.streams if self._keys else {}

    @cached_property
    def _address(self) -> str | None:
        """A folder of files is no warehouse: it may well be a new one each day."""
        destination = self._pipeline.destination
        return None if destination.writes_files else destination.address

    @property
    def _family_is_known(self) -> bool:
        return self._pipeline.destination.family.is_known

    def _sent_as(self, stream: str) -> str:
        if stream in self._other_names:
            return self._other_names[stream]
        place = self._places.get(stream)
        is_by_id = any(name in self._sent for name in self._pipeline.loaded_as(stream))
        return place.sent_as if place and not is_by_id else stream

    def _names(self, stream: str) -> list[str]:
        names = self._pipeline.loaded_as(self._sent_as(stream))
        is_made_up = stream not in self._catalog and not any(name in self._sent for name in names)
        return [stream] if is_made_up and stream in self._sent else names

    def _possible_names(self, stream: str) -> list[str]:
        other = self._catalog[stream].name if stream in self._catalog else stream
        by_name = [] if other in self._catalog else self._pipeline.loaded_as(other)
        return list(dict.fromkeys([*self._names(stream), *by_name]))

    def _tables(self, stream: str) -> list[str]:
        return [str(table) for table in self._pipeline.tables(stream)]

    def _look(self, names: Iterable[str], *, counts: bool) -> list[Sighting]:
        sightings = []
        for name in names:
            if name not in self._sightings:
                self._sightings[name] = self._inspector.look(name, counts=counts)
            sightings += self._sightings[name]
        return sightings

    # What the user is told.

    def _gone(self, gone: Mapping[str, str]) -> ConfigurationError:
        first = next(iter(gone))
        if self._has_moved(first, self._places[first]):
            cause = (
                f"{self._move(first)} These streams would resume there without their earlier rows"
            )
            other = f"If the change was a slip, undo it. To go on without those rows, {_ACCEPT}"
        else:
            cause = "These streams would resume from a bookmark, but their earlier rows are gone"
            other = (
                f"If the tables are emptied on purpose, give the {self._loader} the Dagster "
                "annotation `emptied_tables: true`."
            )
        return ConfigurationError(f"{cause}:{_listed(gone)}", f"{self._resync_hint(gone)}\n{other}")

    def _moved_unseen(self, unseen: Mapping[str, str]) -> ConfigurationError:
        first, reason = next(iter(unseen.items()))
        return ConfigurationError(
            f"{self._move(first)} Whether the earlier rows are there is not known, because "
            f"{reason.rstrip('.')}.",
            f"{self._resync_hint(unseen)}\nIf the tables have moved too, {_ACCEPT}",
        )

    def _move(self, stream: str) -> str:
        place = self._places[stream]
        old, new = place.address, self._address
        if old == new:
            old, new = place.tables[0], self._tables(stream)[0]
        return f"The {self._loader} last loaded into {old}, and is now set to load into {new}."

    def _lost(self, lost: Mapping[str, str]) -> MeltanoDagsterError:
        advice = "Look in its output for rows that it skipped, and at the versions in its pip_url."
        if isinstance(self._pipeline.destination.family, DuckDb):
            advice = (
                "target-duckdb 0.8 may take the first row of a batch for a header: from duckdb 1.3 "
                "on, or if all columns are text. Have `duckdb==1.2.2` in its pip_url, and set "
                "`add_metadata_columns: true`."
            )
        again = " The next run reads these streams again from where this one started."
        return MeltanoDagsterError(
            f"The {self._loader} did not store all the rows that it was sent:{_listed(lost)}",
            advice + (again if self._plan.request.state_key else ""),
            self._loader.location,
        )

    def _resync_hint(self, streams: Collection[str]) -> str:
        workspace, request, selection = (
            self._context.workspace,
            self._plan.request,
            self._plan.selection,
        )
        pair, key = request.pair, request.state_key
        is_most = len(streams) > _MOST_LISTED and len(streams) == len(self._resuming)
        if is_most or not (selection and selection.flag):
            return (
                "To load them from scratch, run once with --full-refresh, or with "
                "`full_refresh: true` in Dagster's launchpad."
            )
        field = f"`resync: {{{pair.extractor.name}: [{', '.join(map(_in_yaml, streams))}]}}`"
        if self._plan.one_off:  # The command would not have its overrides.
            return f"To load them from scratch, add {field} in Dagster's launchpad."
        words = ["meltano-dagster"]
        if workspace.environment_name not in (None, workspace.resolver.default_environment):
            words += ["--environment", str(workspace.environment_name)]
        words += ["resync", pair.extractor.name, pair.loader.name, *streams]
        words += [word for mapping in pair.mappings for word in ("--mapping", mapping.name)]
        words += ["--skip-mappings"] if workspace.project.mappings and not pair.mappings else []
        if key and key != StateKey.of(workspace, pair):
            words += ["--state-id", key.id]
        return (
            f"To load them from scratch, run `{shlex.join(words)}`, or put {field} in Dagster's "
            "launchpad."
        )


def _in_yaml(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z_][\w.-]*", name) else json.dumps(name)


def _losses(findings: Iterable[Finding], expectation: Expectation) -> str | None:
    losses = []
    for each in findings:
        counts = f"{each.missing:,} of {each.checked:,} {'keys' if each.by_key else 'rows'}"
        text = f"{counts} {'is' if each.missing == 1 else 'are'} missing from {each.table}"
        if each.by_key and expectation.is_sample:
            text += f", in a sample of the {expectation.rows:,} rows sent"
        losses += [text] if each.missing else []
    return "; ".join(losses) or None


def _listed(lines: Mapping[str, str]) -> str:
    shown = [f"\n  {stream}: {text}" for stream, text in list(lines.items())[:_MOST_LISTED]]
    more = len(lines) - len(shown)
    return "".join(shown) + (f"\n  and {more:,} more" if more else "")
