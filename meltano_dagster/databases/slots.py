"""What the source says of a replication slot, and of the tables that are read from it.

A position is PostgreSQL's log sequence number, as the integer that the tap's bookmarks have.
"""

from __future__ import annotations

from collections.abc import Sequence

from msgspec import Struct

from meltano_dagster.databases.process import CannotLookError, RequestProcess, serving_command
from meltano_dagster.databases.source import SourceConnection
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.settings.resolver import ResolvedPlugin

DEFAULT_SLOT = "tappostgres"


class SlotStatus(Struct, frozen=True):
    restart: int
    """No transaction that the slot has yet to send began before this position."""
    confirmed: int
    """The slot sends the transactions that commit from this position on."""
    end_of_log: int
    is_lost: bool
    """Whether the server has removed a part of the log that the slot needs."""


class LoggedTable(Struct, frozen=True):
    """What decides whether the log has a table's changes."""

    name: str
    """With its schema, as SQL takes it."""
    has_children: bool
    is_logged: bool
    """Whether it is an ordinary table, and so neither a view nor foreign nor unlogged."""
    identity: Sequence[str]
    """The columns of its replica identity, by which the log names an updated or deleted row."""
    logged_as_text: Sequence[str]
    """Its columns of JSON or of arrays, which the tap passes on as the text that the log has."""
    long_decimals: Sequence[str]
    """Its columns that can hold more digits than the float which the tap makes of a change's."""
    key: Sequence[str]
    """That of its stream."""


def slot_name(extractor: ResolvedPlugin) -> str:
    return extractor.config().get("replication_slot_name") or DEFAULT_SLOT


def slot_status(source: SourceConnection, slot: str) -> SlotStatus | None:
    found = source.ask("slot_status", slot)
    return SlotStatus(*found) if found else None


def logged_tables(source: SourceConnection, catalog_file: str) -> dict[str, LoggedTable]:
    found = source.ask("logged_tables", catalog_file)
    return {stream: LoggedTable(*table) for stream, table in found.items()}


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
