"""The requests about a replication slot, its copies, and the tables that are read from it."""

from __future__ import annotations

import hashlib
import importlib
import secrets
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
SELECT coalesce(restart_lsn - '0/0', 0)::bigint,
    coalesce(confirmed_flush_lsn - '0/0', 0)::bigint,
    (CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn()
        ELSE pg_current_wal_flush_lsn() END - '0/0')::bigint,
    restart_lsn IS NULL OR to_jsonb(slot) ->> 'wal_status' IS NOT DISTINCT FROM 'lost'
FROM pg_catalog.pg_replication_slots AS slot
WHERE slot_name = %s AND database = current_database()
"""
# The replica identity is what the log has of the old row, and with none it has no update or delete.
_TABLE = """
SELECT format('%%I.%%I', nspname, relname),
    relkind = 'p' OR EXISTS (SELECT FROM pg_inherits WHERE inhparent = c.oid),
    relkind = 'r' AND relpersistence = 'p',
    ARRAY (
        SELECT attname::text FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND (
            relreplident = 'f' OR EXISTS (
                SELECT FROM pg_index WHERE indrelid = c.oid AND attnum = ANY (indkey)
                AND indisvalid AND indimmediate AND CASE relreplident
                    WHEN 'd' THEN indisprimary WHEN 'i' THEN indisreplident END
            )
        )
    ), ARRAY (
        SELECT attname::text FROM pg_attribute JOIN pg_type AS t ON t.oid = atttypid
        WHERE attrelid = c.oid AND attnum > 0
        AND (typname IN ('json', 'jsonb', 'hstore') OR typcategory = 'A')
    ), ARRAY (
        SELECT attname::text FROM pg_attribute
        WHERE attrelid = c.oid AND atttypid = 'numeric'::regtype AND NOT row_security_active(c.oid)
        AND coalesce(information_schema._pg_numeric_precision(atttypid, atttypmod) > 15, true)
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


def slot_status(tap: Tap, name: str) -> tuple[Any, ...] | None:
    """The fields of a `SlotStatus`."""
    return next(iter(tap.query(_SLOT, name)), None)


def logged_tables(tap: Tap, catalog_file: str) -> dict[str, tuple[Any, ...]]:
    """The fields of a `LoggedTable`, for each selected stream."""
    return {
        stream_id: (*row, list(stream.primary_keys))
        for stream_id, stream in tap.streams(catalog_file).items()
        if stream.selected
        for row in tap.query(_TABLE, *_name_of(stream))
    }


def create_slot(tap: Tap, name: str) -> tuple[Any, ...] | None:
    """Make it anew, and give its status. This waits for each transaction that is open."""
    if slot_status(tap, name):
        tap.query("SELECT pg_drop_replication_slot(%s)", name)
    tap.query("SELECT pg_create_logical_replication_slot(%s, 'wal2json')", name)
    return slot_status(tap, name)


def copy_slot(tap: Tap, name: str) -> tuple[str | None, str | None]:
    """The name of a new copy, or else what would allow one."""
    copy = _prefix_of_copies(name) + secrets.token_hex(4)
    try:
        tap.query("SELECT pg_copy_logical_replication_slot(%s, %s, false)", name, copy)
    except tap.connection.Error as error:
        if error.pgcode not in _TO_ALLOW_A_COPY:
            raise
        return None, _TO_ALLOW_A_COPY[error.pgcode]
    finally:
        tap.release()  # The next request may be hours away, and a firewall ends idle connections.
    return copy, None


def unused_copies(tap: Tap, name: str) -> list[str]:
    return [copy for copy, reader in _copies(tap, name) if reader is None]


def drop_copies(tap: Tap, name: str) -> None:
    """Drop each copy of a slot. A killed tap's server process may still hold one."""
    deadline = time.monotonic() + _RELEASE_SECONDS
    while copies := _copies(tap, name):
        if time.monotonic() > deadline:
            raise CannotLookError(f"the replication slot '{copies[0][0]}' is still in use")
        for copy, reader in copies:
            if reader is None:
                tap.query("SELECT pg_drop_replication_slot(%s)", copy)
            else:
                tap.query("SELECT pg_terminate_backend(%s), pg_sleep(0.05)", reader)


def has_changes(tap: Tap, name: str, position: int, catalog_file: str, streams: list[str]) -> bool:
    """Whether the slot holds a change of these streams from before a position."""
    selected = tap.streams(catalog_file)
    names = [_name_of(selected[stream]) for stream in streams]
    tables = importlib.import_module("tap_postgres._wal_helpers").build_add_tables_option(names)
    return bool(tap.query(_CHANGES, name, _lsn(position), tables))


def advance_slot(tap: Tap, name: str, position: int) -> None:
    """Let the server remove the log up to a position. It first reads through that part."""
    tap.query("SELECT pg_replication_slot_advance(%s, %s::pg_lsn)", name, _lsn(position))


def _copies(tap: Tap, name: str) -> list[tuple[Any, ...]]:
    return tap.query(
        "SELECT slot_name, active_pid FROM pg_catalog.pg_replication_slots "
        "WHERE starts_with(slot_name, %s) AND database = current_database() ORDER BY 1",
        _prefix_of_copies(name),
    )


def _prefix_of_copies(name: str) -> str:
    """A name has at most 63 characters, so the digest tells apart two that are cut alike."""
    return f"{name[:36]}_copy_{hashlib.sha256(name.encode()).hexdigest()[:8]}_"


def _name_of(stream: Any) -> tuple[str, str]:
    return stream.fully_qualified_name.schema, stream.fully_qualified_name.table


def _lsn(position: int) -> str:
    return f"{position >> 32:X}/{position & 0xFFFFFFFF:X}"
