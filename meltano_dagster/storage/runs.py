"""Meltano's `runs` table: its rows, queries, and a cursor that misses no run and repeats none."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta, timezone
from enum import Enum
from functools import cached_property
from typing import Any
from uuid import UUID

from msgspec import Struct, field

from meltano_dagster.confidential import Confidential
from meltano_dagster.errors import StorageError
from meltano_dagster.singer.exact_json import parse_json
from meltano_dagster.singer.state import Shard, State
from meltano_dagster.storage.connection import Query, Row, from_column, now, to_column
from meltano_dagster.storage.database import SystemDatabase

# Our part of a row's payload lies under this key, beside Meltano's `singer_state`.
NOTES_KEY = "meltano_dagster"
NOTES_FORMAT = 2

# The values of `payload_flags` for no state, a whole one, and one to merge into the one before.
NO_STATE = 0
WHOLE_STATE = 1
PARTIAL_STATE = 2

SELECT_RUNS = (
    'SELECT id, run_id, job_name, state, started_at, ended_at, last_heartbeat_at, "trigger", '
    "payload, payload_flags FROM runs"
)
_SELECT_LOADS = f"{SELECT_RUNS} WHERE state <> 'STATE_EDIT'"
_CURSOR_FORMAT = 1
_UNFINISHED = ("IDLE", "RUNNING")
_MAX_GAP = 500  # How far behind the newest row an insert may still be uncommitted.
_GAP_CLOSES_WITHIN = timedelta(minutes=10)
_ABANDONED_AFTER = timedelta(days=7)
_ROWS_AT_ONCE = 5
_MOST_PAYLOAD_CHARACTERS = 10_000_000

_SELECT_TIMES = "SELECT id, state, started_at, last_heartbeat_at FROM runs"


class RunState(str, Enum):
    """How a run stands or ended, in Meltano's words."""

    IDLE = "IDLE"
    RUNNING = "RUNNING"
    SUCCESS = "SUCCESS"
    FAIL = "FAIL"
    DEAD = "DEAD"
    STATE_EDIT = "STATE_EDIT"

    def __str__(self) -> str:
        return self.value


class Run(Confidential, frozen=True, dict=True):
    """A run of one state ID, by Meltano or by us. Each shard has its own. Times are in UTC."""

    id: int
    run_id: UUID
    state_id: str
    state: RunState
    started_at: datetime
    ended_at: datetime | None
    last_heartbeat_at: datetime | None
    trigger: str | None
    is_partial: bool
    """Whether `singer_state` is only the part that Meltano merged into the stored state."""
    notes: Mapping[str, Any]
    """What we keep in the row for ourselves; empty for Meltano's runs."""
    payload: str | None

    @cached_property
    def singer_state(self) -> State | None:
        """The state that it ended on, or None if its row has none."""
        state = _read_object(self.payload or "{}").get("singer_state")
        return state if isinstance(state, dict) else None

    @property
    def is_pruned(self) -> bool:
        """Whether retention has taken its state."""
        return "pruned_at" in self.notes

    @property
    def has_result(self) -> bool:
        """Whether it is of a release that puts each run's result in the journal."""
        return bool(self.notes.get("format", 1) >= 2)

    @property
    def details(self) -> Mapping[str, Any]:
        """What was given to `StateSession.commit`; empty for other runs."""
        return self.notes.get("details") or {}

    @property
    def outcome(self) -> RunState:
        """How it ended. One that held streams back has failed, though its row says SUCCESS.

        The row must say so, since the state that it saved for the other streams is final.
        """
        return RunState.FAIL if self.details.get("has_held_back") else self.state

    @property
    def shard(self) -> Shard | None:
        if shard := self.notes.get("shard"):
            return Shard(shard["group"], shard["index"], frozenset(shard["streams"]))
        return None

    @classmethod
    def from_row(cls, row: Row) -> Run:
        number, run_id, state_id, state, started, ended, heartbeat, trigger, text, flags = row
        return cls(
            id=number,
            # Rows from before Meltano had run IDs may lack one.
            run_id=UUID(str(run_id)) if run_id else UUID(int=number),
            state_id=state_id,
            state=RunState.__members__.get(state, RunState.DEAD),
            started_at=from_column(started or ended) or datetime.fromtimestamp(0, timezone.utc),
            ended_at=from_column(ended),
            last_heartbeat_at=from_column(heartbeat),
            trigger=trigger,
            is_partial=flags == PARTIAL_STATE,
            notes=read_notes(text),
            payload=text,
        )


def read_notes(payload: str | None) -> dict[str, Any]:
    """Our part of a payload. We write it last, so the state before it need not be parsed."""
    text = payload or ""
    end = len(text)
    while (end := text.rfind(f'"{NOTES_KEY}"', 0, end)) >= 0:
        # From a key of that name at any other depth, the braces would not match.
        if isinstance(notes := _read_object("{" + text[end:]).get(NOTES_KEY), dict):
            return notes
    return {}


def _read_object(text: str) -> dict[str, Any]:
    """Parse a payload. A damaged one counts as empty, so that it does not hide the others."""
    try:
        payload = parse_json(text)
    except ValueError:
        return {}
    return payload if isinstance(payload, dict) else {}


class RunSummary(Struct, frozen=True):
    """What one run did under one state ID, with all of its shards and tries taken together."""

    run_id: UUID
    state_id: str
    state: RunState
    started_at: datetime
    ended_at: datetime | None
    trigger: str | None

    @classmethod
    def of(cls, runs: Sequence[Run]) -> RunSummary:
        """Sum up a run's rows, oldest first. It succeeded if the last try of each shard did."""
        last = runs[-1]
        states = {run.shard and run.shard.index: run.outcome for run in runs}.values()
        state = next((each for each in states if each is not RunState.SUCCESS), last.outcome)
        ended = max((run.ended_at for run in runs if run.ended_at), default=None)
        if RunState.RUNNING in states:
            state, ended = RunState.RUNNING, None
        started = min(run.started_at for run in runs)
        return cls(last.run_id, last.state_id, state, started, ended, last.trigger)


class RunCursor(Struct):
    """A place in the `runs` table: the last row passed, and the earlier ones still awaited.

    Neither the highest id nor the latest end time would do: runs end in any order, hosts' clocks
    differ, and PostgreSQL may show a row before one with a lower id.
    """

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
            if version == _CURSOR_FORMAT:
                return cls(int(last_id), last_started, dict(pending))
        except (ValueError, TypeError):
            pass
        raise StorageError("The cursor is not one that this version wrote.", "Reset it.")

    def dump(self) -> str:
        return json.dumps(
            [_CURSOR_FORMAT, self.last_id, self.last_started, sorted(self.pending.items())]
        )

    @classmethod
    def at_end(cls, database: SystemDatabase) -> RunCursor:
        rows = database.query(
            f"{_SELECT_TIMES} WHERE state IN (?, ?) "
            f"UNION {_SELECT_TIMES} WHERE id = (SELECT MAX(id) FROM runs) ORDER BY id",
            *_UNFINISHED,
        )
        cursor = cls()
        for row in rows:
            cursor._pass(row)
        return cursor

    def advance(self, query: Query, limit: int) -> list[int]:
        """Move on, and return the ids of the runs that have succeeded since the last call."""
        self._find_place(query)
        marks = ", ".join("?" * (len(self.pending) + 1))
        rows = query(f"{_SELECT_TIMES} WHERE id IN ({marks}) ORDER BY id", -1, *self.pending)
        rows += query(f"{_SELECT_TIMES} WHERE id > ? ORDER BY id LIMIT ?", self.last_id, limit)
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

    def _find_place(self, query: Query) -> None:
        """Go by time if our row is gone: SQLite then uses its id again, as a new database does."""
        if self.last_started is None or query(
            "SELECT 1 FROM runs WHERE id = ? AND started_at = ?", self.last_id, self.last_started
        ):
            return
        rows = query(
            "SELECT MAX(id) FROM runs WHERE id <= ? AND started_at <= ?",
            *(self.last_id, self.last_started),
        )
        self.last_id = (rows[0][0] if rows else None) or 0
        self.pending = {n: at for n, at in self.pending.items() if n <= self.last_id}


class Runs:
    """The runs in the `runs` table, without the manual edits. Reading creates no database."""

    def __init__(self, database: SystemDatabase) -> None:
        self._database = database

    def latest(self, state_id: str | None = None, *, limit: int = 10) -> list[Run]:
        """The rows that started last, newest first."""
        if state_id is None:
            return self._select("1 = 1 ORDER BY id DESC LIMIT ?", limit)
        return self._select("job_name = ? ORDER BY id DESC LIMIT ?", state_id, limit)

    def with_run_id(self, run_id: UUID) -> list[Run]:
        return self._select("run_id = ? ORDER BY id", run_id.hex)

    def summaries(self, limit: int) -> list[RunSummary]:
        """The loads that started last, newest first."""
        loads: dict[tuple[UUID, str], RunSummary] = {}
        with self._database.session() as query:
            rows = query(f"{_SELECT_LOADS} ORDER BY id DESC LIMIT 1")
            while rows and len(loads) < limit:
                run = Run.from_row(rows[0])
                if (run.run_id, run.state_id) not in loads:
                    statement = f"{_SELECT_LOADS} AND run_id = ? AND id < ? ORDER BY id"
                    earlier = map(Run.from_row, query(statement, run.run_id.hex, run.id))
                    own = [each for each in earlier if each.state_id == run.state_id]
                    loads[run.run_id, run.state_id] = RunSummary.of([*own, run])
                rows = query(f"{_SELECT_LOADS} AND id < ? ORDER BY id DESC LIMIT 1", run.id)
        return list(loads.values())

    def cursor_at_end(self) -> str:
        """A cursor for `successes_since` that passes over the runs that have already ended."""
        return RunCursor.at_end(self._database).dump()

    def successes_since(self, cursor: str | None, *, limit: int = 500) -> tuple[list[Run], str]:
        """Return the runs that succeeded since `cursor`, by end time, and the next cursor.

        Each is returned once, in whatever order runs end. None starts at the first run ever.
        A call looks at about `limit` new rows, or fewer if their states are large, and leaves the
        rest to the next.
        """
        position, runs, size = RunCursor.load(cursor), list[Run](), 0
        with self._database.session() as query:
            while limit > 0 and size < _MOST_PAYLOAD_CHARACTERS:
                before = position.last_id
                for number in position.advance(query, min(limit, _ROWS_AT_ONCE)):
                    for run in map(Run.from_row, query(f"{SELECT_RUNS} WHERE id = ?", number)):
                        runs.append(run)
                        size += len(run.payload or "")
                limit = limit - _ROWS_AT_ONCE if position.last_id != before else 0
        runs.sort(key=lambda run: (run.ended_at or run.started_at, run.id))
        return runs, position.dump()

    def _select(self, condition: str, *parameters: object) -> list[Run]:
        statement = f"{_SELECT_LOADS} AND {condition}"
        return [Run.from_row(row) for row in self._database.query(statement, *parameters)]
