"""Issuing receipts: for each state that a load saves, what its tables must go on holding."""

from __future__ import annotations

import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress

from msgspec import Struct, field
from msgspec.structs import replace

from meltano_dagster.databases.inspector import CannotLookError, Inspector
from meltano_dagster.load.guards.earlier_rows import Finding, count_missing
from meltano_dagster.load.guards.landing import Landing
from meltano_dagster.load.plan.routes import StreamRoute
from meltano_dagster.load.resume.receipts import (
    MOST_ROWS,
    bookmark_digest,
    newest_rows,
    with_receipts,
)
from meltano_dagster.load.resume.start import Start
from meltano_dagster.load.stored.memory import Receipt, remember
from meltano_dagster.load.transfer.sent_rows import SentRows
from meltano_dagster.singer.state import State
from meltano_dagster.storage.ledger import Ledger

# A loader that confirms each row must not be held up by its receipts.
_FREE_SECONDS = 0.25
_SHARE_OF_TIME = 0.05


class CheckpointReceipts(Struct):
    """The receipts that a part writes as it goes, in case it is killed."""

    ledger: Ledger
    start: Start
    sent: SentRows
    _vouched: dict[str, int] = field(default_factory=dict)
    _started: float = field(default_factory=time.monotonic)
    _spent: float = 0.0

    def issue(self) -> None:
        """Name the rows that the loader has confirmed. Nobody has looked, so all must be found."""
        start, sent, now = self.start, self.sent, time.monotonic()
        is_due = self._spent <= _FREE_SECONDS + (now - self._started) * _SHARE_OF_TIME
        if not (is_due and start.plan.moves_bookmarks):
            return
        receipts, routes = {}, start.part.routes
        for name in sent.streams:
            position = sent.vouched_for(name)
            if position > self._vouched.get(name, 0):
                self._vouched[name] = position
                route = next(iter(routes.loaded_under(name)), routes.uncatalogued(name))
                empty = Receipt(route.place(name), filled={name: 0}, is_in_doubt=True)
                receipts[name] = _naming_rows(start, sent, empty, route, name, None, position)
        telling = {name: receipt for name, receipt in receipts.items() if receipt.rows}
        _store(self.ledger, start, telling, [])
        self._spent += time.monotonic() - now


def vanished_meanwhile(
    start: Start, sent: SentRows, inspector: Inspector, landings: Sequence[Landing]
) -> dict[str, str]:
    """The streams whose earlier rows went during the load, which its new rows would hide."""
    gone = {}
    for route in (landing.route for landing in landings):
        for finding in filter(None, map(start.findings.get, route.loaded_as)):
            left = _left_alone(sent, finding)
            if left and _has_vanished(inspector, finding, left):
                gone[route.id] = f"{finding.tables[0].table} was emptied during this load"
    return gone


def issue_receipts(
    ledger: Ledger,
    start: Start,
    sent: SentRows,
    landings: Sequence[Landing],
    reached: State,
    gone: Collection[str],
    *,
    is_complete: bool,
) -> None:
    """Write each table's receipt for the state that was `reached`, once the load has ended."""
    receipts = {}
    for landing in landings:
        route = landing.route
        bookmark = bookmark_digest(route, {} if landing.loss else reached)
        bookmark = bookmark or bookmark_digest(route, start.policy.start)
        for name in route.loaded_as:
            finding = start.findings.get(name)
            left = _left_alone(sent, finding)
            was_unseen = bool(finding and finding.unseen)
            was_seen = name in landing.tables and not was_unseen
            if left and (route.id in gone or not was_seen):
                # A row that was only read again must not pass for the earlier ones.
                is_in_doubt = left.is_in_doubt or route.id in gone or was_unseen
                receipts[name] = replace(left, bookmark=bookmark, is_in_doubt=is_in_doubt)
            elif was_seen:
                before = None if is_complete else sent.vouched_for(name)
                receipts[name] = _new(start, sent, landing, name, bookmark, before)
            else:
                receipts[name] = Receipt(route.place(name), bookmark)
    if start.plan.one_off:  # One that goes with any bookmark would be taken for the usual run's.
        receipts = {name: each for name, each in receipts.items() if each.bookmark}
    _store(ledger, start, receipts, [landing.route for landing in landings])


def _left_alone(sent: SentRows, finding: Finding | None) -> Receipt | None:
    """The earlier receipt, less the rows that this load has sent again or may have deleted."""
    if not (finding and finding.receipt and finding.receipt.filled):
        return None
    receipt, stream = finding.receipt, sent.streams.get(finding.name)
    if stream is None or sent.keys is None:
        return receipt
    if stream.deletions or stream.is_versioned:
        return replace(receipt, rows=())
    return replace(receipt, rows=sent.keys.not_sent(stream, receipt.rows))


def _new(
    start: Start,
    sent: SentRows,
    landing: Landing,
    name: str,
    bookmark: str | None,
    before: int | None,
) -> Receipt:
    """The receipt of a table that was seen before the load, if it had to be, and after."""
    finding, stream = start.findings.get(name), sent.streams.get(name)
    earlier = finding.receipt if finding else None
    if stream and (stream.deletions or stream.is_versioned):
        earlier = None
    filled = {
        table.output: 0 if table.is_estimate else table.row_count or 0
        for table in landing.tables[name]
        if table.has_rows
    }
    # A table that has lost its rows to anything but this load must still stop the next.
    for output, count in ((earlier and earlier.filled) or {}).items():
        filled[output] = filled.get(output) or count
    receipt = Receipt(landing.route.place(name), bookmark, filled)
    receipt = _naming_rows(
        start, sent, receipt, landing.route, name, earlier, 0 if landing.loss else before
    )
    is_unchanged = finding and earlier and receipt.rows == earlier.rows
    return replace(receipt, erased=finding.missing) if finding and is_unchanged else receipt


def _naming_rows(
    start: Start,
    sent: SentRows,
    receipt: Receipt,
    route: StreamRoute,
    name: str,
    earlier: Receipt | None,
    before: int | None,
) -> Receipt:
    """The receipt with the newest rows sent `before` a position, or else the earlier ones."""
    stream, keys = sent.streams.get(name), sent.keys
    if earlier and not (stream and stream.rows):
        key, column = earlier.key, earlier.replication_key
        return replace(receipt, key=key, replication_key=column, rows=earlier.rows)
    if stream is None or keys is None:
        return receipt
    receipt = replace(receipt, key=stream.key_properties, replication_key=stream.replication_key)
    # Where the loader's own maps change a row, its key is not the one that was sent.
    if stream.schema or route.stream.replication_method == "FULL_TABLE":
        return receipt
    records = keys.latest(stream, before)
    if earlier and earlier.key == receipt.key:
        old = earlier.rows
    else:  # Even a load from scratch has only read again what other receipts name.
        others = start.resumption.memory.receipts.get(name, ())
        named = {row for each in others for row in each.rows}
        old = tuple(row for row in records if row in named)[:MOST_ROWS]
    return replace(receipt, rows=newest_rows(records, receipt.replication_key, old))


def _store(
    ledger: Ledger, start: Start, receipts: Mapping[str, Receipt], routes: Sequence[StreamRoute]
) -> None:
    """Keep these receipts, and the older ones whose bookmarks a run may still resume from."""
    stored = start.policy.stored
    states = [stored.state, *(aside.state or {} for aside in stored.aside.values())]
    all_routes = [*routes, *start.part.routes]
    live = {bookmark_digest(route, state) for route in all_routes for state in states}
    telling = {
        n: each for n, each in receipts.items() if each.place.address or each.filled is not None
    }
    if telling:
        remember(ledger, start.plan.state_id, lambda now: with_receipts(now, telling, live))


def _has_vanished(inspector: Inspector, finding: Finding, left: Receipt) -> bool:
    if finding.unseen or len(left.rows) <= max(finding.missing, 1):
        return False
    with suppress(CannotLookError):
        return count_missing(inspector, finding.name, left) == len(left.rows)
    return False
