"""How each state ID stands in the `runs` table, which also has Meltano's runs and killed ones."""

from __future__ import annotations

from msgspec import Struct

from meltano_dagster.singer.state import State
from meltano_dagster.storage.connection import Query
from meltano_dagster.storage.database import SystemDatabase
from meltano_dagster.storage.history import last_recorded
from meltano_dagster.storage.locks import holders, seems_dead
from meltano_dagster.storage.runs import SELECT_RUNS, Run, RunState


class Standing(Struct, frozen=True):
    """The newest rows of one state ID."""

    last_row: Run | None = None
    """A run or an edit."""
    last_run: Run | None = None
    last_success: Run | None = None
    live_run: Run | None = None
    """One that holds the state ID now, and has not died."""
    state: State | None = None

    @property
    def is_cleared(self) -> bool:
        """Whether the last that happened to it is that its state was cleared or moved away."""
        is_edit = self.last_row is not None and self.last_row.state is RunState.STATE_EDIT
        return is_edit and not self.state


def recorded_ids(database: SystemDatabase) -> set[str]:
    return {name for (name,) in database.query("SELECT DISTINCT job_name FROM runs") if name}


def standings(database: SystemDatabase, state_ids: list[str]) -> dict[str, Standing]:
    """This changes nothing, and asks no state backend: each row has the state that it left."""
    live = _live_runs(database)
    with database.session() as query:
        return {each: _standing(query, each, live.get(each)) for each in state_ids}


def _standing(query: Query, state_id: str, live_run: Run | None) -> Standing:
    def newest(condition: str) -> Run | None:
        statement = f"{SELECT_RUNS} WHERE job_name = ? AND {condition} ORDER BY id DESC LIMIT 1"
        return next(map(Run.from_row, query(statement, state_id)), None)

    last_row = newest("1 = 1")
    if last_row is None:
        return Standing()
    is_edit, is_success = (
        last_row.state is each for each in (RunState.STATE_EDIT, RunState.SUCCESS)
    )
    is_whole = last_row.singer_state is not None and not last_row.is_partial
    return Standing(
        last_row,
        last_run=newest("state <> 'STATE_EDIT'") if is_edit else last_row,
        last_success=last_row if is_success else newest("state = 'SUCCESS'"),
        live_run=live_run,
        state=last_row.singer_state
        if is_whole and not last_row.shard
        else last_recorded(query, state_id),
    )


def _live_runs(database: SystemDatabase) -> dict[str, Run]:
    held = database.query("SELECT DISTINCT job_name FROM runs WHERE state = 'RUNNING'")
    if not held:
        return {}
    with database.connect() as connection:
        runs = (run for (state_id,) in held for run in holders(connection, state_id))
        return {run.state_id: run for run in runs if not seems_dead(connection, run)}
