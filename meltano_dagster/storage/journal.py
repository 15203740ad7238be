"""The journal: entries in the order that they were made, of which each subject keeps its last few.

They are rows of `plugin_settings`, as the ledger's records are, and always in the system database,
beside the runs that they tell of.
"""

from __future__ import annotations

import hashlib
import time
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import NamedTuple

from meltano_dagster.storage.connection import Query
from meltano_dagster.storage.database import SystemDatabase

KEPT_PER_SUBJECT = 24

_NAMESPACE = "meltano-dagster.results"
_LASTING = "-lasts"
# The range lets the table's index serve, which spares reading past each long description.
_AFTER = f"FROM plugin_settings WHERE namespace = '{_NAMESPACE}' AND name > ?"
_AT = f"FROM plugin_settings WHERE namespace = '{_NAMESPACE}' AND name = ?"


class Entry(NamedTuple):
    """One entry. Its position is its time in microseconds, or else just past the one before."""

    position: int
    text: str


class Journal:
    """The journal of one system database. Reading creates no database."""

    def __init__(self, database: SystemDatabase) -> None:
        self._database = database

    def append(
        self, subject: str, text: str, cutoff: datetime, owner: str = "", *, lasts: bool = False
    ) -> None:
        """Add an entry. Its subject's surplus goes, and so do all entries from before `cutoff`.

        One that `lasts` expires only once its subject has a later one.
        """
        label = _digest(owner) + _digest(subject) + (_LASTING if lasts else "")
        # Under the mutex, entries show in the order of their positions, so a reader misses none.
        with (
            self._database.connect() as connection,
            connection.mutex("journal"),
            connection.transaction(),
        ):
            query = connection.execute
            [(last,)] = query(f"SELECT MAX(name) {_AFTER}", _name(0))
            position = max(time.time_ns() // 1000, int(last or 0) + 1)
            query(
                "INSERT INTO plugin_settings (namespace, name, label, description) "
                "VALUES (?, ?, ?, ?)",
                *(_NAMESPACE, _name(position), label, text),
            )
            own = query(f"SELECT name {_AFTER} AND label = ? ORDER BY name DESC", _name(0), label)
            for (name,) in own[KEPT_PER_SUBJECT:]:
                query(f"DELETE {_AT}", name)
            oldest = max(int(cutoff.timestamp() * 1e6), 0)
            expired = f"DELETE {_AFTER} AND name < ? AND (label = ? OR label NOT LIKE ?)"
            query(expired, _name(0), _name(oldest), label, f"%{_LASTING}")

    def rewrite(self, position: int, subject: str, text: str, owner: str) -> None:
        """Change an entry where it stands, so that nobody who has read it gets it again."""
        label = _digest(owner) + _digest(subject)
        self._database.query(
            "UPDATE plugin_settings SET label = ? || SUBSTR(label, ?), description = ? "
            "WHERE namespace = ? AND name = ?",
            *(label, len(label) + 1, text, _NAMESPACE, _name(position)),
        )

    def since(self, position: int) -> Iterator[Entry]:
        """The entries after a position, oldest first, each read only as it is asked for."""
        with self._database.session() as query:
            names = query(f"SELECT name {_AFTER} ORDER BY name", _name(position))
            yield from _entries(query, [name for (name,) in names])

    def at(self, positions: Sequence[int]) -> list[Entry]:
        """Those of these entries that are still kept."""
        with self._database.session() as query:
            return list(_entries(query, [_name(position) for position in positions]))

    def latest(self, owner: str | None = None) -> list[Entry]:
        """The last entry of each subject, or of each that has this owner, oldest first."""
        labels = "%" if owner is None else f"{_digest(owner)}%"
        with self._database.session() as query:
            statement = f"SELECT MAX(name) {_AFTER} AND label LIKE ? GROUP BY label"
            names = query(statement, _name(0), labels)
            return list(_entries(query, sorted(name for (name,) in names)))


def _entries(query: Query, names: list[str]) -> Iterator[Entry]:
    for name in names:
        for (text,) in query(f"SELECT description {_AT}", name):
            yield Entry(int(name), text)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:32]


def _name(position: int) -> str:
    """A position as text that sorts as the number does."""
    return f"{position:020}"
