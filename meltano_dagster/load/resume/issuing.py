"""Issuing receipts: for each state that a load saves, what its tables must go on holding."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

from msgspec.structs import replace

from meltano_dagster.databases.inspector import CannotLookError, Inspector
from meltano_dagster.load.guards.earlier_rows import Finding, count_missing
from meltano_dagster.load.guards.landing import Landing
from meltano_dagster.load.plan.plan import LoadPlan
from meltano_dagster.load.plan.routes import StreamRoute
from meltano_dagster.load.resume.receipts import (
    MOST_ROWS,
    bookmark_digest,
    newest_rows,
    with_receipts,
)
from meltano_dagster.load.resume.start import Start
from meltano_dagster.load.stored.memory import Receipt, remember
from meltano_dagster.load.transfer.account import Account
from meltano_dagster.load.transfer.sent_rows import SentRows
from meltano_dagster.singer.state import State
from meltano_dagster.storage.ledger import Ledger

# A loader that confirms each row must not be held up by its receipts.
_FREE_SECONDS = 0.25
_SHARE_OF_TIME = 0.05


@dataclass
class Issuer:
    """The writer of one part's receipts: at checkpoints, in case it is killed, and at its end."""

    ledger: Ledger
    plan: LoadPlan
    start: Start
    sent: SentRows
    _vouched: dict[str, int] = field(default_factory=dict)
    _started: float = field(default_factory=time.monotonic)
    _spent: float = 0.0

    def at_checkpoint(self) -> None:
        """Name the rows that the loader has confirmed. Nobody has looked, so all must be found."""
        now = time.monotonic()
        is_due = self._spent <= _FREE_SECONDS + (now - self._started) * _SHARE_OF_TIME
        if not (is_due and self.plan.moves_bookmarks):
            return
        receipts = {}
        for name in self.sent.streams:
            position = self.sent.vouched_for(name)
            if position > self._vouched.get(name, 0):
                self._vouched[name] = position
                route = self._routes.get(name) or self.start.part.routes.uncatalogued(name)
                empty = Receipt(route.place(name), filled={name: 0}, is_in_doubt=True)
                receipts[name] = self._naming_rows(empty, route, name, None, position)
        self._store({name: receipt for name, receipt in receipts.items() if receipt.rows}, [])
        self._spent += time.monotonic() - now

    def at_end(
        self, inspector: Inspector, landings: Sequence[Landing], account: Account, reached: State
    ) -> dict[str, str]:
        """Write each table's receipt. Return the streams whose earlier rows went meanwhile."""
        is_complete = account.error is None
        if not (self.plan.saves_state and (is_complete or account.sent.streams)):
            return {}
        receipts, gone = {}, {}
        for landing in landings:
            route = landing.route
            bookmark = bookmark_digest(route, {} if landing.loss else reached)
            bookmark = bookmark or bookmark_digest(route, self.start.policy.start)
            for name in route.loaded_as:
                finding = self.start.findings.get(name)
                left = self._left_alone(finding)
                if finding and left and _has_vanished(inspector, finding, left):
                    gone[route.id] = f"{finding.tables[0].table} was emptied during this load"
                if left and (route.id in gone or not _was_seen(finding, landing, name)):
                    # A row that was only read again must not pass for the earlier ones.
                    is_in_doubt = route.id in gone or bool(finding and finding.unseen)
                    receipts[name] = replace(
                        left,
                        bookmark=bookmark,
                        is_in_doubt=left.is_in_doubt or is_in_doubt,
                    )
                elif _was_seen(finding, landing, name):
                    before = None if is_complete else self.sent.vouched_for(name)
                    receipts[name] = self._new(landing, name, bookmark, before)
                else:
                    receipts[name] = Receipt(route.place(name), bookmark)
        if self.plan.one_off:  # One that goes with any bookmark would be taken for the usual run's.
            receipts = {name: each for name, each in receipts.items() if each.bookmark}
        self._store(receipts, [landing.route for landing in landings])
        return gone

    @cached_property
    def _routes(self) -> dict[str, StreamRoute]:
        return {name: route for route in self.start.part.routes for name in route.loaded_as}

    def _left_alone(self, finding: Finding | None) -> Receipt | None:
        """The earlier receipt, less the rows that this load has sent again or may have deleted."""
        if not (finding and finding.receipt and finding.receipt.filled):
            return None
        receipt, stream = finding.receipt, self.sent.streams.get(finding.name)
        if stream is None or self.sent.keys is None:
            return receipt
        if stream.deletions or stream.is_versioned:
            return replace(receipt, rows=())
        return replace(receipt, rows=self.sent.keys.not_sent(stream, receipt.rows))

    def _new(
        self, landing: Landing, name: str, bookmark: str | None, before: int | None
    ) -> Receipt:
        """The receipt of a table that was seen before the load, if it had to be, and after."""
        finding, stream = self.start.findings.get(name), self.sent.streams.get(name)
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
        receipt = self._naming_rows(
            receipt, landing.route, name, earlier, 0 if landing.loss else before
        )
        is_unchanged = finding and earlier and receipt.rows == earlier.rows
        return replace(receipt, erased=finding.missing) if finding and is_unchanged else receipt

    def _naming_rows(
        self,
        receipt: Receipt,
        route: StreamRoute,
        name: str,
        earlier: Receipt | None,
        before: int | None,
    ) -> Receipt:
        """The receipt with the newest rows sent `before` a position, or else the earlier ones."""
        stream, keys = self.sent.streams.get(name), self.sent.keys
        if earlier and not (stream and stream.rows):
            key, column = earlier.key, earlier.replication_key
            return replace(receipt, key=key, replication_key=column, rows=earlier.rows)
        if stream is None or keys is None:
            return receipt
        receipt = replace(
            receipt, key=stream.key_properties, replication_key=stream.replication_key
        )
        # Where the loader's own maps change a row, its key is not the one that was sent.
        if stream.schema or route.stream.replication_method == "FULL_TABLE":
            return receipt
        records = keys.latest(stream, before)
        if earlier and earlier.key == receipt.key:
            old = earlier.rows
        else:  # Even a load from scratch has only read again what other receipts name.
            named = {row for each in self.start.memory.receipts.get(name, ()) for row in each.rows}
            old = tuple(row for row in records if row in named)[:MOST_ROWS]
        return replace(receipt, rows=newest_rows(records, receipt.replication_key, old))

    def _store(self, receipts: Mapping[str, Receipt], routes: Sequence[StreamRoute]) -> None:
        """Keep these receipts, and the older ones whose bookmarks a run may still resume from."""
        stored = self.start.policy.stored
        states = [stored.state, *(aside.state or {} for aside in stored.aside.values())]
        all_routes = [*routes, *self.start.part.routes]
        live = {bookmark_digest(route, state) for route in all_routes for state in states}
        telling = {
            n: each for n, each in receipts.items() if each.place.address or each.filled is not None
        }
        if telling:
            remember(self.ledger, self.plan.state_id, lambda now: with_receipts(now, telling, live))


def _was_seen(finding: Finding | None, landing: Landing, name: str) -> bool:
    return name in landing.tables and not (finding and finding.unseen)


def _has_vanished(inspector: Inspector, finding: Finding, left: Receipt) -> bool:
    """Whether rows that were there before the load are gone, which its new rows would hide."""
    assert finding.receipt
    if finding.unseen or len(left.rows) <= max(finding.missing, 1):
        return False
    with suppress(CannotLookError):
        return count_missing(inspector, finding.name, left) == len(left.rows)
    return False
