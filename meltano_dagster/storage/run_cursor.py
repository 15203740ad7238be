"""A bookmark in the `runs` table that misses no run and repeats none.

Neither the highest id nor the latest end time can do that: runs end in any order, hosts' clocks
differ, and PostgreSQL may show a row before one with a lower id.
"""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from datetime import timedelta

from meltano_dagster.errors import StorageError
from meltano_dagster.storage.connection import Row, from_column, now, to_column
from meltano_dagster.storage.database import SystemDatabase

_FORMAT = 1
_UNFINISHED = ("IDLE", "RUNNING")
_MAX_GAP = 500  # How far behind the newest row an insert may still be uncommitted.
_GAP_CLOSES_WITHIN = timedelta(minutes=10)
_ABANDONED_AFTER = timedelta(days=7)

_SELECT = "SELECT id, state, started_at, last_heartbeat_at FROM runs"


@dataclass
class RunCursor:
    last_id: int = 0
    last_started: str | None = None
    """When row `last_id` started, by which we know that the id still means that row."""
    pending: dict[int, int] = field(default_factory=dict)
    """Lower ids that are unfinished or not visible yet, each with the time we saw that."""

    @classmethod
    def load(cls, text: str | None) -> RunCursor:
        if not text:
            return cls()
        try:
            version, last_id, last_started, pending = json.loads(text)
            if version == _FORMAT:
                return cls(int(last_id), last_started, dict(pending))
        except (ValueError, TypeError):
            pass
        raise StorageError("The cursor is not one that this version wrote.", "Reset it.")

    def dump(self) -> str:
        return json.dumps([_FORMAT, self.last_id, self.last_started, sorted(self.pending.items())])

    @classmethod
    def at_end(cls, database: SystemDatabase) -> RunCursor:
        rows = database.query(
            f"{_SELECT} WHERE state IN (?, ?) OR id = (SELECT MAX(id) FROM runs) ORDER BY id",
            *_UNFINISHED,
        )
        cursor = cls()
        for row in rows:
            cursor._pass(row)
        return cursor

    def advance(self, database: SystemDatabase, limit: int) -> list[int]:
        """Move on, and return the ids of the runs that have succeeded since the last call."""
        self._find_place(database)
        marks = ", ".join("?" * (len(self.pending) + 1))
        rows = database.query(
            f"{_SELECT} WHERE id > ? OR id IN ({marks}) ORDER BY id LIMIT ?",
            *(self.last_id, -1, *self.pending, limit + len(self.pending)),
        )
        moment = now()
        expired = (moment - _GAP_CLOSES_WITHIN).timestamp()
        gaps = {number: seen for number, seen in self.pending.items() if seen > expired}
        newest = rows[-1][0] if rows else 0
        for number in range(max(self.last_id + 1, newest - _MAX_GAP), newest):
            gaps[number] = int(moment.timestamp())
        visible = {row[0] for row in rows}
        self.pending = {number: seen for number, seen in gaps.items() if number not in visible}
        for row in rows:
            self._pass(row)
        return [number for number, state, *_ in rows if state == "SUCCESS"]

    def _pass(self, row: Row) -> None:
        number, state, started, heartbeat = row
        last_sign = from_column(heartbeat or started)
        if state in _UNFINISHED and last_sign and now() - last_sign < _ABANDONED_AFTER:
            self.pending[number] = int(now().timestamp())
        if number > self.last_id:
            started_at = from_column(started)
            self.last_id = number
            self.last_started = to_column(started_at) if started_at else None

    def _find_place(self, database: SystemDatabase) -> None:
        """Go by time if our row is gone: SQLite then uses its id again, as a new database does."""
        if self.last_started is None or database.query(
            "SELECT 1 FROM runs WHERE id = ? AND started_at = ?", self.last_id, self.last_started
        ):
            return
        rows = database.query(
            "SELECT MAX(id) FROM runs WHERE id <= ? AND started_at <= ?",
            *(self.last_id, self.last_started),
        )
        self.last_id = (rows[0][0] if rows else None) or 0
        self.pending = {n: at for n, at in self.pending.items() if n <= self.last_id}
