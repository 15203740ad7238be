"""All the records of a source against all the rows of a table, for `verify`.

The records come from files, and the table is read once, into a file of its own. So memory stays
flat, and no index is needed.
"""

from __future__ import annotations

import itertools
import math
import pickle
import re
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from .comparison import Judges, RowComparison, in_the_best_zone, judges_of_values
from .database import Database, Keys, Scan, batches
from .findings import DIFFERENT, MISSING, PENDING, Findings
from .keyless import compare_without_key
from .keys import CannotLookError, Key, canonicals
from .loaders import Json, Loader, Output
from .rows import DELETED_AT, Table
from .values import is_after, parse_json

_BATCH_BYTES = 300_000


class _Batch(NamedTuple):
    """Some lines of a stream's file, and what the loader would make of them for one table."""

    stream: Json
    lines: Sequence[int]
    records: Sequence[Json]
    output: Output


def compare_table(
    loader: Loader,
    database: Database,
    name: str,
    streams: Sequence[Json],
    folder: Path,
    repairs: bool,
) -> Json:
    """Compare a table with the `StreamFile`s that fill it, and leave the findings in `folder`."""
    read = partial(_batches, loader, name, streams)
    outputs = [batch.output for batch in read(with_records=False)]
    in_all = [p for p in outputs[0].properties if all(p in each.properties for each in outputs)]
    first = outputs[0]._replace(properties=in_all)
    table = Table(loader, database, first.name)
    table.require_to_be_known()
    volatile = [column for each in streams for column in each["volatile"]]
    judges, left_out = judges_of_values(table, first, volatile)
    key = table.key(first.key_properties) if table.columns else []
    columns = [judge.column for judge in judges.values()]
    scan = Scan(table.name, key, columns, table.named(DELETED_AT), max(map(_row_bytes, streams)))

    with _scratch(folder / "rows.db") as scratch:
        if first.key_properties:
            stored = _StoredRows(scratch, table, scan, streams[0]["suspects"])
            findings = Findings(scratch)
            inexact = _compare_by_key(read, stored, judges, findings)
            result = findings.summary(stored.count())
            findings.write_deleted(folder, scan)
            if repairs:
                findings.write_repair(folder)
        else:
            records = lambda: (each for batch in read() for each in batch.output.records)  # noqa: E731
            result, inexact = compare_without_key(table, scan, judges, records, scratch)
    return result | {
        "has_key": bool(first.key_properties),
        "can_mark": scan.unless is not None,
        "left_out": left_out | inexact,
    }


def _compare_by_key(
    read: Callable[[], Iterator[_Batch]], stored: _StoredRows, judges: Judges, findings: Findings
) -> dict[str, str]:
    """Note all that is wrong, and give why some columns were not compared in every row."""
    tried = []

    def run(comparison: RowComparison) -> None:
        tried.append(comparison)
        findings.clear()
        stored.unmatch_all()
        for batch in read():
            _compare_batch(batch, comparison, stored, findings)
        if unreadable := comparison.speller.unreadable:
            raise CannotLookError(f"{unreadable} of its keys are null or of another type")

    best = in_the_best_zone(stored.table, stored.key, judges, run)
    if best is not tried[-1]:  # Only the last run's findings are kept.
        run(best)
    findings.note_deleted(stored.unmatched())
    return best.unreadable


def _compare_batch(
    batch: _Batch, comparison: RowComparison, stored: _StoredRows, findings: Findings
) -> None:
    output, stream = batch.output, batch.stream
    try:
        last_places = dict(zip(output.keys, itertools.count()))
    except TypeError:
        raise CannotLookError("some of its keys are objects or arrays") from None
    gone = [key for key, place in last_places.items() if output.records[place].get(DELETED_AT)]
    for key in gone:
        del last_places[key]
    keys, places = list(last_places), list(last_places.values())
    comparison.speller.find(gone, stored.unmatch)
    wrong = comparison.compare(keys, [output.records[place] for place in places], stored.match)
    findings.forget(gone + keys if stored.has_matched_twice else gone)

    for number, columns in wrong.items():
        origin = output.places[places[number]]
        kind = DIFFERENT if columns else MISSING
        if is_after(batch.records[origin].get(stream["replication_key"]), stream["bookmark"]):
            kind = PENDING
        findings.note(keys[number], kind, columns, stream["file"], batch.lines[origin])


def _batches(
    loader: Loader, table: str, streams: Sequence[Json], with_records: bool = True
) -> Iterator[_Batch]:
    for stream in streams:
        pieces = _pieces(Path(stream["file"])) if with_records else iter([([], [])])
        schema = parse_json(stream["schema"])
        for lines, records in pieces:
            for output in loader.mapped(stream["name"], schema, stream["key_properties"], records):
                if str(loader.table(output.name)) == table:
                    yield _Batch(stream, lines, records, output)


def _row_bytes(stream: Json) -> int:
    """The size to allow for a row. Long ones may stand together, so it is above the average."""
    path = Path(stream["file"])
    with path.open("rb") as file:
        first = len(file.readline())  # Its schema.
        longest = max(map(len, file), default=first)
    return math.isqrt(longest * path.stat().st_size // max(stream["rows"], 1))


def _pieces(path: Path) -> Iterator[tuple[list[int], list[Json]]]:
    """The records in a file of RECORD and SCHEMA messages, with the numbers of their lines."""
    start = 0
    with path.open("rb") as file:
        while texts := file.readlines(_BATCH_BYTES):
            messages = parse_json(f"[{b','.join(texts).decode(errors='replace')}]")
            lines = [n for n, message in enumerate(messages, start) if "record" in message]
            yield lines, [message["record"] for message in messages if "record" in message]
            start += len(texts)


def _rows_with_keys(database: Database, scan: Scan, keys: Keys) -> Iterator[Key]:
    """Those rows of a scan that have these keys."""
    more = [*scan.more, scan.unless] if scan.unless else scan.more
    for some in batches(keys, scan.rows_at_once):
        for row in database.find(scan.table, scan.key, more, some):
            if not (scan.unless and row[-1]):
                yield row[: len(scan.key) + len(scan.more)]


class _StoredRows:
    """The rows of a table that are not marked as deleted, and which a record has matched."""

    def __init__(
        self, file: sqlite3.Connection, table: Table, scan: Scan, suspects: Json | None
    ) -> None:
        self.table, self.key = table, scan.key
        self._file = file
        self._rows = 0
        file.execute("CREATE TABLE stored (key TEXT, row BLOB)")
        rows: Iterator[Key] = iter(())
        self._equal_rows = suspects["equal_rows"] if suspects else 0
        if suspects:
            rows = _rows_with_keys(table.database, scan, suspects["keys"])
        elif table.columns:
            rows = table.database.rows(scan)
        while some := list(itertools.islice(rows, scan.rows_at_once)):
            entries = zip(canonicals(scan.key, some), map(pickle.dumps, some))  # noqa: B905
            file.executemany("INSERT INTO stored VALUES (?, ?)", entries)
            self._rows += len(some)
        table.database.rest()
        file.execute("CREATE INDEX by_key ON stored (key)")
        self.unmatch_all()

    def count(self) -> int:
        [(keys,)] = self._file.execute("SELECT count(DISTINCT key) FROM stored")
        return int(keys + self._equal_rows)

    def match(self, keys: Keys) -> list[Key]:
        found, bits = self._find(keys), self._bits
        for number, _ in found:
            if bits[number >> 3] & (1 << (number & 7)):
                self.has_matched_twice = True
            bits[number >> 3] |= 1 << (number & 7)
        return [pickle.loads(row) for _, row in found]

    def unmatch(self, keys: Keys) -> list[Key]:
        found = self._find(keys)
        for number, _ in found:
            self._bits[number >> 3] &= ~(1 << (number & 7))
        return [pickle.loads(row) for _, row in found]

    def unmatch_all(self) -> None:
        self._bits = bytearray(self._rows // 8 + 1)
        self.has_matched_twice = False
        """Whether the source repeats keys, so that a later record may undo a finding."""

    def unmatched(self) -> Iterator[tuple[str, Key]]:
        """The key of each row that no record has matched, as text and as it is stored."""
        sql = "SELECT rowid, key, row FROM stored WHERE rowid >= ? AND rowid < ?"
        for run in re.finditer(b"[^\xff]+", bytes(self._bits)):
            for number, text, row in self._file.execute(sql, [run.start() * 8, run.end() * 8]):
                if not self._bits[number >> 3] & (1 << (number & 7)):
                    yield text, pickle.loads(row)[: len(self.key)]

    def _find(self, keys: Keys) -> list[tuple[int, bytes]]:
        found: list[tuple[int, bytes]] = []
        for some in batches(canonicals(self.key, keys), 900):
            sql = f"SELECT rowid, row FROM stored WHERE key IN ({','.join('?' * len(some))})"
            found += self._file.execute(sql, some)
        return found


@contextmanager
def _scratch(path: Path) -> Iterator[sqlite3.Connection]:
    """A file that is gone however the comparison ends, so that only one table takes room."""
    file = sqlite3.connect(path)
    try:
        file.executescript("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF")
        yield file
    finally:
        file.close()
        path.unlink()
