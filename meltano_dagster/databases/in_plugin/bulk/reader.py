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

_CHECKED_ROWS = 1000
_CHECKED_BYTES = 4 * 2**20
_BATCH_BYTES = 4 * 2**20
_BATCH_SECONDS = 0.5
# In COPY's binary format the first row comes with a header, and the last is followed by a trailer.
_BINARY_START, _BINARY_END = b"PGCOPY\n\xff\r\n" + bytes(9), b"\xff\xff"

# What the thread that reads has ready. One stream is read at a time.
_ready: queue.Queue[Json | Exception] = queue.Queue(maxsize=2)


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
        count = table.value(
            f"SELECT count(*) FROM (SELECT FROM {table.waiting} LIMIT {rows:d}) AS t"
        )
        return table.layout if count == rows else None


def choose_sample(tap: Tap, stream: Json) -> Json:
    with opened(tap, stream) as table:
        clause = table.sample_clause()
        table.require_that_it_narrows(clause)
        digests = table.rows(f"SELECT {table.digest} FROM {table.waiting} WHERE {clause}")
        return {
            "clause": clause,
            "clause_for_tap": as_text(clause),
            "digests": [digest for (digest,) in digests],
            "null_keys": table.count_null_keys(),
            "expected_rows": table.estimate(),
        }


def write_sample(
    tap: Tap, stream: Json, style: Json, path: str, sample: Json, changed_keys: Sequence[str]
) -> int:
    """Write the rows of the sample that show how the plugins store values, and count them."""
    with opened(tap, stream) as table, Path(path).open("wb") as file:
        is_unchanged = f"{table.digest} = ANY ({table.literal(sample['digests'])})"
        condition = f"{sample['clause']} AND {is_unchanged} AND NOT {table.unusual}"
        return table.copy(_without(table, condition, changed_keys), style, file)


def read_bulk(
    tap: Tap, stream: Json, style: Json, folder: str, sample: Json, changed_keys: Sequence[str]
) -> None:
    """Begin to write each `batch` of the bulk, and then some of its rows as `records`."""

    def read(table: SourceTable) -> Json:
        in_bulk = _without(table, f"NOT {sample['clause']}", changed_keys)
        rows, size = _copy_in_batches(table, in_bulk, style, folder)
        share = min(_CHECKED_ROWS / max(rows, 1), _CHECKED_BYTES / max(size, 1))
        checked = f"(random() < {share:.12f} OR {table.unusual}) AND {in_bulk}"
        path, rows = Path(folder, "records"), 0
        with path.open("w", encoding="utf-8") as text:
            for line, is_unusual in table.record_messages(checked):
                if is_unusual:
                    raise CannotLookError("a row was given an unusual value during the load")
                text.write(line)
                rows += 1
        return _described("records", path, rows)

    _begin(tap, stream, read)


def read_all(tap: Tap, stream: Json, style: Json, folder: str, most_keys: int) -> None:
    """Begin to write each `batch` of the rows that can be spelled, and the `keys` of the others."""

    def read(table: SourceTable) -> Json:
        _copy_in_batches(table, f"NOT {table.unusual}", style, folder)
        keys, path = table.unusual_keys(most_keys), Path(folder, "keys")
        path.write_text(json.dumps(keys))
        return _described("keys", path, len(keys))

    _begin(tap, stream, read)


def next_file(_: Tap) -> Json:
    """The next file of the reading that was begun. Those after it are written meanwhile."""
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


def _without(table: SourceTable, condition: str, changed_keys: Sequence[str]) -> str:
    """Leave out the rows that the plugins have loaded from the log of changes."""
    if not changed_keys:
        return condition
    keys = f"[{','.join(changed_keys)}]"
    return f"{condition} AND NOT {table.with_keys(keys)}"


def _begin(tap: Tap, stream: Json, read: Callable[[SourceTable], Json]) -> None:
    """Read in a thread, from one snapshot. The last file is given once that has ended."""

    def run() -> None:
        try:
            with opened(tap, stream) as table:
                if table.layout != stream["layout"]:
                    raise CannotLookError("its columns changed during the run")
                last = read(table)
            _ready.put(last)
        except Exception as error:  # noqa: BLE001  (`next_file` raises it.)
            _ready.put(error)

    threading.Thread(target=run, daemon=True).start()


def _copy_in_batches(
    table: SourceTable, condition: str, style: Json, folder: str
) -> tuple[int, int]:
    """Copy some rows, and give their number and their size."""
    batches = _Batches(Path(folder))
    rows = table.copy(condition, style, batches)
    batches.flush()
    return rows, batches.total_bytes


def _described(kind: str, path: Path, rows: int) -> Json:
    return {"kind": kind, "path": str(path), "rows": rows, "bytes": path.stat().st_size}


class _Batches:
    """A file for psycopg2, which writes one row at a time. It waits while the writer is behind."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.total_bytes = self._number = 0
        self._start = b""
        """What each file after the first must be given to begin with."""
        self._begin()

    def write(self, row: bytes) -> None:
        self._rows.append(row)
        self._bytes += len(row)
        if self._bytes >= _BATCH_BYTES or time.monotonic() > self._due:
            self.flush()

    def flush(self) -> None:
        rows = self._rows
        if rows and rows[-1] in (_BINARY_END, _BINARY_START + _BINARY_END):
            rows.pop()
        if rows:
            self._number += 1
            self.total_bytes += self._bytes
            path = self._folder / f"batch-{self._number}"
            start = self._start
            if self._number == 1 and rows[0].startswith(_BINARY_START):
                self._start = _BINARY_START
            path.write_bytes(b"".join([start, *rows]))
            _ready.put(_described("batch", path, len(rows)))
        self._begin()

    def _begin(self) -> None:
        self._rows: list[bytes] = []
        self._bytes = 0
        self._due = time.monotonic() + _BATCH_SECONDS
