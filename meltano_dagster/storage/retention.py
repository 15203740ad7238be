"""Retention: our old rows of `runs` give up their copy of the state, and keep the rest."""

from __future__ import annotations

from datetime import datetime, timedelta

from msgspec import Struct

from meltano_dagster.singer.exact_json import dump_json
from meltano_dagster.storage.connection import Query, from_column, now, to_column
from meltano_dagster.storage.database import SystemDatabase
from meltano_dagster.storage.ledger import Ledger, Topic
from meltano_dagster.storage.runs import NO_STATE, NOTES_KEY, read_notes

ALWAYS_KEPT_RUNS = 10

_MOST_RECENT_ROWS = 1000  # Each shard of a run has one.
_MOST_ROWS_AT_ONCE = 500  # A backlog of years is spread over several runs.
_LONGEST_DAYS = 36_500


class _Pruned(Struct):
    through: int = 0
    """The `id` of the last row of `runs` that has been dealt with."""


_TOPIC = Topic("retention", 1, _Pruned)


class Retention(Struct, frozen=True):
    """How much history is kept."""

    days: int = 90
    megabytes: int = 100
    """For the copies of one state ID's state."""

    @property
    def cutoff(self) -> datetime:
        return now() - timedelta(days=min(self.days, _LONGEST_DAYS))


def prune_states(database: SystemDatabase, state_id: str, retention: Retention) -> None:
    """Take the state from the rows that are too old or too many, oldest first.

    The ledger says how far this has got, so its cost does not grow with what lies behind.
    """
    ledger = Ledger(database)
    with database.session() as query:
        recent = _rows_of_recent_runs(query, state_id)
        if not recent:
            return
        start = (ledger.read(_TOPIC, state_id) or _Pruned()).through
        done = start if start < recent[-1] else 0  # SQLite uses the ids of deleted rows again.
        last_surplus = _last_surplus(query, state_id, recent, done, retention)
        for number, state, ended in query(
            "SELECT id, state, COALESCE(ended_at, started_at) FROM runs "
            "WHERE job_name = ? AND id > ? AND id < ? ORDER BY id LIMIT ?",
            *(state_id, done, recent[-1], _MOST_ROWS_AT_ONCE),
        ):
            is_old = (from_column(ended) or retention.cutoff) <= retention.cutoff
            if not (is_old or number <= last_surplus):
                break
            if state != "RUNNING":
                _prune(query, number)
            done = number
    if done != start:
        ledger.update(_TOPIC, state_id, lambda _: _Pruned(done))


def _rows_of_recent_runs(query: Query, state_id: str) -> list[int]:
    """The ids of the rows that always stay, newest first. None if there are no older rows."""
    numbers, run_ids = list[int](), set[object]()
    for number, run_id in query(
        "SELECT id, run_id FROM runs WHERE job_name = ? ORDER BY id DESC LIMIT ?",
        *(state_id, _MOST_RECENT_ROWS + 1),
    ):
        run_ids.add(run_id or number)
        if len(run_ids) > ALWAYS_KEPT_RUNS or len(numbers) == _MOST_RECENT_ROWS:
            return numbers
        numbers.append(number)
    return []


def _last_surplus(
    query: Query, state_id: str, recent: list[int], done: int, retention: Retention
) -> int:
    """The newest row for which there is no room. To measure them all would be to read them all."""
    [(size,)] = query(
        "SELECT MIN(LENGTH(payload)) FROM runs WHERE id IN (?, ?)", recent[0], recent[-1]
    )
    rows = query(
        "SELECT id FROM runs WHERE job_name = ? AND id > ? ORDER BY id DESC LIMIT 1 OFFSET ?",
        *(state_id, done, min(retention.megabytes * 1_000_000 // (size or 1), 2**31)),
    )
    return int(rows[0][0]) if rows else 0


def _prune(query: Query, number: int) -> None:
    for (payload,) in query("SELECT payload FROM runs WHERE id = ?", number):
        notes = read_notes(payload)
        if notes and "pruned_at" not in notes:  # Meltano's rows have none.
            query(
                "UPDATE runs SET payload = ?, payload_flags = ? WHERE id = ?",
                dump_json({NOTES_KEY: {**notes, "pruned_at": to_column(now())}}),
                *(NO_STATE, number),
            )
