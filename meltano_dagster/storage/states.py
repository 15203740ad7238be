"""The stored states, as the `state` command reads and edits them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from fnmatch import fnmatchcase
from functools import reduce
from itertools import islice
from typing import Any
from uuid import UUID

from msgspec import Struct

from meltano_dagster.errors import ConfigurationError, StateLockedError, suggest
from meltano_dagster.singer.state import State, merge_deeply
from meltano_dagster.singer.state_policy import Aside
from meltano_dagster.storage import locks
from meltano_dagster.storage.aside import SUFFIX, read_aside, write_aside
from meltano_dagster.storage.backends import StateBackend
from meltano_dagster.storage.connection import Connection, Query
from meltano_dagster.storage.database import SystemDatabase
from meltano_dagster.storage.history import StateVersion, version_before, version_of_run, versions
from meltano_dagster.storage.retention import Retention, prune_states
from meltano_dagster.storage.stores import DamagedStateError, Payload, StateStore, check_payload


class _Editor(Struct, frozen=True):
    """An editor of state IDs that nobody holds, which records each change in their history."""

    connection: Connection
    store: StateStore

    @contextmanager
    def alone_with(self, state_ids: list[str]) -> Iterator[None]:
        with ExitStack() as held:
            for state_id in state_ids:
                held.enter_context(locks.state_mutex(self.connection, state_id))
            for state_id in state_ids:
                held.enter_context(self.store.writing(state_id))
                if holders := locks.holders(self.connection, state_id):
                    raise StateLockedError(locks.describe(holders[0]), "Wait for it to end.")
            yield

    def current(self, state_id: str) -> State | None:
        """The stored Singer state, or None if it is damaged."""
        with suppress(DamagedStateError):
            return self.store.read_singer_state(state_id)
        return None

    def put(self, state_id: str, payload: Payload, action: str, **notes: object) -> None:
        write_aside(self.store, state_id, {})  # It started from the state that is replaced.
        if payload:
            self.store.write(state_id, payload)
        else:
            self.store.delete(state_id)
        state = payload.get("singer_state", {})
        locks.record_edit(self.connection, state_id, action, state, **notes)


class States:
    """The stored states, to read and to edit by hand.

    Payloads are Meltano's, `{"singer_state": ...}`. An edit raises StateLockedError during a run.
    """

    def __init__(self, database: SystemDatabase, backend: StateBackend) -> None:
        self._database = database
        self._backend = backend

    def ids(self, pattern: str | None = None, *, with_aside: bool = False) -> list[str]:
        """The IDs that match the glob and have state or, if asked, only progress aside. Sorted."""
        known = {
            state_id.removesuffix(SUFFIX)
            for state_id in self._backend.store().ids()
            if with_aside or not state_id.endswith(SUFFIX)
        }
        return sorted(state_id for state_id in known if fnmatchcase(state_id, pattern or "*"))

    def get(self, state_id: str) -> Payload:
        self.check_id(state_id)
        return self._backend.store().read(state_id)

    def singer_state(self, state_id: str) -> State:
        self.check_id(state_id)
        return self._backend.store().read_singer_state(state_id)

    def aside(self, state_id: str) -> dict[str, Aside]:
        self.check_id(state_id)
        return read_aside(self._backend.store(), state_id)

    def clear_aside(self, state_id: str) -> None:
        with self._editing(state_id) as editor:
            write_aside(editor.store, state_id, {})

    def set(self, state_id: str, payload: Any) -> None:
        payload = _valid(payload)
        with self._editing(state_id) as editor:
            editor.put(state_id, payload, "set")

    def merge(self, state_id: str, payload: Any) -> None:
        """Combine objects at every depth; lists and other values are replaced."""
        payload = _valid(payload)
        with self._editing(state_id) as editor:
            editor.put(state_id, merge_deeply(editor.store.read(state_id), payload), "merge")

    def merge_from(self, src: str, dst: str) -> None:
        self.check_id(src)
        self.merge(dst, _existing(self._backend.store(), src))

    def copy(self, src: str, dst: str) -> None:
        _require_different(src, dst)
        self.check_id(src)
        with self._editing(dst) as editor:
            editor.put(dst, _existing(editor.store, src), "copy")

    def move(self, src: str, dst: str) -> None:
        _require_different(src, dst)
        with self._editing(src, dst) as editor:
            editor.put(dst, _existing(editor.store, src), "move")
            editor.put(src, {}, "move")

    def clear(self, state_id: str) -> None:
        with self._editing(state_id) as editor:
            editor.put(state_id, {}, "clear")

    def export(self) -> dict[str, Any]:
        """Every state as one document, in the form that Meltano exports and imports."""
        return {each: {"completed": self.get(each), "partial": {}} for each in self.ids()}

    def import_(self, export: Any) -> Iterator[str]:
        """Set each state of an export, and yield its ID. If any part is faulty, none is set."""
        payloads = _exported_payloads(export)
        for state_id in payloads:
            self.check_id(state_id)
        for state_id, payload in payloads.items():
            self.set(state_id, payload)
            yield state_id

    def history(self, state_id: str, limit: int | None = None) -> list[StateVersion]:
        """The state after each run and edit, newest first."""
        self.check_id(state_id)
        with self._database.session() as query:
            return list(islice(versions(query, state_id), limit))

    def prune(self, state_id: str, retention: Retention) -> None:
        prune_states(self._database, state_id, retention)

    def rollback(self, state_id: str, run_id: str | None = None) -> StateVersion:
        """Restore the state after `run_id`, or else the one before the current, and return it."""
        with self._editing(state_id) as editor:
            query = editor.connection.execute
            if run_id is None:
                version = version_before(versions(query, state_id), editor.current(state_id))
            else:
                version = _version_of_run(query, state_id, run_id)
            if version is None:
                wanted = "earlier state" if run_id is None else f"run '{run_id}'"
                raise ConfigurationError(
                    f"The history of '{state_id}' has no {wanted}.",
                    "`state history` lists what can be restored; `state clear` starts again.",
                )
            payload = {"singer_state": version.state} if version.state else {}
            editor.put(state_id, payload, "rollback", restored=version.run_id.hex)
            return version

    def check_id(self, state_id: str) -> None:
        self._backend.store().check_id(state_id)

    @contextmanager
    def _editing(self, *state_ids: str) -> Iterator[_Editor]:
        ordered = sorted(state_ids)  # The same order in every process, so none can deadlock.
        for state_id in ordered:
            self.check_id(state_id)
        with self._database.connect() as connection:
            editor = _Editor(connection, self._backend.store(connection))
            for state_id in ordered:
                locks.fail_the_dead(connection, editor.store, state_id)
            # Committed apart, since an edit that fails may have replaced a file already.
            with editor.alone_with(ordered):
                for state_id in ordered:
                    if (state := editor.current(state_id)) is not None:
                        locks.record_if_unknown(connection, state_id, state)
            with editor.alone_with(ordered):
                yield editor


def _valid(payload: object) -> Payload:
    try:
        return check_payload(payload)
    except ValueError as error:
        raise ConfigurationError(
            f"The given state is not valid: {error}.",
            'Write it as {"singer_state": {"bookmarks": {...}}}.',
        ) from None


def _exported_payloads(export: Any) -> dict[str, Any]:
    hint = "Give what `state export` prints."
    if not isinstance(export, dict):
        raise ConfigurationError("The export is not a JSON object.", hint)
    payloads = {}
    for state_id, parts in export.items():
        try:
            if not isinstance(parts, dict) or not parts.keys() & {"completed", "partial"}:
                raise ValueError("it has no 'completed' or 'partial'")
            halves = [check_payload(parts[k]) for k in ("completed", "partial") if parts.get(k)]
        except ValueError as error:
            message = f"The state of '{state_id}' is not valid: {error}."
            raise ConfigurationError(message, hint) from None
        if halves:
            payloads[state_id] = reduce(merge_deeply, halves)
    return payloads


def _require_different(src: str, dst: str) -> None:
    if src == dst:
        raise ConfigurationError(f"The source and the destination are both '{src}'.")


def _existing(store: StateStore, state_id: str) -> Payload:
    if payload := store.read(state_id):
        return payload
    raise ConfigurationError(
        f"No state is stored for '{state_id}'.",
        suggest(state_id, [i for i in store.ids() if not i.endswith(SUFFIX)]),
    )


def _version_of_run(query: Query, state_id: str, run_id: str) -> StateVersion | None:
    try:
        wanted = UUID(run_id.strip())
    except ValueError:
        return None
    return version_of_run(query, state_id, wanted)
