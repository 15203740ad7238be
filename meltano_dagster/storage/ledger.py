"""The ledger: what we remember between runs beside state, such as a source's accepted columns."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from meltano_dagster.errors import StorageError
from meltano_dagster.singer.exact_json import dump_json, parse_json
from meltano_dagster.storage.connection import Row
from meltano_dagster.storage.database import SystemDatabase

Record = dict[str, Any]

_SELECT = "SELECT description FROM plugin_settings WHERE namespace = ? AND name = ?"


@dataclass(frozen=True)
class Topic:
    """One kind of record, and the version of its format."""

    name: str
    format: int

    @property
    def namespace(self) -> str:
        return f"meltano-dagster.{self.name}"


class Ledger:
    """JSON records by topic and key, in the system database.

    They are rows of `plugin_settings`, in namespaces that Meltano never reads. A table of our own
    would need a right that a role which could run pipelines so far may lack.
    """

    def __init__(self, database: SystemDatabase) -> None:
        self._database = database

    def read(self, topic: Topic, key: str) -> Record | None:
        """This creates no database."""
        return _record(topic, self._database.query(_SELECT, topic.namespace, _name(key)))

    def update(
        self, topic: Topic, key: str, change: Callable[[Record | None], Record | None]
    ) -> Record | None:
        """Replace a record with what `change` makes of it, as one step. None removes it."""
        row = (topic.namespace, _name(key))
        with (
            self._database.connect() as connection,
            connection.mutex(f"ledger {topic.name} {key}"),
            connection.transaction(),
        ):
            rows = connection.execute(_SELECT, *row)
            record = change(_record(topic, rows))
            text = dump_json({"format": topic.format, "key": key, "record": record})
            if rows == [(text,)]:
                return record
            connection.execute("DELETE FROM plugin_settings WHERE namespace = ? AND name = ?", *row)
            if record is not None:
                connection.execute(
                    "INSERT INTO plugin_settings (namespace, name, description) VALUES (?, ?, ?)",
                    *(*row, text),
                )
        return record

    def entries(self, topic: Topic, key: str | None) -> Record:
        """A record that has an entry for each stream. Under no key, nothing is remembered."""
        return (self.read(topic, key) if key else None) or {}

    def update_entries(
        self, topic: Topic, key: str | None, entries: Mapping[str, Record | None]
    ) -> None:
        """Replace some entries, or with None remove them. Those of other streams stay."""

        def change(record: Record | None) -> Record | None:
            merged = {**(record or {}), **entries}
            return {name: entry for name, entry in merged.items() if entry is not None} or None

        if key and entries:
            stored = self.read(topic, key)
            if change(stored) != stored:  # Most runs change nothing, and so need take no lock.
                self.update(topic, key, change)


def _name(key: str) -> str:
    """A state ID may be longer than the column."""
    return hashlib.sha256(key.encode(errors="replace")).hexdigest()


def _record(topic: Topic, rows: list[Row]) -> Record | None:
    if not rows:
        return None
    remedy = f"delete the rows of `plugin_settings` whose namespace is '{topic.namespace}'."
    try:
        stored = parse_json(rows[0][0])
        version, record = stored["format"], dict(stored["record"])
    except (ValueError, TypeError, KeyError):
        message = f"The system database's record of {topic.name} is damaged."
        raise StorageError(message, f"To have it made again, {remedy}") from None
    if version != topic.format:
        raise StorageError(
            f"The system database's record of {topic.name} was written by a later release.",
            f"Upgrade meltano-dagster, or {remedy}",
        )
    return record
