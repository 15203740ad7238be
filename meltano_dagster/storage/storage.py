"""The way in to everything that a project stores between runs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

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
        self.session = partial(StateSession, self.database, self._backend)

    @property
    def is_shared(self) -> bool:
        """Whether runs on different hosts share both state and locks."""
        return self.database.is_postgres and self._backend.is_shared

    def close(self) -> None:
        self._backend.close()

    def __enter__(self) -> Storage:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
