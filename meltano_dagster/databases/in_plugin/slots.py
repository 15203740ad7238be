"""The requests about a replication slot, its copies, and the tables that are read from it."""

from __future__ import annotations

import importlib
import time
from typing import Any

from .keys import CannotLookError
from .tap import Tap

_RELEASE_SECONDS = 10
# By the SQLSTATE with which a server refuses one. Any other error may pass, so it fails the run.
_TO_ALLOW_A_COPY = {
    "53400": "Raise the server's `max_replication_slots` by one, or drop a slot that is not used.",
    "42501": "Let the extractor's user call `pg_copy_logical_replication_slot`.",
    "42883": "Upgrade the source to PostgreSQL 12 or later.",
}

# `wal_status` is new in PostgreSQL 13, so it is asked for in a way that an older one allows.
_SLOT = """
SELECT (restart_lsn - '0/0')::bigint, (confirmed_flush_lsn - '0/0')::bigint,
    restart_lsn IS NULL OR to_jsonb(slot) ->> 'wal_status' IS NOT DISTINCT FROM 'lost'
FROM pg_catalog.pg_replication_slots AS slot
WHERE slot_name = %s AND database = current_database()
"""
# The replica identity is what the log has of the old row, and with none it has no update or delete.
_TABLE = """
SELECT relkind, relpersistence = 'p', EXISTS (SELECT FROM pg_inherits WHERE inhparent = c.oid),
    ARRAY (
        SELECT attname::text FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND (
            relreplident = 'f' OR EXISTS (
                SELECT FROM pg_index WHERE indrelid = c.oid AND attnum = ANY (indkey)
                AND indisvalid AND indimmediate AND CASE relreplident
                    WHEN 'd' THEN indisprimary WHEN 'i' THEN indisreplident END
            )
        )
    ), format('%%I.%%I', nspname, relname), ARRAY (
        SELECT attname::text FROM pg_attribute JOIN pg_type AS t ON t.oid = atttypid
        WHERE attrelid = c.oid AND attnum > 0
        AND (typname IN ('json', 'jsonb', 'hstore') OR typcategory = 'A')
    )
FROM pg_class AS c JOIN pg_namespace AS n ON n.oid = relnamespace
WHERE nspname = %s AND relname = %s
"""
_CHANGES = """
SELECT 1 FROM pg_logical_slot_peek_changes(
    %s, %s::pg_lsn, 1, 'format-version', '2', 'include-transaction', 'false',
    'actions', 'insert,update,delete', 'add-msg-prefixes', 'none', 'add-tables', %s
) LIMIT 1
"""


def slot_status(tap: Tap, name: str) -> dict[str, Any] | None:
    for restart, confirmed, is_lost in tap.query(_SLOT, name):
        return {"restart": restart or 0, "confirmed": confirmed or 0, "is_lost": is_lost}
    return None


def end_of_log(tap: Tap) -> int:
    [(position,)] = tap.query(
        "SELECT (CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() "
        "ELSE pg_current_wal_flush_lsn() END - '0/0')::bigint"
    )
    return int(position)


def logged_tables(tap: Tap, catalog_file: str) -> dict[str, dict[str, Any]]:
    """What decides whether the log has the changes of each selected stream's table."""
    fields = ("kind", "is_logged", "has_children", "identity", "name", "logged_as_text")
    return {
        stream_id: {**dict(zip(fields, row)), "key": list(stream.primary_keys)}  # noqa: B905
        for stream_id, stream in tap.streams(catalog_file).items()
        if stream.selected
        for row in tap.query(_TABLE, *_name_of(stream))
    }


def create_slot(tap: Tap, name: str) -> dict[str, Any] | None:
    tap.query("SELECT pg_create_logical_replication_slot(%s, 'wal2json')", name)
    return slot_status(tap, name)


def copy_slot(tap: Tap, name: str, copy: str) -> str | None:
    """Copy a slot, or else say what would allow that."""
    try:
        tap.query("SELECT pg_copy_logical_replication_slot(%s, %s, false)", name, copy)
    except tap.connection.Error as error:
        if error.pgcode not in _TO_ALLOW_A_COPY:
            raise
        return _TO_ALLOW_A_COPY[error.pgcode]
    finally:
        tap.release()  # The next request may be hours away, and a firewall ends idle connections.
    return None


def unused_slots(tap: Tap, prefix: str) -> list[str]:
    return [name for name, reader in _slots_named(tap, prefix) if reader is None]


def drop_slots(tap: Tap, prefix: str) -> None:
    """Drop the slots whose names start so. A killed tap's server process may still hold one."""
    deadline = time.monotonic() + _RELEASE_SECONDS
    while slots := _slots_named(tap, prefix):
        if time.monotonic() > deadline:
            raise CannotLookError(f"the replication slot '{slots[0][0]}' is still in use")
        for name, reader in slots:
            if reader is None:
                drop_slot(tap, name)
            else:
                tap.query("SELECT pg_terminate_backend(%s), pg_sleep(0.05)", reader)


def drop_slot(tap: Tap, name: str) -> None:
    tap.query("SELECT pg_drop_replication_slot(%s)", name)


def has_changes(tap: Tap, name: str, position: int, catalog_file: str, streams: list[str]) -> bool:
    """Whether the slot holds a change of these streams from before a position."""
    selected = tap.streams(catalog_file)
    names = [_name_of(selected[stream]) for stream in streams]
    tables = importlib.import_module("tap_postgres._wal_helpers").build_add_tables_option(names)
    return bool(tap.query(_CHANGES, name, _lsn(position), tables))


def advance_slot(tap: Tap, name: str, position: int) -> None:
    tap.query("SELECT pg_replication_slot_advance(%s, %s::pg_lsn)", name, _lsn(position))


def _slots_named(tap: Tap, prefix: str) -> list[tuple[Any, ...]]:
    return tap.query(
        "SELECT slot_name, active_pid FROM pg_catalog.pg_replication_slots "
        "WHERE starts_with(slot_name, %s) AND database = current_database() ORDER BY 1",
        prefix,
    )


def _name_of(stream: Any) -> tuple[str, str]:
    return stream.fully_qualified_name.schema, stream.fully_qualified_name.table


def _lsn(position: int) -> str:
    return f"{position >> 32:X}/{position & 0xFFFFFFFF:X}"
