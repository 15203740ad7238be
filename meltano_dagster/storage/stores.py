"""State stores: what each one offers, and the one that is the system database."""

from __future__ import annotations

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from typing import Any

from meltano_dagster.errors import ConfigurationError, StorageError
from meltano_dagster.singer.exact_json import dump_json, parse_json
from meltano_dagster.singer.state import State, merge_deeply
from meltano_dagster.storage.connection import Connection, now, to_column
from meltano_dagster.storage.database import SystemDatabase

Payload = dict[str, Any]

_MAX_ID_LENGTH = 900  # The width of Meltano's column.


class DamagedStateError(StorageError):
    """A stored state that cannot be understood. Replacing or clearing it still works."""


class StateStore(ABC):
    """A place for Meltano's payloads, `{"singer_state": ...}`, each in two halves."""

    label: str

    @abstractmethod
    def ids(self) -> list[str]: ...

    @abstractmethod
    def writing(self, state_id: str) -> AbstractContextManager[None]:
        """The backend's own protection for reading a state, changing it and writing it back."""

    @abstractmethod
    def delete(self, state_id: str) -> None: ...

    @abstractmethod
    def release_after_crash(self, state_id: str) -> None:
        """Undo `writing` for a process of ours that died."""

    @abstractmethod
    def _read_halves(self, state_id: str) -> tuple[Any, Any]:
        """Return the completed and the partial payload. Raises ValueError if they are damaged."""

    @abstractmethod
    def _write_completed(self, state_id: str, text: str) -> None:
        """Store the completed half, and empty the partial one."""

    def check_id(self, state_id: str) -> None:
        if not state_id.strip() or len(state_id) > _MAX_ID_LENGTH or not state_id.isprintable():
            raise ConfigurationError(
                f"{state_id[:100]!r} cannot be a state ID.",
                f"Use 1 to {_MAX_ID_LENGTH} printable characters.",
            )

    def read(self, state_id: str) -> Payload:
        """Return the stored payload, or {} if there is none."""
        try:
            completed, partial = (_checked(half) for half in self._read_halves(state_id))
        except ValueError as error:
            raise DamagedStateError(
                f"The state of '{state_id}' in {self.label} is damaged: {error}.",
                "Restore it with `state rollback` or `state set`, or start again with "
                "`state clear`.",
                code="state-damaged",
            ) from None
        return merge_deeply(completed, partial)

    def read_singer_state(self, state_id: str) -> State:
        return self.read(state_id).get("singer_state") or {}

    def write(self, state_id: str, payload: Payload) -> None:
        try:
            text = dump_json(payload)
        except ValueError as error:
            raise StorageError(f"The state of '{state_id}' cannot be saved: {error}.") from None
        self._write_completed(state_id, text)


def check_payload(payload: object) -> Payload:
    """Raise ValueError unless `payload` is one that a run could start from."""
    if not isinstance(payload, dict) or "singer_state" not in payload:
        raise ValueError("it is not an object with the key 'singer_state'")
    if not isinstance(payload["singer_state"], dict):
        raise ValueError("its 'singer_state' is not an object")
    dump_json(payload)
    return payload


def _checked(half: object) -> Payload:
    return {} if half in (None, {}, {"singer_state": None}) else check_payload(half)


class DatabaseStore(StateStore):
    """The `state` table. With no connection it can only read, and creates no database."""

    label = "the system database"

    def __init__(self, database: SystemDatabase, connection: Connection | None) -> None:
        self._connection = connection
        self._execute = connection.execute if connection else database.query

    def ids(self) -> list[str]:
        return [state_id for (state_id,) in self._execute("SELECT state_id FROM state")]

    def writing(self, state_id: str) -> AbstractContextManager[None]:
        assert self._connection is not None
        return self._connection.transaction()

    def delete(self, state_id: str) -> None:
        self._execute("DELETE FROM state WHERE state_id = ?", state_id)

    def release_after_crash(self, state_id: str) -> None:
        """Do nothing, since the database has rolled back by itself."""

    def _read_halves(self, state_id: str) -> tuple[Any, Any]:
        rows = self._execute(
            "SELECT completed_state, partial_state FROM state WHERE state_id = ?", state_id
        )
        texts = rows[0] if rows else (None, None)
        completed, partial = (None if text is None else parse_json(text) for text in texts)
        return completed, partial

    def _write_completed(self, state_id: str, text: str) -> None:
        self._execute(
            "INSERT INTO state (state_id, completed_state, partial_state, updated_at) "
            "VALUES (?, ?, '{}', ?) ON CONFLICT (state_id) DO UPDATE SET "
            "completed_state = excluded.completed_state, partial_state = excluded.partial_state, "
            "updated_at = excluded.updated_at",
            *(state_id, text, to_column(now())),
        )
