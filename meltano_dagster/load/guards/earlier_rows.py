"""The look before a load: whether the rows that a stream resumes after are still there."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from meltano_dagster.databases.inspector import CannotLookError, TableStatus
from meltano_dagster.errors import ConfigurationError, Problem
from meltano_dagster.load.guards.tables import Place, Tables
from meltano_dagster.load.request import StateKey

ACCEPT = "run once with --accept-destination, or `accept_destination: true` in the launchpad."
_MOST_LISTED = 20


class EarlierRows:
    """The check that one part's tables still have the rows which its streams resume after."""

    def __init__(self, tables: Tables) -> None:
        self.resuming: list[str] = []
        """The streams that were checked, as they rely on their earlier rows."""
        self.unseen: dict[str, str] = {}
        """By stream, why its tables could not be looked at."""
        self._tables = tables
        self._context, self._plan, self._part = tables.context, tables.plan, tables.part
        self._loader = tables.plan.pipeline.pair.loader

    def require(
        self,
        resuming: Iterable[str],
        with_children: Callable[[], Collection[str]],
        apart: Callable[[frozenset[str]], frozenset[str]],
    ) -> frozenset[str]:
        """Raise if one of these streams, or a child of one, has lost its earlier rows.

        Return those that must be read from the start: they have no table, and may have had one.
        `apart` picks those that can be, with no other stream read again.
        """
        self.resuming = list(resuming)
        others = self._part.by_id.keys() - self.resuming
        if any(map(self._may_lack_rows, others)):
            self.resuming += sorted(others.intersection(with_children()))
        again = self._without_a_table(self._refuse_gaps(), apart)
        self.resuming = [stream for stream in self.resuming if stream not in again]
        return again

    def note_emptied_tables(self, state_id: str) -> None:
        """Remember the tables that have lost their rows, before a backfill can hide that."""
        emptied = {
            stream: replace(place, was_emptied=True)
            for stream, place in self._tables.places_under(state_id).items()
            if (stream in self._part.by_id or self._part.streams is None)
            and not self._tables.has_moved(stream, place)
            and self._is_emptied(stream, place)
        }
        self._tables.remember(state_id, emptied)

    def _names(self, stream: str) -> list[str]:
        tables = self._tables
        is_known = stream in tables.places
        return tables.last_names(stream) if is_known else tables.possible_names(stream)

    def _may_lack_rows(self, stream: str) -> bool:
        place = self._tables.places.get(stream)
        if place and (place.was_emptied or self._tables.has_moved(stream, place)):
            return True
        return self._is_emptied(stream, place)

    def _is_emptied(self, stream: str, place: Place | None) -> bool:
        """Whether its table has lost its rows or, with nothing remembered, is missing."""
        if place and not place.filled:
            return False
        try:
            tables = self._tables.look(self._names(stream))
        except CannotLookError:
            return False
        return self._lacking(tables, place, has_moved=False) is not None

    def _refuse_gaps(self) -> dict[str, TableStatus]:
        """Return the missing table of each stream that is not known to have had rows."""
        gone: dict[str, str] = {}
        unknown: dict[str, TableStatus] = {}
        unseen: dict[str, str] = {}
        for stream in self.resuming:
            place = self._tables.places.get(stream)
            has_moved = place is not None and self._tables.has_moved(stream, place)
            may_be_short = place is not None and (has_moved or place.was_emptied)
            try:
                tables = self._tables.look(self._names(stream), counts=may_be_short)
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

    def _without_a_table(
        self, missing: Mapping[str, TableStatus], apart: Callable[[frozenset[str]], frozenset[str]]
    ) -> frozenset[str]:
        """Warn of these streams, and return those that are to be read from the start.

        Their rows may be gone, or there may never have been any, so stopping could be a false
        alarm. But a second copy of rows must not go into any table that is there.
        """
        again = apart(frozenset(missing)) if missing and self._are_sure(missing) else frozenset()
        if lines := {s: _state_of(table) for s, table in missing.items() if s in again}:
            message = "These streams have a bookmark, but have no table, so this run resyncs them:"
            self._context.warn(Problem(message + listed(lines)))
        if lines := {s: _state_of(table) for s, table in missing.items() if s not in again}:
            self._context.warn(
                Problem(
                    "These streams resume from a bookmark, but seem to have no table. If they had "
                    f"rows before it, those are not loaded again:{listed(lines)}",
                    self.resync_hint(lines),
                )
            )
        return again

    def _are_sure(self, missing: Mapping[str, TableStatus]) -> bool:
        """Whether these tables cannot be there under other names, and a resync would fill them."""
        selection, streams = self._plan.selection, self._part.by_id
        if not (selection and selection.flag and self._plan.pipeline.knows_names):
            return False
        # A tap that lists `db-public-users` as `users` may send it as `public_users`.
        is_plain = all(streams[stream].name == stream for stream in missing)
        has_found_any = any(each.exists for found in self._tables.found.values() for each in found)
        return (
            (is_plain or has_found_any)
            and all(table.is_certain for table in missing.values())
            and not any(stream.is_log_based for stream in streams.values())
        )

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
        if self._tables.has_moved(first, self._tables.places[first]):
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
        place = self._tables.places[stream]
        old, new = place.address, self._tables.address
        if old == new:
            old, new = place.tables[0], self._tables.configured(stream)[0]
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
