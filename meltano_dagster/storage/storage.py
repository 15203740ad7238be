"""The way in to everything that a project stores between runs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any
from uuid import UUID

from meltano_dagster.singer.state import Shard
from meltano_dagster.singer.state_policy import StatePolicy, StoredState
from meltano_dagster.storage.backends import StateBackend
from meltano_dagster.storage.database import SystemDatabase
from meltano_dagster.storage.journal import Journal
from meltano_dagster.storage.ledger import Ledger
from meltano_dagster.storage.plugin_settings import PluginSettings
from meltano_dagster.storage.runs import Runs
from meltano_dagster.storage.session import StateSession
from meltano_dagster.storage.states import States


class Storage:
    """A project's system database and state backend. Threads may share one.

    `state_backend` holds Meltano's `state_backend.*` settings, nested. `pauses` are the seconds
    before each further try to reach a server. Nothing is opened or created until it is needed.
    """

    def __init__(
        self,
        database_uri: str,
        *,
        state_backend: Mapping[str, Any],
        lock_directory: Path,
        pauses: Sequence[float] = (),
    ) -> None:
        self.database = SystemDatabase(database_uri, lock_directory, pauses)
        self._backend = StateBackend(state_backend, self.database)
        self.plugin_settings = PluginSettings(self.database)
        self.states = States(self.database, self._backend)
        self.ledger = Ledger(self.database, self._backend)
        self.runs = Runs(self.database)
        self.journal = Journal(self.database)

    @property
    def is_shared(self) -> bool:
        """Whether runs on different hosts share both state and locks."""
        return self.database.is_postgres and self._backend.is_shared

    def session(
        self,
        state_id: str,
        *,
        run_id: UUID,
        trigger: str = "cli",
        force: bool = False,
        wait: Callable[[], None] | None = None,
        save: bool = True,
        policy_for: Callable[[StoredState], StatePolicy] | None = StatePolicy,
        shard: Shard | None = None,
    ) -> StateSession:
        """Return a context manager that holds `state_id` for one run.

        Args:
            force: Start even if another run holds the ID.
            wait: Called between tries while the ID is held. Without it, StateLockedError.
            save: False reads state and records the run, but never writes state.
            policy_for: Gives the run's policy, from what is stored once the lock is held.
                With None, the caller gives one to `follow`.
            shard: Share the ID with the other shards of the same group.
        """
        return StateSession(
            self.database,
            self._backend,
            state_id,
            run_id=run_id,
            trigger=trigger,
            force=force,
            wait=wait,
            save=save,
            policy_for=policy_for,
            shard=shard,
        )

    def close(self) -> None:
        self._backend.close()

    def __enter__(self) -> Storage:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
