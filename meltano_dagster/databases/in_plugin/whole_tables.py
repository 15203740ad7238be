"""All the records of a source against all the rows of a table, for `verify`.

The records come from files, and the table is read once, into a file of its own. So memory stays
flat, and no index is needed. What is found goes into a third file, for a repair to work from.
"""

from __future__ import annotations

import datetime as dt
import itertools
import json
import math
import pickle
import re
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from .database import Database, Keys, Mark, Scan, batches
from .keyless import compare_without_key
from .keys import UTC, CannotLookError, Key, Speller, canonicals
from .loaders import Json, Loader, Output
from .rows import DELETED_AT, Match, RowComparison, Table, keys_of
from .values import is_after, parse_json

_BATCH_BYTES = 300_000
_EXAMPLES = 10
_MISSING, _DIFFERENT, _PENDING = "missing", "different", "pending"


class _Batch(NamedTuple):
    """Some lines of a stream's file, and what the loader would make of them for one table."""

    stream: Json
    lines: Sequence[int]
    records: Sequence[Json]
    output: Output


def compare_table(
    loader: Loader, database: Database, name: str, streams: Sequence[Json], folder: Path
) -> Json:
    """Compare a table with the `StreamFile`s that fill it, and note the findings in `folder`."""
    read = partial(_batches, loader, name, streams)
    outputs = [batch.output for batch in read(with_records=False)]
    in_all = [p for p in outputs[0].properties if all(p in each.properties for each in outputs)]
    first = outputs[0]._replace(properties=in_all)
    table = Table(loader, database, first.name)
    table.require_to_be_known()
    comparison = RowComparison(table, first, [n for each in streams for n in each["volatile"]])
    size = max(map(_row_bytes, streams))
    with _temporary(folder / "rows.db") as scratch:
        if not first.key_properties:
            records = lambda: (batch.output.records for batch in read())  # noqa: E731
            result = compare_without_key(table, comparison, records, size, scratch)
        else:
            key = table.key(first.key_properties) if table.columns else []
            scan = Scan(table.name, key, comparison.columns, table.named(DELETED_AT), size)
            stored = _StoredRows(scratch, table, scan, streams[0]["suspects"])
            with closing(_Findings(folder, name)) as findings:
                result = _compare_by_key(read, stored, comparison, findings)
    return result | {
        "has_key": bool(first.key_properties),
        "can_mark": table.named(DELETED_AT) is not None,
        "left_out": comparison.left_out if table.columns else {},
    }


def write_repair(names: Sequence[str], files: Mapping[str, str], path: Path) -> int:
    """Copy the records that were found wrong in these tables to a file, and count them."""
    sql = "SELECT line, name FROM wrong WHERE stream = ? AND kind != ? ORDER BY line"
    tables, count = set(names), 0
    with closing(sqlite3.connect(path.parent / "findings.db")) as findings, path.open("wb") as out:
        for stream, file in files.items():
            wrong = findings.execute(sql, [stream, _PENDING])
            numbers = (line for line, name in wrong if name in tables)
            for message in _with_schemas(Path(file), numbers):
                out.write(message)
                count += 1
    return count


def _with_schemas(path: Path, numbers: Iterator[int]) -> Iterator[bytes]:
    """The records on some lines of a file, each after any schema that has come since the last."""
    wanted = (number for number, _ in itertools.groupby(numbers))
    next_wanted, schema = next(wanted, None), b""
    with path.open("rb") as file:
        for number, line in enumerate(file):
            if number == next_wanted:
                yield schema + line
                next_wanted, schema = next(wanted, None), b""
            elif b'"schema"' in line and "record" not in parse_json(line.decode(errors="replace")):
                schema = line


def erase_deleted(database: Database, names: Sequence[str], folder: Path, marks: bool) -> None:
    """Remove or mark the rows of these tables that were found deleted, all or none of them."""
    now = f"{dt.datetime.now(UTC):%Y-%m-%d %H:%M:%S.%f}"
    with closing(sqlite3.connect(folder / "findings.db")) as file:
        for name in names:
            [(place,)] = file.execute("SELECT place FROM tables WHERE name = ?", [name])
            table, key, deleted_at = pickle.loads(place)
            mark = None
            if marks:
                has_offset = deleted_at.kind in ("instant", "text")
                mark = Mark(deleted_at, f"{now}+00:00" if has_offset else now)
            rows = file.execute("SELECT key FROM deleted WHERE name = ?", [name])
            while some := rows.fetchmany(5000):
                database.erase(table, key, [pickle.loads(each) for (each,) in some], mark)
    database.commit()


def _compare_by_key(
    read: partial[Iterator[_Batch]],
    stored: _StoredRows,
    comparison: RowComparison,
    findings: _Findings,
) -> Json:
    tried: list[Speller] = []

    def attempt(speller: Speller) -> Match:
        tried.append(speller)
        findings.clear()
        stored.unmatch_all()
        for batch in read():
            _compare_batch(batch, speller, stored, comparison, findings)
        if speller.unreadable:
            raise CannotLookError(f"{speller.unreadable} of its keys are null or of another type")
        return Match(speller, *findings.without_and_with_rows(), found={})

    best = stored.table.in_the_best_zone(stored.key, attempt)
    if best.speller is not tried[-1]:  # Only the last attempt's findings are kept.
        attempt(best.speller)
    findings.note_deleted(stored)
    result, at_destination = findings.summary(), stored.count()
    at_source = at_destination - result["deleted"] + best.missing
    return result | {"at_source": at_source, "at_destination": at_destination}


def _compare_batch(
    batch: _Batch,
    speller: Speller,
    stored: _StoredRows,
    comparison: RowComparison,
    findings: _Findings,
) -> None:
    output = batch.output
    try:
        last_places = dict(zip(keys_of(output), itertools.count()))
    except TypeError:
        raise CannotLookError("some of its keys are objects or arrays") from None
    gone = [key for key, place in last_places.items() if output.records[place].get(DELETED_AT)]
    for key in gone:
        del last_places[key]
    keys, places = list(last_places), list(last_places.values())
    found = {}
    if stored.key:
        speller.find(gone, stored.unmatch)
        found = speller.find(keys, stored.match)
    findings.forget(gone + keys if stored.has_matched_twice else gone)

    wrong = comparison.differences([output.records[place] for place in places], found)
    if len(found) < len(keys):
        wrong |= {number: [] for number in range(len(keys)) if number not in found}
    for number, columns in wrong.items():
        origin = output.places[places[number]]
        value = batch.records[origin].get(batch.stream["replication_key"])
        kind = _DIFFERENT if columns else _MISSING
        if is_after(value, batch.stream["bookmark"]):
            kind = _PENDING
        findings.note(keys[number], kind, columns, batch.stream["stream"], batch.lines[origin])


def _batches(
    loader: Loader, table: str, streams: Sequence[Json], with_records: bool = True
) -> Iterator[_Batch]:
    for stream in streams:
        pieces = _pieces(Path(stream["file"])) if with_records else iter([([], [])])
        schema = parse_json(stream["schema"])
        for lines, records in pieces:
            for output in loader.mapped(
                stream["stream"], schema, stream["key_properties"], records
            ):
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


class _Findings:
    """The records of one table that are wrong, and its rows that are deleted at the source."""

    def __init__(self, folder: Path, table: str) -> None:
        self._table = table
        self._file = _scratch(folder / "findings.db")
        self._file.executescript(
            "CREATE TABLE IF NOT EXISTS wrong (name, key, kind, columns, stream, line, "
            "PRIMARY KEY (name, key)); CREATE TABLE IF NOT EXISTS tables (name PRIMARY KEY, place);"
            "CREATE TABLE IF NOT EXISTS deleted (name, text, key, PRIMARY KEY (name, text))"
        )

    def clear(self) -> None:
        for kind in ("wrong", "deleted", "tables"):
            self._run(f"DELETE FROM {kind} WHERE name = ?")

    def note(self, key: Key, kind: str, columns: Sequence[str], stream: str, line: int) -> None:
        sql = "INSERT OR REPLACE INTO wrong VALUES (?, ?, ?, ?, ?, ?)"
        self._run(sql, _text(key), kind, json.dumps(columns), stream, line)

    def forget(self, keys: Iterable[Key]) -> None:
        each = ((self._table, _text(key)) for key in keys)
        self._file.executemany("DELETE FROM wrong WHERE name = ? AND key = ?", each)

    def note_deleted(self, stored: _StoredRows) -> None:
        place = (stored.table.name, stored.key, stored.table.named(DELETED_AT))
        self._run("INSERT INTO tables VALUES (?, ?)", pickle.dumps(place))
        each = ((self._table, text, pickle.dumps(key)) for text, key in stored.unmatched())
        self._file.executemany("INSERT OR IGNORE INTO deleted VALUES (?, ?, ?)", each)

    def without_and_with_rows(self) -> tuple[int, int]:
        sql = "SELECT total(columns = '[]'), total(columns != '[]') FROM wrong WHERE name = ?"
        [(without, with_rows)] = self._run(sql)
        return int(without), int(with_rows)

    def summary(self) -> Json:
        kinds: Counter[str] = Counter()
        columns: Counter[str] = Counter()
        sql = "SELECT kind, columns, count(*) FROM wrong WHERE name = ? GROUP BY kind, columns"
        for kind, names, rows in self._run(sql):
            kinds[kind] += rows
            columns.update(dict.fromkeys(json.loads(names), rows) if kind == _DIFFERENT else {})
        deleted = self._run("SELECT text FROM deleted WHERE name = ? LIMIT ?", _EXAMPLES)
        return {
            **kinds,
            "different_columns": dict(columns.most_common()),
            "deleted": self._run("SELECT count(*) FROM deleted WHERE name = ?").fetchone()[0],
            "missing_keys": self._examples(_MISSING),
            "different_keys": self._examples(_DIFFERENT),
            "deleted_keys": [text.split("\x1f") for (text,) in deleted],
        }

    def close(self) -> None:
        self._file.commit()
        self._file.close()

    def _examples(self, kind: str) -> list[list[str]]:
        sql = "SELECT key FROM wrong WHERE name = ? AND kind = ? ORDER BY line LIMIT ?"
        return [json.loads(key) for (key,) in self._run(sql, kind, _EXAMPLES)]

    def _run(self, sql: str, *values: object) -> sqlite3.Cursor:
        return self._file.execute(sql, (self._table, *values))


def _text(key: Key) -> str:
    return json.dumps(list(map(str, key)))


@contextmanager
def _temporary(path: Path) -> Iterator[sqlite3.Connection]:
    """A file that the next table will not meet, however this one's comparison ends."""
    with closing(_scratch(path)) as file:
        try:
            yield file
        finally:
            path.unlink()


def _scratch(path: Path) -> sqlite3.Connection:
    file = sqlite3.connect(path)
    file.executescript("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF")
    return file
