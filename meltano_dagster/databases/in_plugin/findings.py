"""What `verify` finds wrong with one table, and the files from which that is mended.

In the table's folder, `repair.jsonl` has the messages to send its loader again, and `deleted` the
keys of the rows that are gone from the source.
"""

from __future__ import annotations

import datetime as dt
import json
import pickle
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from .database import Database, Mark, Scan
from .keys import UTC, Key
from .loaders import Json
from .values import parse_json

MISSING, DIFFERENT, PENDING = "missing", "different", "pending"
_EXAMPLES = 10


class Findings:
    """The records of a table that are wrong, and its rows that are deleted at the source."""

    def __init__(self, file: sqlite3.Connection) -> None:
        self._file = file
        file.execute("CREATE TABLE wrong (key PRIMARY KEY, kind, columns, file, line)")
        file.execute("CREATE TABLE deleted (text PRIMARY KEY, key)")

    def clear(self) -> None:
        self._file.execute("DELETE FROM wrong")

    def note(self, key: Key, kind: str, columns: Sequence[str], file: str, line: int) -> None:
        row = (_text(key), kind, json.dumps(columns), file, line)
        self._file.execute("INSERT OR REPLACE INTO wrong VALUES (?, ?, ?, ?, ?)", row)

    def forget(self, keys: Iterable[Key]) -> None:
        self._file.executemany("DELETE FROM wrong WHERE key = ?", zip(map(_text, keys)))

    def note_deleted(self, keys: Iterable[tuple[str, Key]]) -> None:
        """Take each key as text, and as it is stored."""
        rows = ((text, pickle.dumps(key)) for text, key in keys)
        self._file.executemany("INSERT OR IGNORE INTO deleted VALUES (?, ?)", rows)

    def summary(self, at_destination: int) -> Json:
        """The numbers of a `Comparison`, given how many keys the table has."""
        kinds: Counter[str] = Counter()
        columns: Counter[str] = Counter()
        sql = "SELECT kind, columns, count(*) FROM wrong GROUP BY kind, columns"
        for kind, names, rows in self._file.execute(sql):
            kinds[kind] += rows
            if kind == DIFFERENT:
                columns.update(dict.fromkeys(json.loads(names), rows))
        [(absent,)] = self._file.execute("SELECT count(*) FROM wrong WHERE columns = '[]'")
        [(deleted,)] = self._file.execute("SELECT count(*) FROM deleted")
        texts = self._file.execute("SELECT text FROM deleted ORDER BY text LIMIT ?", [_EXAMPLES])
        return {
            **kinds,
            "at_source": at_destination - deleted + absent,
            "at_destination": at_destination,
            "different_columns": dict(columns.most_common()),
            "deleted": deleted,
            "missing_keys": self._examples(MISSING),
            "different_keys": self._examples(DIFFERENT),
            "deleted_keys": [text.split("\x1f") for (text,) in texts],
        }

    def write_repair(self, folder: Path) -> None:
        """Copy the missing and different records from the files that they were read from."""
        sql = "SELECT DISTINCT line FROM wrong WHERE file = ? AND kind != ? ORDER BY line"
        with (folder / "repair.jsonl").open("wb") as out:
            for (file,) in self._file.execute("SELECT DISTINCT file FROM wrong ORDER BY file"):
                numbers = (line for (line,) in self._file.execute(sql, [file, PENDING]))
                out.writelines(_with_schemas(Path(file), numbers))

    def write_deleted(self, folder: Path, scan: Scan) -> None:
        """Write the table and its key, each batch of deleted keys, and an empty one."""
        rows = self._file.execute("SELECT key FROM deleted")
        with (folder / "deleted").open("wb") as out:
            pickle.dump(scan, out)
            while some := rows.fetchmany(5000):
                pickle.dump([pickle.loads(key) for (key,) in some], out)
            pickle.dump([], out)

    def _examples(self, kind: str) -> list[list[str]]:
        sql = "SELECT key FROM wrong WHERE kind = ? ORDER BY line LIMIT ?"
        return [json.loads(key) for (key,) in self._file.execute(sql, [kind, _EXAMPLES])]


def erase_deleted(database: Database, folders: Sequence[Path], marks: bool) -> None:
    """Remove or mark the rows of some tables that were found deleted, all or none of them."""
    now = f"{dt.datetime.now(UTC):%Y-%m-%d %H:%M:%S.%f}"
    for folder in folders:
        with (folder / "deleted").open("rb") as file:
            scan, mark = pickle.load(file), None
            if marks:
                has_offset = scan.unless.kind in ("instant", "text")
                mark = Mark(scan.unless, f"{now}+00:00" if has_offset else now)
            while keys := pickle.load(file):
                database.erase(scan.table, scan.key, keys, mark)
    database.commit()


def _with_schemas(path: Path, numbers: Iterator[int]) -> Iterator[bytes]:
    """The records on some lines of a file, each after any schema that has come since the last."""
    wanted, schema = next(numbers, None), b""
    with path.open("rb") as file:
        for number, line in enumerate(file):
            if number == wanted:
                yield schema + line
                wanted, schema = next(numbers, None), b""
            elif b'"schema"' in line and "record" not in parse_json(line.decode(errors="replace")):
                schema = line


def _text(key: Key) -> str:
    return json.dumps(list(map(str, key)))
