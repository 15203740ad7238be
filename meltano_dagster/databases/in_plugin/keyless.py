"""A whole table with no key against its source. A row is then known by all of its values."""

from __future__ import annotations

import datetime as dt
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from operator import itemgetter
from typing import Any

from .database import Scan
from .keys import UTC
from .loaders import Json
from .rows import DELETED_AT, RowComparison, Table
from .values import Judge

_COUNTS = """
SELECT total(sent), total(stored), total(max(sent - stored, 0)),
    total(stored * (sent = 0)), total(max(stored - sent, 0) * (sent > 0))
FROM (SELECT total(is_sent) AS sent, total(NOT is_sent) AS stored FROM outlines GROUP BY digest)
"""
_NAMES = ("at_source", "at_destination", "missing", "deleted", "duplicates")


def compare_without_key(
    table: Table,
    comparison: RowComparison,
    batches: Callable[[], Iterable[Sequence[Json]]],
    size: int,
    scratch: sqlite3.Connection,
) -> Json:
    """Count the rows that only one side has. A changed row is one missing and one deleted."""
    judges = dict(comparison.judges)

    def attempt(zone: dt.tzinfo | None) -> Json:
        scratch.execute("DELETE FROM outlines")
        records = (each for some in batches() for each in some if not each.get(DELETED_AT))
        sent = _digests(judges, ([each.get(name) for name in judges] for each in records), zone)
        scratch.executemany("INSERT INTO outlines VALUES (?, 1)", sent)
        if table.columns:
            columns = [judge.column for judge in judges.values()]
            rows = table.database.rows(Scan(table.name, [], columns, table.named(DELETED_AT), size))
            scratch.executemany("INSERT INTO outlines VALUES (?, 0)", _digests(judges, rows, UTC))
        return dict(zip(_NAMES, map(int, scratch.execute(_COUNTS).fetchone())))  # noqa: B905

    def best() -> Json:
        results = []
        for zone in table.database.zones():
            results.append(attempt(zone))
            if not results[-1]["missing"]:
                break
        return min(results, key=itemgetter("missing"))

    scratch.execute("CREATE TABLE outlines (digest INTEGER, is_sent INTEGER)")
    while True:
        try:
            return best()
        except _InexactError as error:
            [name] = error.args
            table.database.rest()
            del judges[name]
            comparison.left_out[name] = "with no key, its values cannot be matched exactly"


class _InexactError(Exception):
    """The name of a property with a value that has no one outline."""


def _digests(
    judges: Mapping[str, Judge], rows: Iterable[Sequence[Any]], zone: dt.tzinfo | None
) -> Iterator[tuple[int]]:
    for row in rows:
        outlines = []
        for (name, judge), value in zip(judges.items(), row):  # noqa: B905
            try:
                outlines.append(judge.outline(value, zone))
            except ValueError:
                raise _InexactError(name) from None
        yield (hash(repr(outlines)),)
