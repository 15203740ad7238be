"""The source's end of a direct copy: the requests that read a stream beside tap-postgres.

A stream's rows are split by key. The plugins load a *sample*: the newest rows, and those with an
unusual value. The *bulk* is all the others, read from a snapshot that is taken after the tap has
ended, so no row of it is older than the bookmark that the tap wrote.
"""

from __future__ import annotations

import json
import queue
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from ..database import quoted
from ..keys import CannotLookError
from ..tap import Tap
from .source_table import Json, SourceTable, as_text, opened

_NEWEST_ROWS = 200
_MOST_UNUSUAL_ROWS = 1000
_CHECKED_ROWS = 1000
_CHECKED_BYTES = 4 * 2**20
_BATCH_BYTES = 2 * 2**20
_BATCH_SECONDS = 0.5
# Enough for the writer to be busy while the rows to check are read, after the last batch.
_BATCHES_AHEAD = 12

# What the thread that reads has ready. One stream is read at a time.
_ready: queue.Queue[Json | Exception] = queue.Queue(maxsize=_BATCHES_AHEAD)


def small_tables(tap: Tap, tables: Sequence[Sequence[str]], rows: int) -> list[bool]:
    """Whether each table, by schema and name, is too small on disk to have so many rows."""
    found = tap.query(
        "SELECT coalesce(relkind = 'r' AND NOT relhassubclass "
        "AND pg_relation_size(c.oid) < %s, false) "
        "FROM unnest(%s::text[]) WITH ORDINALITY AS given (name, place) "
        "LEFT JOIN pg_catalog.pg_class AS c ON c.oid = to_regclass(name) ORDER BY place",
        rows * 28,  # A row's header, and the pointer to it.
        [".".join(map(quoted, table)) for table in tables],
    )
    return [is_small for (is_small,) in found]


def layout_if_large(tap: Tap, stream: Json, rows: int) -> Json | None:
    """A stream's layout, if so many of its rows wait. This raises unless they can be copied."""
    with opened(tap, stream) as table:
        head = f"SELECT FROM {table.waiting} LIMIT {rows:d}"
        return table.layout if table.value(f"SELECT count(*) FROM ({head}) AS t") == rows else None


def choose_sample(tap: Tap, stream: Json) -> Json:
    with opened(tap, stream) as table:
        clause = table.with_keys(_sample_keys(table))
        table.require_that_it_narrows(clause)
        digests = table.rows(f"SELECT {table.digest} FROM {table.waiting} WHERE {clause}")
        [plan] = table.value(f"EXPLAIN (FORMAT JSON) SELECT FROM {table.waiting}")
        return {
            "clause": clause,
            "clause_for_tap": as_text(clause),
            "digests": [digest for (digest,) in digests],
            "null_keys": table.count_null_keys(),
            "expected_rows": int(plan["Plan"]["Plan Rows"]),
        }


def write_sample(tap: Tap, sample: Json, style: Json, path: str) -> int:
    """Write the rows of the sample that show how the plugins store values, and count them."""
    with opened(tap, sample["stream"]) as table, Path(path).open("wb") as file:
        is_unchanged = f"{table.digest} = ANY ({table.literal(sample['digests'])})"
        condition = f"{sample['clause']} AND {is_unchanged} AND NOT {table.unusual}"
        return table.copy(_unless_logged(table, sample, condition), style, file)


def read_bulk(tap: Tap, folder: str, sample: Json, style: Json) -> None:
    """Begin to write the bulk in batches. It ends with its `rows`, and some as `records`."""

    def read(table: SourceTable) -> Json:
        in_bulk = _unless_logged(table, sample, f"NOT {sample['clause']}")
        batches = _Batches(folder)
        rows = table.copy(in_bulk, style, batches)
        batches.flush()
        share = min(_CHECKED_ROWS / max(rows, 1), _CHECKED_BYTES / max(batches.total_bytes, 1))
        checked, records = f"(random() < {share:.12f} OR {table.unusual}) AND {in_bulk}", []
        for line, is_unusual in table.record_messages(checked):
            if is_unusual:
                raise CannotLookError("a row was given an unusual value during the load")
            records.append(line)
        return {"rows": rows, "records": records}

    _begin(tap, sample["stream"], read)


def read_all(tap: Tap, folder: str, stream: Json, style: Json, most_keys: int) -> None:
    """Begin to write the usual rows in batches. It ends with their `rows`, and the other `keys`."""

    def read(table: SourceTable) -> Json:
        batches = _Batches(folder)
        rows = table.copy(f"NOT {table.unusual}", style, batches)
        batches.flush()
        unusual = f"SELECT {table.key_texts} FROM {table.waiting} WHERE {table.unusual}"
        return {"rows": rows, "keys": table.rows(f"{unusual} LIMIT {most_keys:d}")}

    _begin(tap, stream, read)


def next_batch(_: Tap) -> Json:
    """The path of the next `batch` of the reading that was begun, or else what that ends with."""
    found = _ready.get()
    if isinstance(found, Exception):
        raise found
    return found


def write_messages(tap: Tap, stream: Json, keys: Sequence[Sequence[str]], path: str) -> None:
    """Write the messages that the tap would send of the rows with these keys."""
    with opened(tap, stream) as table, Path(path).open("w", encoding="utf-8") as file:
        file.writelines(table.schema_messages())
        if keys:
            records = table.record_messages(table.with_keys(json.dumps(keys)))
            file.writelines(line for line, _ in records)


def _sample_keys(table: SourceTable) -> str:
    """The keys of the rows with an unusual value and of the newest others, as JSON."""
    key = ", ".join(map(quoted, table.key))
    newest = f", {quoted(table.replication_key)} DESC NULLS LAST" if table.replication_key else ""
    rows = table.rows(
        f"SELECT _sdc_unusual, {table.key_texts} FROM ("
        f"SELECT {table.unusual} AS _sdc_unusual, {key} FROM {table.waiting} "
        f"ORDER BY 1 DESC{newest} LIMIT {_MOST_UNUSUAL_ROWS + _NEWEST_ROWS}) AS t"
    )
    unusual = [row[1:] for row in rows if row[0]]
    if len(unusual) > _MOST_UNUSUAL_ROWS:
        raise CannotLookError(f"over {_MOST_UNUSUAL_ROWS:,} of its rows have an unusual value")
    return json.dumps(unusual + [row[1:] for row in rows if not row[0]][:_NEWEST_ROWS])


def _unless_logged(table: SourceTable, sample: Json, condition: str) -> str:
    """Leave out the rows that the plugins have loaded from the log of changes."""
    keys = sample["logged_keys"]
    return f"{condition} AND NOT {table.with_keys(keys)}" if keys != "[]" else condition


def _begin(tap: Tap, stream: Json, read: Callable[[SourceTable], Json]) -> None:
    """Read in a thread, from one snapshot. What it ends with is given once that has ended."""

    def run() -> None:
        try:
            with opened(tap, stream) as table:
                if table.layout != stream["layout"]:
                    raise CannotLookError("its columns changed during the run")
                last = read(table)
            _ready.put(last)
        except Exception as error:  # noqa: BLE001  (`next_batch` raises it.)
            _ready.put(error)

    threading.Thread(target=run, daemon=True).start()


class _Batches:
    """A file for psycopg2, which writes one row at a time. It waits while the writer is behind."""

    def __init__(self, folder: str) -> None:
        self.total_bytes = 0
        self._folder, self._rows = folder, bytearray()
        self._due = time.monotonic() + _BATCH_SECONDS

    def write(self, row: bytes) -> None:
        self._rows += row
        if len(self._rows) >= _BATCH_BYTES or time.monotonic() > self._due:
            self.flush()

    def flush(self) -> None:
        if self._rows:
            path = Path(self._folder, f"from-byte-{self.total_bytes}")
            self.total_bytes += path.write_bytes(self._rows)
            self._rows.clear()
            _ready.put({"batch": str(path)})
        self._due = time.monotonic() + _BATCH_SECONDS
