"""The look before a load: whether the rows that a stream resumes after are still there."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from meltano_dagster.destinations.inspector import CannotLookError, Inspector, TableStatus
from meltano_dagster.errors import ConfigurationError, Problem
from meltano_dagster.load.plan import LoadPlan, Part
from meltano_dagster.load.request import StateKey
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.storage.ledger import Topic

# By stream ID, a `Place`.
PLACES = Topic("destinations", 1)

ACCEPT = "run once with --accept-destination, or `accept_destination: true` in the launchpad."
_MOST_LISTED = 20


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


class EarlierRows:
    """Where one part's streams were last loaded, set against the destination as it now is.

    A *stream* is the extractor's, and a *name* is one under which the loader gets it.
    """

    def __init__(
        self, context: RunContext, plan: LoadPlan, part: Part, inspector: Inspector
    ) -> None:
        self.resuming: list[str] = []
        """The streams that were checked, as they rely on their earlier rows."""
        self.unseen: dict[str, str] = {}
        """By stream, why its tables could not be looked at."""
        self.found: dict[str, list[TableStatus]] = {}
        """By name, its tables as they were last found."""
        self._context = context
        self._plan = plan
        self._part = part
        self._pipeline = plan.pipeline
        self._loader = plan.pipeline.pair.loader
        self._inspector = inspector
        self._ledger = context.workspace.storage.ledger
        self._catalog = {stream.id: stream for stream in part.streams or ()}

    def require(
        self, resuming: Iterable[str], with_children: Callable[[], Collection[str]]
    ) -> frozenset[str]:
        """Raise if one of these streams, or a child of one, has lost its earlier rows.

        Return those that must be read from the start: they have no table, and may have had one.
        """
        self.resuming = list(resuming)
        others = self._catalog.keys() - self.resuming
        if any(map(self._may_lack_rows, others)):
            self.resuming += sorted(others.intersection(with_children()))
        again = self._without_a_table(self._refuse_gaps())
        self.resuming = [stream for stream in self.resuming if stream not in again]
        return again

    def note_emptied_tables(self, state_id: str) -> None:
        """A backfill would otherwise hide from the next ordinary run that a table was dropped."""
        stored = self._ledger.entries(PLACES, state_id)
        places = {stream: Place(**place) for stream, place in stored.items()}
        emptied = {
            stream: vars(replace(place, was_emptied=True))
            for stream, place in places.items()
            if (stream in self._catalog or self._part.streams is None)
            and not self._has_moved(stream, place)
            and self._is_emptied(stream, place)
        }
        self._ledger.update_entries(PLACES, state_id, emptied)

    @cached_property
    def places(self) -> dict[str, Place]:
        """A one-off load that has no record of its own yet starts from its state ID's."""
        key = self._plan.request.state_key
        usual = self._ledger.entries(PLACES, key.id) if key and self._plan.one_off else {}
        places = {**usual, **self._ledger.entries(PLACES, self._plan.ledger_key)}
        return {stream: Place(**place) for stream, place in places.items()}

    @cached_property
    def address(self) -> str | None:
        """A folder of files is no warehouse: it may well be a new one each day."""
        destination = self._pipeline.destination
        return None if destination.writes_files else destination.address

    def tables(self, stream: str) -> list[str]:
        return [str(table) for table in self._pipeline.tables(stream)]

    def possible_names(self, stream: str) -> list[str]:
        """Older taps send a stream under its name in the catalog, rather than its ID."""
        other = self._catalog[stream].name if stream in self._catalog else stream
        by_name = [] if other in self._catalog else self._pipeline.loaded_as(other)
        return list(dict.fromkeys([*self._names(stream), *by_name]))

    def look(self, names: Iterable[str], *, counts: bool = False) -> list[TableStatus]:
        """Rows are counted if that is asked for, or if assets will show their number."""
        counts, tables = counts or self._context.reports_assets, []
        for name in names:
            if name not in self.found:
                self.found[name] = self._inspector.look(name, counts=counts)
            tables += self.found[name]
        return tables

    def _names(self, stream: str) -> list[str]:
        place = self.places.get(stream)
        return self._pipeline.loaded_as(place.sent_as if place else stream)

    def _has_moved(self, stream: str, place: Place) -> bool:
        """A mapping's new copy of a stream has not moved what was there."""
        address, tables = self.address, self.tables(stream)
        is_renamed = bool(tables and place.tables) and not set(tables) & set(place.tables)
        return None not in (address, place.address) and (address != place.address or is_renamed)

    def _may_lack_rows(self, stream: str) -> bool:
        place = self.places.get(stream)
        if place and (place.was_emptied or self._has_moved(stream, place)):
            return True
        return self._is_emptied(stream, place)

    def _is_emptied(self, stream: str, place: Place | None) -> bool:
        """With no place, as under state that Meltano wrote, whether its table is missing."""
        if place and not place.filled:
            return False
        try:
            tables = self.look(self._names(stream) if place else self.possible_names(stream))
        except CannotLookError:
            return False
        return self._lacking(tables, place, has_moved=False) is not None

    def _refuse_gaps(self) -> dict[str, TableStatus]:
        """Return the missing table of each stream that is not known to have had rows."""
        gone: dict[str, str] = {}
        unknown: dict[str, TableStatus] = {}
        unseen: dict[str, str] = {}
        for stream in self.resuming:
            place = self.places.get(stream)
            has_moved = place is not None and self._has_moved(stream, place)
            may_be_short = place is not None and (has_moved or place.was_emptied)
            names = self._names(stream) if place else self.possible_names(stream)
            try:
                tables = self.look(names, counts=may_be_short)
            except CannotLookError as error:
                self.unseen[stream] = str(error)
                if has_moved:
                    unseen[stream] = str(error)
                continue
            if lacking := self._lacking(tables, place, has_moved):
                if place is not None and (has_moved or place.filled):
                    gone[stream] = _state_of(lacking)
                else:
                    unknown[stream] = lacking
            elif place and may_be_short and (fewer := self._fewer_rows(tables, place)):
                gone[stream] = fewer
        if gone:
            raise self._gone(gone)
        if unseen:
            raise self._moved_unseen(unseen)
        return unknown

    def _without_a_table(self, missing: Mapping[str, TableStatus]) -> frozenset[str]:
        """Warn of these streams, and return those that are to be read from the start.

        Their rows may be gone, or there may never have been any, so stopping could be a false
        alarm. But a second copy of the rows must not go into a table that is there after all.
        """
        selection, lines = self._plan.selection, {s: _state_of(t) for s, t in missing.items()}
        can_resync = bool(selection and selection.flag) and self._pipeline.knows_names
        if not missing:
            return frozenset()
        if (
            can_resync
            and all(table.is_certain for table in missing.values())
            and not any(stream.is_log_based for stream in self._catalog.values())
        ):
            message = "These streams have a bookmark, but have no table, so this run resyncs them:"
            self._context.warn(Problem(message + listed(lines)))
            return frozenset(missing)
        self._context.warn(
            Problem(
                "These streams resume from a bookmark, but seem to have no table. Any rows from "
                f"before it are not loaded again:{listed(lines)}",
                self.resync_hint(lines),
            )
        )
        return frozenset()

    def _lacking(
        self, tables: Sequence[TableStatus], place: Place | None, has_moved: bool
    ) -> TableStatus | None:
        """A table without the rows that the stream has loaded so far, or may have."""
        filled = place.filled if place else None
        is_emptied = self._loader.annotations.emptied_tables
        if filled == [] or (is_emptied and not has_moved):
            return None
        needs_rows = not is_emptied and (filled or has_moved)
        lacking = [each for each in tables if not (each.has_rows if needs_rows else each.exists)]
        if any(each.output in (filled or ()) for each in tables):
            return next((each for each in lacking if each.output in (filled or ())), None)
        return lacking[0] if lacking and len(lacking) == len(tables) else None

    def _fewer_rows(self, tables: Sequence[TableStatus], place: Place) -> str | None:
        for each in () if self._loader.annotations.emptied_tables else tables:
            had = place.rows.get(each.output, 0)
            if place.was_emptied and not had and each.output in (place.filled or ()):
                return f"{each.table} has been emptied since"
            if each.row_count is not None and not each.is_estimate and each.row_count < had:
                return f"{each.table} has {each.row_count:,} of the {had:,} rows"
        return None

    def _gone(self, gone: Mapping[str, str]) -> ConfigurationError:
        first = next(iter(gone))
        if self._has_moved(first, self.places[first]):
            cause = (
                f"{self._move(first)} These streams would resume there without their earlier rows"
            )
            other = f"If the change was a slip, undo it. To go on without those rows, {ACCEPT}"
        else:
            cause = "These streams would resume from a bookmark, but their earlier rows are gone"
            other = (
                f"If the tables are emptied on purpose, give the {self._loader} the Dagster "
                "annotation `emptied_tables: true`."
            )
        return ConfigurationError(f"{cause}:{listed(gone)}", f"{self.resync_hint(gone)}\n{other}")

    def _moved_unseen(self, unseen: Mapping[str, str]) -> ConfigurationError:
        first, reason = next(iter(unseen.items()))
        return ConfigurationError(
            f"{self._move(first)} Whether the earlier rows are there is not known, because "
            f"{reason.rstrip('.')}.",
            f"{self.resync_hint(unseen)}\nIf the tables have moved too, {ACCEPT}",
        )

    def _move(self, stream: str) -> str:
        place = self.places[stream]
        old, new = place.address, self.address
        if old == new:
            old, new = place.tables[0], self.tables(stream)[0]
        return f"The {self._loader} last loaded into {old}, and is now set to load into {new}."

    def resync_hint(self, streams: Collection[str]) -> str:
        workspace, selection = self._context.workspace, self._plan.selection
        pair, key = self._plan.request.pair, self._plan.request.state_key
        is_most = len(streams) > _MOST_LISTED and len(streams) == len(self.resuming)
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


def _state_of(lacking: TableStatus) -> str:
    return f"{lacking.table} {'is empty' if lacking.exists else 'does not exist'}"


def _in_yaml(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z_][\w.-]*", name) else json.dumps(name)


def listed(lines: Mapping[str, str]) -> str:
    shown = [f"\n  {stream}: {text}" for stream, text in list(lines.items())[:_MOST_LISTED]]
    more = len(lines) - len(shown)
    return "".join(shown) + (f"\n  and {more:,} more" if more else "")
