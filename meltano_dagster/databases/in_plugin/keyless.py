"""A whole table with no key against its source. A row is then known by all of its values."""

from __future__ import annotations

import datetime as dt
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import itemgetter
from typing import Any

from .comparison import Judges
from .database import Scan
from .keys import UTC
from .loaders import Json
from .rows import DELETED_AT, Table

_COUNTS = """
SELECT total(sent), total(stored), total(max(sent - stored, 0)),
    total(stored * (sent = 0)), total(max(stored - sent, 0) * (sent > 0))
FROM (SELECT total(is_sent) AS sent, total(NOT is_sent) AS stored FROM outlines GROUP BY digest)
"""
_NAMES = ("at_source", "at_destination", "missing", "deleted", "duplicates")


def compare_without_key(
    table: Table,
    scan: Scan,
    judges: Judges,
    records: Callable[[], Iterable[Json]],
    scratch: sqlite3.Connection,
) -> tuple[Json, dict[str, str]]:
    """Count the rows that only one side has, and give why some columns were left out.

    A changed row is one missing and one deleted.
    """
    inexact: dict[str, str] = {}

    def digests(rows: Iterable[Sequence[Any]], zone: dt.tzinfo | None) -> Iterator[tuple[int]]:
        for row in rows:
            outlines = []
            for (name, judge), value in zip(judges.items(), row):  # noqa: B905
                try:
                    outlines.append(None if name in inexact else judge.outline(value, zone))
                except ValueError:
                    inexact[name] = "with no key, its values cannot be matched exactly"
            yield (hash(repr(outlines)),)

    def counts(zone: dt.tzinfo | None) -> Json:
        known = len(inexact)
        scratch.execute("DELETE FROM outlines")
        sent = (list(map(each.get, judges)) for each in records() if not each.get(DELETED_AT))
        stored = table.database.rows(scan) if table.columns else ()
        scratch.executemany("INSERT INTO outlines VALUES (?, 1)", digests(sent, zone))
        scratch.executemany("INSERT INTO outlines VALUES (?, 0)", digests(stored, UTC))
        if len(inexact) > known:  # The earlier digests have a column that the later ones lack.
            return counts(zone)
        return dict(zip(_NAMES, map(int, scratch.execute(_COUNTS).fetchone())))  # noqa: B905

    scratch.execute("CREATE TABLE outlines (digest INTEGER, is_sent INTEGER)")
    results = []
    for zone in table.database.zones():
        results.append(counts(zone))
        if not results[-1]["missing"]:
            break
    return min(results, key=itemgetter("missing")), inexact
