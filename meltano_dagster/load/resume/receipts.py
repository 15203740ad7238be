"""Receipts of rows: which one goes with a bookmark, and what a load writes into the next."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from decimal import Decimal
from typing import Any

from msgspec.structs import replace

from meltano_dagster.load.plan.routes import StreamRoute
from meltano_dagster.load.stored.memory import LoadMemory, Receipt
from meltano_dagster.singer.exact_json import dump_json, parse_json
from meltano_dagster.singer.state import State, bookmark_of, is_position

MOST_ROWS = 20
# One row may have been erased on purpose, so one that is missing must prove nothing.
FEWEST_ROWS = 2
# Beside those of bookmarks that are stored, for `state rollback` to go back to.
_SPARE_RECEIPTS = 1

# A number, a time or a UUID. Any other text may be a name or an address, and is not stored.
_IMPERSONAL = re.compile(
    r"-?[\d.]+"
    r"|\d{4}-\d\d-\d\d([T ][\d:.]+ ?(Z|[+-][\d:]+)?)?"
    r"|[\da-f]{8}(-?[\da-f]{4}){3}-?[\da-f]{12}",
    re.ASCII | re.IGNORECASE,
)


def bookmark_digest(route: StreamRoute, state: State) -> str | None:
    """What ties a receipt to a stream's bookmark. None if the stream has none of its own."""
    bookmark = bookmark_of(state, route.id, route.stream.name, route.sent_as)
    if not is_position(bookmark):
        return None
    return hashlib.sha256(dump_json(_sorted(bookmark)).encode()).hexdigest()[:16]


def receipt_for(memory: LoadMemory, route: StreamRoute, name: str, state: State) -> Receipt | None:
    """The receipt of the bookmark that a stream has in a state, for one of its loaded names."""
    is_first = name == route.loaded_as[0]  # A new alias is a move, and a new copy is not.
    earlier = memory.receipts.get(route.sent_as, ()) if is_first else ()
    receipts = memory.receipts.get(name, earlier)
    place, digest = route.place(name), bookmark_digest(route, state)
    own = [receipt for receipt in receipts if digest and receipt.bookmark == digest]
    if own:
        return min(own, key=lambda receipt: receipt.place.is_other_than(place))
    return next((receipt for receipt in receipts if receipt.bookmark is None), None)


def with_receipts(
    memory: LoadMemory, receipts: Mapping[str, Receipt], stored_bookmarks: Collection[str | None]
) -> LoadMemory:
    """The memory with these receipts, less old ones whose bookmarks are no longer stored."""
    changed = dict(memory.receipts)
    for name, new in receipts.items():
        others = [old for old in changed.get(name, ()) if not _is_replaced(old, new)]
        spare = [old for old in others if old.bookmark not in stored_bookmarks]
        changed[name] = (new, *(old for old in others if old not in spare[_SPARE_RECEIPTS:]))
    return replace(memory, receipts=changed)


def _is_replaced(old: Receipt, new: Receipt) -> bool:
    is_same_place = not old.place.is_other_than(new.place)
    return old.bookmark is None or (is_same_place and old.bookmark == new.bookmark)


def newest_rows(
    records: Iterable[str], replication_key: str | None, earlier: Sequence[str]
) -> tuple[str, ...]:
    """The rows for a receipt: those that moved the bookmark, or else the `earlier` receipt's.

    `records` were sent, and come last first. One that was only read again is in any older copy of
    the table too, so it would prove nothing.
    """
    stored = (_storable(text, replication_key) for text in records)
    moved = [text for text in stored if text and text not in earlier]
    if replication_key:
        order = {text: _order(parse_json(text).get(replication_key)) for text in (*moved, *earlier)}
        oldest = min((order[text] for text in earlier), default=())
        moved = sorted((t for t in moved if order[t] > oldest), key=order.__getitem__, reverse=True)
    if not moved:
        return tuple(earlier)
    chosen = moved[:MOST_ROWS]
    chosen += earlier[: max(FEWEST_ROWS - len(chosen), 0)]
    return tuple(chosen) if len(chosen) >= FEWEST_ROWS else ()


def _storable(record: str, replication_key: str | None) -> str | None:
    """A row as a receipt may name it: with its key, or else by its replication value alone."""
    row = parse_json(record)
    if all(map(_is_impersonal, row.values())):
        return record
    if replication_key and _is_impersonal(row.get(replication_key)):
        return dump_json({replication_key: row[replication_key]})
    return None


def _is_impersonal(value: Any) -> bool:
    if isinstance(value, str):
        return _IMPERSONAL.fullmatch(value) is not None
    return isinstance(value, int | float | Decimal)


def _order(value: Any) -> tuple[Any, ...]:
    """A sort key for a replication value. One tap writes all its times in one way."""
    if isinstance(value, int | float | Decimal):
        return (1, value)
    return (0, value) if isinstance(value, str) else ()


def _sorted(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _sorted(value[key]) for key in sorted(value)}
    return list(map(_sorted, value)) if isinstance(value, list) else value
