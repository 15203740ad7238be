"""The states that a state ID has had, worked out from the `runs` table."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from uuid import UUID

from meltano_dagster.singer.state import State, merge_deeply
from meltano_dagster.storage.connection import Row, from_column
from meltano_dagster.storage.locks import FOUND
from meltano_dagster.storage.runs import Run, RunState


@dataclass(frozen=True)
class StateVersion:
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


def versions(rows: Iterable[Row]) -> list[StateVersion]:
    """Replay one state ID's rows, and return its versions, newest first."""
    history: list[StateVersion] = []
    state: State = {}
    shard_outcomes: dict[UUID, dict[int, RunState]] = {}
    for run in sorted(map(Run.from_row, rows), key=lambda run: (_written_at(run), run.id)):
        action, restored = run.notes.get("action"), run.notes.get("restored")
        if action == FOUND and run.singer_state == state:
            continue
        if run.singer_state is not None:
            state = merge_deeply(state, run.singer_state) if run.is_partial else run.singer_state
        outcome = run.state
        if shard := run.shard:
            # The shards of a run make one version, which succeeded if each one's last try did.
            outcomes = shard_outcomes.setdefault(run.run_id, {})
            outcomes[shard.index] = run.state
            outcome = next((o for o in outcomes.values() if o is not RunState.SUCCESS), outcome)
            if history and history[-1].run_id == run.run_id:
                history.pop()
        time = run.ended_at or _written_at(run)
        target = UUID(restored) if restored else None
        history.append(StateVersion(run.run_id, time, outcome, state, action, target))
    return history[::-1]


def _written_at(run: Run) -> datetime:
    ours = from_column(run.notes.get("written_at"))
    return ours or run.ended_at or run.last_heartbeat_at or run.started_at


def version_before(history: list[StateVersion], current: State | None) -> StateVersion | None:
    """The newest version that differs from `current`, going on from where rollbacks went."""
    skipping_to: UUID | None = None
    for version in history:
        if skipping_to not in (None, version.run_id):
            continue
        if version.state != current:
            return version
        skipping_to = version.restored
    return None
