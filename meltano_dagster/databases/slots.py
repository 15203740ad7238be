"""A replication slot of the source, its copies, and the tables that are read from it.

A position is PostgreSQL's log sequence number, as the integer that the tap's bookmarks have.
"""

from __future__ import annotations

import hashlib
import math
import secrets
from collections.abc import Sequence

from msgspec import Struct

from meltano_dagster.databases.process import CannotLookError, RequestProcess, serving_command
from meltano_dagster.databases.source import SourceConnection
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.settings.resolver import ResolvedPlugin

DEFAULT_SLOT = "tappostgres"


class NoCopyError(Exception):
    """A slot that the server does not let us copy. Its text says what would allow it."""


class SlotStatus(Struct, frozen=True):
    restart: int
    """No transaction that the slot has yet to send began before this position."""
    confirmed: int
    """The slot sends the transactions that commit from this position on."""
    is_lost: bool
    """Whether the server has removed a part of the log that the slot needs."""


class LoggedTable(Struct, frozen=True):
    """What decides whether the log has a table's changes."""

    name: str
    """With its schema, as SQL takes it."""
    kind: str
    """Its `relkind`."""
    is_logged: bool
    has_children: bool
    identity: Sequence[str]
    """The columns of its replica identity, by which the log names an updated or deleted row."""
    key: Sequence[str]
    """That of its stream."""
    logged_as_text: Sequence[str]
    """Its columns of JSON or of arrays, which the tap passes on as the text that the log has."""


class Slot(Struct, frozen=True):
    """The slot that an extractor's settings name. Each method may raise `CannotLookError`."""

    source: SourceConnection
    name: str

    @classmethod
    def of(cls, source: SourceConnection, extractor: ResolvedPlugin) -> Slot:
        return cls(source, extractor.config().get("replication_slot_name") or DEFAULT_SLOT)

    @property
    def _copy_prefix(self) -> str:
        """A name has at most 63 characters, so the digest tells apart two that are cut alike."""
        return f"{self.name[:36]}_copy_{hashlib.sha256(self.name.encode()).hexdigest()[:8]}_"

    def status(self) -> SlotStatus | None:
        found = self.source.ask("slot_status", self.name)
        return SlotStatus(**found) if found else None

    def end_of_log(self) -> int:
        return int(self.source.ask("end_of_log"))

    def tables(self, catalog_file: str) -> dict[str, LoggedTable]:
        found = self.source.ask("logged_tables", catalog_file)
        return {stream: LoggedTable(**table) for stream, table in found.items()}

    def create(self) -> SlotStatus:
        """Make it anew. This waits for each transaction that is open."""
        if self.status():
            self.source.ask("drop_slot", self.name)
        return SlotStatus(**self.source.ask("create_slot", self.name, seconds=math.inf))

    def copy(self) -> str:
        """Make a copy, and return its name. This may raise `NoCopyError`."""
        name = self._copy_prefix + secrets.token_hex(4)
        if refused := self.source.ask("copy_slot", self.name, name):
            raise NoCopyError(refused)
        return name

    def unused_copies(self) -> list[str]:
        return list(self.source.ask("unused_slots", self._copy_prefix))

    def drop_copies(self) -> None:
        self.source.ask("drop_slots", self._copy_prefix, seconds=30, is_cancellable=False)

    def has_changes(self, before: int, catalog_file: str, streams: Sequence[str]) -> bool:
        arguments = (self.name, before, catalog_file, streams)
        return bool(self.source.ask("has_changes", *arguments, seconds=math.inf))

    def advance(self, position: int) -> None:
        """Let the server remove the log up to a position. It first reads through that part."""
        self.source.ask("advance_slot", self.name, position, seconds=math.inf)


def ignores_its_tap_id(context: RunContext, extractor: ResolvedPlugin) -> bool:
    """Whether it is pipelinewise-tap-postgres, and would read the slot that has no `tap_id`."""
    if not extractor.config().get("tap_id"):
        return False
    command = serving_command(context, extractor, "pipelinewise")
    if command is None:
        return False
    process = RequestProcess(context, command, "the source")
    try:
        return bool(process.ask("reads_shared_slot", seconds=30))
    except CannotLookError:
        return False  # It is another tap, or one that cannot find a slot and so reads none.
    finally:
        process.stop()
