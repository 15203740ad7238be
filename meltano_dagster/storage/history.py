"""The history of a state ID: the states that it has had, worked out from the `runs` table.

Everything here goes from the newest row back, and reads no further than its caller asks.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Iterator
from datetime import datetime, timezone
from itertools import chain, groupby, pairwise
from uuid import UUID

from msgspec import Struct

from meltano_dagster.singer.state import State, merge_deeply
from meltano_dagster.storage.connection import Query, from_column
from meltano_dagster.storage.runs import SELECT_RUNS, Run, RunState

FOUND = "found"
"""The action of a version that no run or edit accounts for."""

# Rows are numbered as they start, but write in any order. One may outlast this many later ones.
_OVERLAP = 100
_LAST_ID = 2**31 - 1
_END_OF_TIME = datetime.max.replace(tzinfo=timezone.utc)


class StateVersion(Struct, frozen=True):
    """The state that one run or one edit left."""

    run_id: UUID
    time: datetime
    outcome: RunState
    """How the run ended, or STATE_EDIT for a manual edit."""
    state: State
    """The Singer state that was stored after it; {} for none."""
    action: str | None = None
    """For an edit of ours: set, merge, copy, move, clear, rollback, or found."""
    restored: UUID | None = None
    """For a rollback: the version that it went back to."""


def versions(query: Query, state_id: str, *, through: int | None = None) -> Iterator[StateVersion]:
    """Yield the versions from the row `through` back, as far as retention has left them."""
    rows = _without_needless_finds(_with_states(_newest_first(query, state_id, through)))
    # The shards of a run make one version, which succeeded if each one's last try did.
    for _, group in groupby(rows, lambda row: row[0].run_id if row[0].shard else row[0].id):
        run, state = next(group)
        outcomes: dict[int | None, RunState] = {}
        for each in chain([run], (earlier for earlier, _ in group) if run.shard else ()):
            outcomes.setdefault(each.shard.index if each.shard else None, each.outcome)
        outcome = next((o for o in outcomes.values() if o is not RunState.SUCCESS), run.outcome)
        restored = run.notes.get("restored")
        yield StateVersion(
            run.run_id,
            run.ended_at or _written_at(run),
            outcome,
            state,
            run.notes.get("action"),
            UUID(restored) if restored else None,
        )


def last_recorded(query: Query, state_id: str) -> State:
    """The state that the newest row accounts for."""
    return next((state for _, state in _with_states(_newest_first(query, state_id))), {})


def version_before(history: Iterable[StateVersion], current: State | None) -> StateVersion | None:
    """The newest version that differs from `current`, going on from where rollbacks went."""
    skipping_to: UUID | None = None
    for version in history:
        if skipping_to not in (None, version.run_id):
            continue
        if version.state != current:
            return version
        skipping_to = version.restored
    return None


def version_of_run(query: Query, state_id: str, run_id: UUID) -> StateVersion | None:
    statement = "SELECT MAX(id) FROM runs WHERE run_id = ? AND job_name = ?"
    [(through,)] = query(statement, run_id.hex, state_id)
    return next((v for v in versions(query, state_id, through=through) if v.run_id == run_id), None)


def _newest_first(query: Query, state_id: str, through: int | None = None) -> Iterator[Run]:
    """Yield the runs by when each was last written, which its payload says, newest first."""
    read: list[tuple[float, int, Run]] = []
    for ended, number in _by_end(query, state_id, through or _LAST_ID):
        while read and read[0][:2] < (-ended.timestamp(), -number):
            yield heapq.heappop(read)[2]
        for run in map(Run.from_row, query(f"{SELECT_RUNS} WHERE id = ?", number)):
            heapq.heappush(read, (-_written_at(run).timestamp(), -run.id, run))
    yield from (run for *_, run in sorted(read))


def _by_end(query: Query, state_id: str, through: int) -> Iterator[tuple[datetime, int]]:
    ends: list[tuple[datetime, int]] = []
    while rows := query(
        "SELECT id, state, COALESCE(ended_at, last_heartbeat_at, started_at) FROM runs "
        "WHERE job_name = ? AND id <= ? ORDER BY id DESC LIMIT ?",
        *(state_id, through, 2 * _OVERLAP),
    ):
        through = rows[-1][0] - 1
        ends += [
            ((state != "RUNNING" and from_column(ended)) or _END_OF_TIME, number)
            for number, state, ended in rows
        ]
        ends.sort()
        while len(ends) > _OVERLAP:
            yield ends.pop()
    yield from reversed(ends)


def _written_at(run: Run) -> datetime:
    ours = from_column(run.notes.get("written_at"))
    return ours or run.ended_at or run.last_heartbeat_at or run.started_at


def _with_states(runs: Iterable[Run]) -> Iterator[tuple[Run, State]]:
    """Pair each run with the whole state after it. Meltano's rows may hold a part, or none."""
    waiting: list[Run] = []
    for run in runs:
        if run.is_pruned:
            return
        waiting.append(run)
        if run.singer_state is not None and not run.is_partial:
            yield from _replayed(waiting)
            waiting = []
    yield from _replayed(waiting)


def _replayed(runs: list[Run]) -> Iterator[tuple[Run, State]]:
    states: list[State] = []
    for run in reversed(runs):
        own = run.singer_state or {}
        states.append(merge_deeply(states[-1], own) if states else own)
    return zip(runs, reversed(states), strict=True)


def _without_needless_finds(rows: Iterable[tuple[Run, State]]) -> Iterator[tuple[Run, State]]:
    """Leave out the `found` rows that earlier ones add up to, which 0.1.0 also wrote."""
    for row, before in pairwise(chain(rows, [None])):
        if row and not (row[0].notes.get("action") == FOUND and before and before[1] == row[1]):
            yield row
