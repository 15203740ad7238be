"""A few whole records of each stream that a loader is sent, to compare with their rows."""

from __future__ import annotations

import sqlite3
import sys
from collections.abc import Iterable, Sequence

import msgspec

from meltano_dagster.singer.block import Record

MOST_RECORDS = 200
_MOST_BYTES = 4_000_000


class WholeRecords:
    """The last record of each of the keys with the lowest hashes, by the stream's number."""

    def __init__(self, file: sqlite3.Connection) -> None:
        self._file = file
        self._cutoffs: dict[int, int] = {}
        file.execute(
            "CREATE TABLE whole (stream INTEGER, key BLOB, hash INTEGER, record BLOB, "
            "PRIMARY KEY (stream, key))"
        )

    def keep(
        self, stream: int, keys: Sequence[bytes], hashes: Sequence[int], records: Sequence[Record]
    ) -> None:
        cutoff = self._cutoffs.get(stream, sys.maxsize)
        if min(hashes) >= cutoff:
            return
        chosen = (
            (stream, key, each, msgspec.json.encode(record))
            for key, each, record in zip(keys, hashes, records, strict=True)
            if each < cutoff
        )
        self._file.executemany("INSERT OR REPLACE INTO whole VALUES (?, ?, ?, ?)", chosen)
        sql = "SELECT hash FROM whole WHERE stream = ? ORDER BY hash LIMIT 1 OFFSET ?"
        if beyond := self._file.execute(sql, (stream, MOST_RECORDS)).fetchone():
            self._cutoffs[stream] = beyond[0]
            self._file.execute(
                "DELETE FROM whole WHERE stream = ? AND hash >= ?", (stream, *beyond)
            )

    def forget(self, stream: int, keys: Iterable[bytes]) -> None:
        gone = ((stream, key) for key in keys)
        self._file.executemany("DELETE FROM whole WHERE stream = ? AND key = ?", gone)

    def start_again(self, stream: int) -> None:
        if self._file.execute("DELETE FROM whole WHERE stream = ?", (stream,)).rowcount:
            self._cutoffs[stream] = sys.maxsize  # What follows is only a part of the stream.

    def of(self, stream: int) -> tuple[list[str], bool]:
        """A stream's records as JSON, and whether they are only a sample."""
        records: list[str] = []
        room = _MOST_BYTES
        sql = "SELECT record FROM whole WHERE stream = ? ORDER BY hash"
        for (record,) in self._file.execute(sql, (stream,)):
            if room < 0:
                return records, True
            room -= len(record)
            records.append(record.decode(errors="replace"))
        return records, stream in self._cutoffs
