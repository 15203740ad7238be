"""Issuing receipts: for each state that a load saves, what its tables must go on holding."""

from __future__ import annotations

import datetime as dt
import re
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from decimal import Decimal
from itertools import islice, takewhile
from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace

from meltano_dagster.databases.inspector import CannotLookError, Inspector, TableStatus
from meltano_dagster.load.guards.earlier_rows import Finding, count_missing
from meltano_dagster.load.guards.landing import Landing
from meltano_dagster.load.plan.routes import StreamRoute
from meltano_dagster.load.resume.newest_rows import MOST_ROWS, NewestRows
from meltano_dagster.load.resume.receipts import bookmark_digest
from meltano_dagster.load.resume.start import Start
from meltano_dagster.load.stored.memory import LoadMemory, Receipt, remember
from meltano_dagster.load.transfer.sent_rows import SentRows
from meltano_dagster.singer.exact_json import dump_json, parse_json
from meltano_dagster.singer.lookback import parse_time
from meltano_dagster.singer.state import State, bookmark_of, replication_value

# Beside those of bookmarks that are stored, for `state rollback` to go back to.
_SPARE_RECEIPTS = 1
# A loader that confirms each row must not be held up by its receipts.
_FREE_SECONDS = 0.25
_SHARE_OF_TIME = 0.05

# A number, a time or a UUID. Any other text may be a name or an address, and is not stored.
_IMPERSONAL = re.compile(
    r"-?[\d.]+"
    r"|\d{4}-\d\d-\d\d([T ][\d:.]+ ?(Z|[+-][\d:]+)?)?"
    r"|[\da-f]{8}(-?[\da-f]{4}){3}-?[\da-f]{12}",
    re.ASCII | re.IGNORECASE,
)

_Receipts = dict[str, tuple[StreamRoute, Receipt]]
"""By the name under which the loader gets a stream."""


class Issuer(Struct):
    """What writes one part's receipts: as it goes, in case it is killed, and at its end."""

    start: Start
    sent: SentRows
    newest: NewestRows
    _vouched: dict[str, int] = field(default_factory=dict)
    _started: float = field(default_factory=time.monotonic)
    _spent: float = 0.0

    def at_checkpoint(self) -> None:
        """Name the rows that the loader has confirmed. Nobody has looked, so all must be found."""
        routes, now = self.start.part.routes, time.monotonic()
        is_due = self._spent <= _FREE_SECONDS + (now - self._started) * _SHARE_OF_TIME
        if not (is_due and self.start.plan.moves_bookmarks):
            return
        receipts: _Receipts = {}
        for name in self.sent.streams:
            position = self.sent.vouched_for(name)
            if position > self._vouched.get(name, 0):
                self._vouched[name] = position
                route = next(iter(routes.loaded_under(name)), routes.uncatalogued(name))
                empty = Receipt(route.place(name), filled={name: 0}, is_in_doubt=True)
                receipt = self._naming_rows(empty, route, name, position)
                if receipt.rows:
                    receipts[name] = route, receipt
        self._store(receipts)
        self._spent += time.monotonic() - now

    def at_end(
        self, inspector: Inspector, landings: Sequence[Landing], reached: State, *, is_whole: bool
    ) -> dict[str, str]:
        """Write the receipts of the state that was `reached`. A load that failed is not whole.

        This returns the streams whose earlier rows went meanwhile, which the new ones would hide.
        """
        start, gone = self.start, {}
        receipts: _Receipts = {}
        for landing in landings:
            route = landing.route
            for name in route.loaded_as:
                finding = start.findings.get(name)
                if finding and self._has_vanished(inspector, finding, landing):
                    gone[route.id] = f"{finding.tables[0].table} was emptied during this load"
                receipt = self._after(landing, name, is_gone=route.id in gone, is_whole=is_whole)
                if receipt is None:
                    continue
                bookmark = None if landing.loss else bookmark_digest(route, reached)
                bookmark = bookmark or bookmark_digest(route, start.policy.start)
                # A one-off's receipt that goes with any bookmark would be taken for the usual one.
                if bookmark or not start.plan.one_off:
                    receipts[name] = route, replace(receipt, bookmark=bookmark)
        self._store(receipts)
        return gone

    def _has_vanished(self, inspector: Inspector, finding: Finding, landing: Landing) -> bool:
        """Whether the earlier rows that this load has not sent again are all gone now."""
        name, receipt = finding.name, finding.receipt
        stream, keys = self.sent.streams.get(name), self.sent.keys
        if not (receipt and keys and stream and stream.rows):
            return False
        if finding.unseen or self._may_delete(finding.route, name):
            return False
        # Newer rows pass for those that are named without their keys, so counts must tell.
        for before, now in zip(finding.tables, landing.tables.get(name, ()), strict=False):
            has_only_sent = now.row_count is not None and now.row_count <= stream.rows
            if has_only_sent and not now.is_estimate and _at_least(now) < _at_least(before):
                return True
        left = keys.not_sent(stream, receipt.rows)
        if len(left) <= max(finding.missing, 1):
            return False
        with suppress(CannotLookError):
            return count_missing(inspector, name, replace(receipt, rows=left)) == len(left)
        return False

    def _may_delete(self, route: StreamRoute, name: str) -> bool:
        """Whether it told the loader to delete rows. An incremental stream keeps its version."""
        stream = self.sent.streams.get(name)
        may_replace = route.stream.replication_method != "INCREMENTAL"
        return bool(stream and (stream.deletions or (stream.is_versioned and may_replace)))

    def _after(
        self, landing: Landing, name: str, *, is_gone: bool, is_whole: bool
    ) -> Receipt | None:
        """A table's receipt after the load, if there is anything to say of it."""
        route, finding = landing.route, self.start.findings.get(name)
        earlier = finding.receipt if finding else None
        is_in_doubt = is_gone or bool(finding and finding.unseen)
        if is_in_doubt or name not in landing.tables:  # Only a run that could look replaces one.
            if earlier and earlier.filled:
                rows = () if self._may_delete(route, name) else earlier.rows
                return replace(earlier, rows=rows, is_in_doubt=is_in_doubt or earlier.is_in_doubt)
            destination = route.pipeline.destination
            has_address = destination.address and not destination.writes_files
            return Receipt(route.place(name)) if has_address else None

        filled = {each.output: _at_least(each) for each in landing.tables[name] if each.has_rows}
        receipt = Receipt(route.place(name), filled=filled)
        if finding and earlier and not self._may_delete(route, name):
            # A table that has lost its rows to anything but this load must still stop the next.
            counts = {
                out: filled.get(out) or count for out, count in (earlier.filled or {}).items()
            }
            seen = replace(earlier, erased=finding.missing, is_in_doubt=False)
            receipt = replace(seen, place=receipt.place, filled=filled | counts)
        if landing.loss:
            return self._naming_rows(receipt, route, name, 0)
        before = None if is_whole else self.sent.vouched_for(name)
        return self._naming_rows(receipt, route, name, before)

    def _naming_rows(
        self, receipt: Receipt, route: StreamRoute, name: str, before: int | None
    ) -> Receipt:
        """The receipt with the newest rows sent `before` a position, or of all, if any were."""
        stream, keys = self.sent.streams.get(name), self.sent.keys
        if not (keys and stream and stream.rows):
            return receipt
        key, listed = stream.key_properties, route.stream.replication_key
        column = listed if listed in key else stream.replication_key
        # Where the loader's own maps change a row, its key is not the one that was sent.
        if stream.schema or route.stream.replication_method == "FULL_TABLE":
            return replace(receipt, key=key, rows=(), erased=0)
        records = keys.latest(stream, before)
        if not (key or route.pipeline.loader_maps.matching(name)):
            column = listed
            records = self.newest.values_of(route.id) if before is None else []
        earlier = receipt.rows if (receipt.key, receipt.replication_key) == (key, column) else ()
        if not earlier:  # Even a load from scratch has only read again what other receipts name.
            others = self.start.resumption.memory.receipts.get(name, ())
            named = {row for each in others for row in each.rows}
            earlier = tuple(row for row in records if row in named)[:MOST_ROWS]
        bookmark = bookmark_of(self.start.policy.stored.state, route.id, route.stream.name)
        mark = replication_value(bookmark, column)
        rows = rows_for_receipt(records, column, earlier, receipt.erased, key=key, bookmark=mark)
        erased = 0 if set(rows).isdisjoint(receipt.rows) else receipt.erased
        return replace(receipt, key=key, replication_key=column, rows=rows, erased=erased)

    def _store(self, receipts: _Receipts) -> None:
        """Keep these receipts, and the older ones whose bookmarks a run may still resume from."""
        start, stored = self.start, self.start.policy.stored
        states = [stored.state, *(aside.state for aside in stored.aside.values())]

        def with_receipts(memory: LoadMemory) -> LoadMemory:
            changed = dict(memory.receipts)
            for name, (route, new) in receipts.items():
                others = [old for old in changed.get(name, ()) if not _is_replaced(old, new)]
                live = {bookmark_digest(route, state) for state in states} if others else set()
                spare = [old for old in others if old.bookmark not in live]
                changed[name] = (
                    new,
                    *(old for old in others if old not in spare[_SPARE_RECEIPTS:]),
                )
            return replace(memory, receipts=changed)

        if receipts:
            ledger = start.resumption.context.workspace.storage.ledger
            remember(ledger, start.plan.state_id, with_receipts)


def _at_least(table: TableStatus) -> int:
    """How many rows a table is known to have. An estimate may be too high."""
    rows = table.row_count or 0
    return rows // 2 if table.is_estimate else rows


def _is_replaced(old: Receipt, new: Receipt) -> bool:
    is_same_place = not old.place.is_other_than(new.place)
    return old.bookmark is None or (is_same_place and old.bookmark == new.bookmark)


def rows_for_receipt(
    records: Iterable[str],
    replication_key: str | None,
    earlier: Sequence[str],
    erased: int = 0,
    *,
    key: Sequence[str] = (),
    bookmark: Any = None,
) -> tuple[str, ...]:
    """The rows that moved the `bookmark` or else the `earlier` receipt's, some of them `erased`.

    `records` were sent, and come last first. One that was only read again is in any older copy of
    the table too, so it would prove nothing.
    """

    def order(record: str) -> tuple[Any, ...]:
        return _order(parse_json(record).get(replication_key))

    if replication_key:
        oldest = min(map(order, earlier), default=())
        newest_first = sorted(records, key=order, reverse=True)
        records = takewhile(lambda record: order(record) > oldest, newest_first)
    named = (_named(record, replication_key) for record in records)
    newest = list(islice((row for row in named if row and row not in earlier), MOST_ROWS))
    moved = [row for row in newest if order(row) > _order(bookmark)] or newest
    if len(moved) != 1:
        return tuple(moved or earlier)
    # One row may be erased on purpose, which must leave another.
    others = [row for row in (*newest[1:], *earlier) if not _have_one_key(row, moved[0], key)]
    return (*moved, *others[: 1 + erased])[:MOST_ROWS]


def _order(value: Any) -> tuple[Any, ...]:
    """One tap writes all its times in one way, so they sort as text."""
    if isinstance(value, int | float | Decimal):
        return (1, value)
    return (0, value) if isinstance(value, str) else ()


def _have_one_key(row: str, other: str, key: Sequence[str]) -> bool:
    first, second = parse_json(row), parse_json(other)
    return bool(key) and all(name in first and first[name] == second.get(name) for name in key)


def _named(record: str, replication_key: str | None) -> str | None:
    """A row as a receipt may name it: with its key, or else by its replication value alone."""
    row = parse_json(record)
    value = row.get(replication_key)
    # Each run reads a row that is dated far ahead again. A time with no zone may be hours ahead.
    dated = parse_time(str(value))
    if dated and dated > dt.datetime.now(dt.timezone.utc) + dt.timedelta(days=1):
        return None
    if all(map(_is_impersonal, row.values())):
        return record
    return dump_json({replication_key: value}) if _is_impersonal(value) else None


def _is_impersonal(value: Any) -> bool:
    if isinstance(value, str):
        return _IMPERSONAL.fullmatch(value) is not None
    return isinstance(value, int | float | Decimal)
