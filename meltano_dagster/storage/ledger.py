"""The ledger: what we remember between runs beside state, such as a source's accepted columns."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from decimal import Decimal
from functools import partial
from typing import Generic, TypeVar

import msgspec
from msgspec import Struct

from meltano_dagster.errors import ConfigurationError, StorageError
from meltano_dagster.singer.exact_json import dump_json, parse_json
from meltano_dagster.storage.backends import StateBackend
from meltano_dagster.storage.connection import Connection, Query
from meltano_dagster.storage.database import SystemDatabase
from meltano_dagster.storage.file_store import FileStore

T = TypeVar("T")
_Write = Callable[[bytes | None], None]


class Topic(Struct, Generic[T], frozen=True):
    """One kind of record: the version of its format, and the type that it is checked against."""

    name: str
    format: int
    type: type[T]


class Ledger:
    """JSON records by topic and key, kept where they last as long as the state that they explain.

    That is the system database, unless it is SQLite and `backend` is a folder or a bucket. Runs
    may then each start on a new disk, so the records are files beside the state.
    """

    def __init__(self, database: SystemDatabase, backend: StateBackend | None = None) -> None:
        self._place: _Rows | _Files = _Rows(database)
        if backend and backend.has_files and not database.is_postgres:
            self._place = _Files(database, backend)
        self.label = self._place.label
        self.fault: StorageError | None = None
        """Why `read_if_reachable` gave up on the state backend, if it did."""

    def read(self, topic: Topic[T], key: str) -> T | None:
        """Return a record, without creating a database."""
        with _naming(topic, key, "read"):
            content = self._place.read(topic, _name(key))
        return self._parsed(topic, content)

    def read_if_reachable(self, topic: Topic[T], key: str) -> T | None:
        """Return a record, for work that needs no state and so may lack a bucket's credentials."""
        if self.fault:  # Each try may take a long time.
            return None
        try:
            content = self._place.read(topic, _name(key))
        except StorageError as error:
            if isinstance(self._place, _Rows):
                raise
            self.fault, content = error, None
        return self._parsed(topic, content)

    def records(self, topic: Topic[T]) -> dict[str, T]:
        """Return all the records of a topic, by their keys."""
        return dict(self._opened(topic, content) for content in self._place.read_all(topic))

    def update(self, topic: Topic[T], key: str, change: Callable[[T | None], T | None]) -> T | None:
        """Replace a record with what `change` makes of it, as one step. None removes it."""
        editing = self._place.editing(topic, _name(key))
        with _naming(topic, key, "saved"), editing as (before, write):
            record = change(self._parsed(topic, before))
            after = None if record is None else _encoded(topic, key, record)
            if after != before:
                write(after)
        return record

    def _parsed(self, topic: Topic[T], content: bytes | None) -> T | None:
        return None if content is None else self._opened(topic, content)[1]

    def _opened(self, topic: Topic[T], content: bytes) -> tuple[str, T]:
        """A stored record's key, and the record."""
        subject = f"The record of {topic.name} in {self.label}"
        remedy = f"delete {self._place.describe(topic)}."
        try:
            stored = parse_json(content)
            if stored["format"] == topic.format:
                return stored["key"], msgspec.convert(stored["record"], topic.type)
        except (ValueError, TypeError, KeyError):
            raise StorageError(
                f"{subject} is damaged.", f"To have it made again, {remedy}", code="record-damaged"
            ) from None
        raise StorageError(
            f"{subject} was written by a later release.",
            f"Upgrade meltano-dagster, or {remedy}",
            code="record-too-new",
        )


@contextmanager
def _naming(topic: Topic[T], key: str, done: str) -> Iterator[None]:
    """Say whose record an error is about. By itself it names that only by a digest, if at all."""
    try:
        yield
    except StorageError as error:
        problem = error.problem
        message = f"The record '{topic.name}' of '{key}' was not {done}. {problem.message}"
        raise StorageError(message, problem.hint, code=problem.code) from None


def _encoded(topic: Topic[T], key: str, record: T) -> bytes:
    fields = msgspec.to_builtins(record, builtin_types=[Decimal])
    return dump_json({"format": topic.format, "key": key, "record": fields}).encode()


def _name(key: str) -> str:
    """The key in a form that fits a column or a file's name, however long its state ID is."""
    return hashlib.sha256(key.encode(errors="replace")).hexdigest()


class _Rows:
    """Records as rows of `plugin_settings`, in namespaces that Meltano never reads.

    A table of our own would need a right that a role which could run pipelines so far may lack.
    """

    label = "the system database"
    _WHERE = "FROM plugin_settings WHERE namespace = ? AND name = ?"

    def __init__(self, database: SystemDatabase) -> None:
        self._database = database

    def describe(self, topic: Topic[T]) -> str:
        return f"the rows of `plugin_settings` whose namespace is '{self._namespace(topic)}'"

    def read(self, topic: Topic[T], name: str) -> bytes | None:
        return self._select(self._database.query, self._namespace(topic), name)

    def read_all(self, topic: Topic[T]) -> list[bytes]:
        sql = "SELECT description FROM plugin_settings WHERE namespace = ?"
        return [str(text).encode() for (text,) in self._database.query(sql, self._namespace(topic))]

    @contextmanager
    def editing(self, topic: Topic[T], name: str) -> Iterator[tuple[bytes | None, _Write]]:
        row = (self._namespace(topic), name)
        with (
            self._database.connect() as connection,
            connection.mutex(f"ledger {topic.name} {name}"),
            connection.transaction(),
        ):
            yield self._select(connection.execute, *row), partial(self._write, connection, row)

    def _namespace(self, topic: Topic[T]) -> str:
        return f"meltano-dagster.{topic.name}"

    def _select(self, query: Query, *row: str) -> bytes | None:
        rows = query(f"SELECT description {self._WHERE}", *row)
        return str(rows[0][0]).encode() if rows else None

    def _write(self, connection: Connection, row: tuple[str, str], content: bytes | None) -> None:
        connection.execute(f"DELETE {self._WHERE}", *row)
        if content is not None:
            connection.execute(
                "INSERT INTO plugin_settings (namespace, name, description) VALUES (?, ?, ?)",
                *(*row, content.decode()),
            )


class _Files:
    """Records as files in the state backend. Meltano takes only a `state.json` for a state ID."""

    label = "the state backend"

    def __init__(self, database: SystemDatabase, backend: StateBackend) -> None:
        self._database = database
        self._backend = backend

    def describe(self, topic: Topic[T]) -> str:
        return f"{self._store.label}/{self._folder(topic)}"

    def read(self, topic: Topic[T], name: str) -> bytes | None:
        return self._store.files.read(f"{self._folder(topic)}/{name}/record.json")

    def read_all(self, topic: Topic[T]) -> list[bytes]:
        files, folder = self._store.files, f"{self._folder(topic)}/"
        names = (n for n in files.names() if n.startswith(folder) and n.endswith("/record.json"))
        return list(filter(None, map(files.read, names)))

    @contextmanager
    def editing(self, topic: Topic[T], name: str) -> Iterator[tuple[bytes | None, _Write]]:
        files, folder = self._store.files, f"{self._folder(topic)}/{name}"

        def write(content: bytes | None) -> None:
            if content is None:
                files.remove(f"{folder}/record.json")
            else:
                files.replace(f"{folder}/record.json", content)

        # The mutex is for the shards of one run, which would each wait a second for the lock file.
        with (
            self._database.connect() as connection,
            connection.mutex(f"ledger {topic.name} {name}"),
            self._store.writing(folder),
        ):
            yield self.read(topic, name), write

    def _folder(self, topic: Topic[T]) -> str:
        return f".meltano-dagster/{topic.name}"

    @property
    def _store(self) -> FileStore:
        try:
            return self._backend.file_store()
        except ConfigurationError as error:  # Such as a client that is not installed.
            raise StorageError(error.problem.message, error.problem.hint) from None
