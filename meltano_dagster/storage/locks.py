"""The lock on a state ID, and the record of what happened under it, both as rows of `runs`.

A RUNNING row is the lock that Meltano knows. Ours also names a lock that dies with its process,
by which we tell a dead holder from a live one without waiting for its heartbeat to go stale.
Callers hold the state ID's mutex (see `state_mutex`), except to renew and to fail the dead.
"""

from __future__ import annotations

import os
import time
from collections.abc import Mapping
from contextlib import AbstractContextManager
from datetime import datetime, timedelta
from typing import Any
from uuid import UUID, uuid4

from meltano_dagster.errors import StorageError
from meltano_dagster.singer.exact_json import dump_json
from meltano_dagster.singer.state import Shard, State
from meltano_dagster.storage.connection import Connection, now, to_column
from meltano_dagster.storage.history import FOUND, last_recorded
from meltano_dagster.storage.runs import (
    NOTES_FORMAT,
    NOTES_KEY,
    SELECT_RUNS,
    WHOLE_STATE,
    Run,
    RunState,
)
from meltano_dagster.storage.stores import StateStore

# Meltano's limits.
_STALE_AFTER = timedelta(minutes=5)
_STALE_WITHOUT_HEARTBEAT_AFTER = timedelta(hours=24)

# The id alone could come to mean another run's row: after a failover, or once ours is deleted.
_OWN_ROW = "id = ? AND started_at = ?"


def state_mutex(connection: Connection, state_id: str) -> AbstractContextManager[None]:
    return connection.mutex(f"state {state_id}")


def holders(connection: Connection, state_id: str) -> list[Run]:
    statement = f"{SELECT_RUNS} WHERE job_name = ? AND state = 'RUNNING' ORDER BY id"
    return [Run.from_row(row) for row in connection.execute(statement, state_id)]


def fail_the_dead(connection: Connection, store: StateStore, state_id: str) -> None:
    """Mark as failed the holders that give no sign of life in the time it takes to reconnect."""
    deadline = time.monotonic() + connection.SECONDS_TO_RETURN
    dead = _still_silent(connection, state_id, holders(connection, state_id))
    while any("token" in run.notes for run in dead) and time.monotonic() < deadline:
        time.sleep(0.1)
        dead = _still_silent(connection, state_id, dead)
    if not dead:
        return
    with state_mutex(connection, state_id):
        for run in _still_silent(connection, state_id, dead):
            connection.execute(
                "UPDATE runs SET state = 'FAIL', "
                "ended_at = COALESCE(last_heartbeat_at, started_at) "
                "WHERE id = ? AND state = 'RUNNING'",
                run.id,
            )
            if token := run.notes.get("token"):
                connection.forget(token)
                store.release_after_crash(state_id)


def _still_silent(connection: Connection, state_id: str, runs: list[Run]) -> list[Run]:
    """Those of `runs` that seem dead, and have neither ended nor written a heartbeat since."""
    silent = {(run.id, run.last_heartbeat_at) for run in runs if seems_dead(connection, run)}
    current = holders(connection, state_id) if silent else []
    return [run for run in current if (run.id, run.last_heartbeat_at) in silent]


def seems_dead(connection: Connection, run: Run) -> bool:
    token = run.notes.get("token")
    alive = connection.is_alive(token) if token else None
    return now() > _stale_at(run) if alive is None else not alive


def _stale_at(run: Run) -> datetime:
    if run.last_heartbeat_at:
        return run.last_heartbeat_at + _STALE_AFTER
    return run.started_at + _STALE_WITHOUT_HEARTBEAT_AFTER


def can_share(holder: Run, shard: Shard | None) -> bool:
    other = holder.shard
    if shard is None or other is None or shard.group != other.group:
        return False
    return shard.index != other.index and shard.streams.isdisjoint(other.streams)


def describe(holder: Run) -> str:
    held = f"The state ID '{holder.state_id}' is in use by"
    started = f"started at {holder.started_at:%Y-%m-%d %H:%M:%S} UTC"
    if holder.notes:
        process = f"process {holder.notes.get('pid')} on {holder.notes.get('host')}"
        return f"{held} run {holder.run_id} ({process}, {started})."
    return (
        f"{held} Meltano's run {holder.run_id} ({started}). If that was killed, its lock "
        f"expires at {_stale_at(holder):%Y-%m-%d %H:%M:%S} UTC."
    )


class RunLock:
    """The lock of one of our runs on a state ID: its RUNNING row, which becomes its record."""

    def __init__(
        self,
        connection: Connection,
        state_id: str,
        state: State,
        *,
        run_id: UUID,
        trigger: str,
        shard: Shard | None,
    ) -> None:
        self._connection = connection
        self._state_id = state_id
        self._token = uuid4().hex
        self._state = state
        self._notes: dict[str, Any] = {
            "token": self._token,
            "host": os.uname().nodename,
            "pid": os.getpid(),
        }
        if shard:
            streams = sorted(shard.streams)
            self._notes["shard"] = {"group": shard.group, "index": shard.index, "streams": streams}
        connection.show_alive(self._token)
        with connection.transaction():
            _insert(connection, state_id, RunState.RUNNING, run_id, trigger, state, self._notes)
            [self._row] = connection.execute(
                "SELECT id, started_at FROM runs WHERE id = "
                "(SELECT MAX(id) FROM runs WHERE job_name = ? AND run_id = ?)",
                *(state_id, run_id.hex),
            )

    def renew(self) -> None:
        """Write the heartbeat. Raises StorageError if someone has taken the state ID from us."""
        self._connection.show_alive(self._token)
        self._connection.execute(
            f"UPDATE runs SET last_heartbeat_at = ? WHERE {_OWN_ROW} AND state = 'RUNNING'",
            *(to_column(now()), *self._row),
        )
        if not self._connection.execute(
            f"SELECT 1 FROM runs WHERE {_OWN_ROW} AND state = 'RUNNING'", *self._row
        ):
            raise StorageError(
                f"The lock on the state ID '{self._state_id}' was lost: another run took this "
                "one for dead, or its row of `runs` was deleted.",
                "Its later state was not saved. The next run resumes from what is stored.",
                code="lock-lost",
            )

    def record(self, state: State) -> None:
        """Note the stored state as it is now, for the history."""
        self._state = state
        self._connection.execute(
            f"UPDATE runs SET payload = ? WHERE {_OWN_ROW}",
            *(_payload(state, self._notes), *self._row),
        )

    def finish(self, outcome: RunState, details: Mapping[str, Any] | None = None) -> None:
        with self._connection.transaction():
            if details:
                self._notes["details"] = dict(details)
                self.record(self._state)
            self._connection.execute(
                f"UPDATE runs SET state = ?, ended_at = ? WHERE {_OWN_ROW} AND state = 'RUNNING'",
                *(outcome.value, to_column(now()), *self._row),
            )

    def forget(self) -> None:
        """Tidy up once the row's end is committed. Until then the lock tells that we died."""
        self._connection.forget(self._token)


def record_edit(
    connection: Connection, state_id: str, action: str, state: State, **notes: object
) -> None:
    notes["action"] = action
    _insert(connection, state_id, RunState.STATE_EDIT, uuid4(), None, state, notes)


def record_if_unknown(connection: Connection, state_id: str, state: State) -> None:
    """Put a stored state that no row accounts for into the history, before it is replaced."""
    if state != last_recorded(connection.execute, state_id):
        record_edit(connection, state_id, FOUND, state)


def _insert(
    connection: Connection,
    state_id: str,
    run_state: RunState,
    run_id: UUID,
    trigger: str | None,
    state: State,
    notes: Mapping[str, object],
) -> None:
    moment = to_column(now())
    heartbeat, ended = (moment, None) if run_state is RunState.RUNNING else (None, moment)
    connection.execute(
        'INSERT INTO runs (job_name, state, run_id, "trigger", started_at, last_heartbeat_at, '
        "ended_at, payload, payload_flags) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
        *(state_id, run_state.value, run_id.hex, trigger, moment, heartbeat, ended),
        *(_payload(state, notes), WHOLE_STATE),
    )


def _payload(state: State, notes: Mapping[str, object]) -> str:
    ours = {"format": NOTES_FORMAT, "written_at": to_column(now()), **notes}
    return dump_json({"singer_state": state, NOTES_KEY: ours})
