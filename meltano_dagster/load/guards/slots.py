"""Whether a PostgreSQL replication slot has all the changes that its streams need."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from meltano_dagster.databases.slots import LoggedTable, SlotStatus
from meltano_dagster.refusals import Refusal, Remedy

_VERIFY = "Rows that were deleted meanwhile stay in the tables, until `verify --deleted remove`."


def unlogged_tables(tables: Mapping[str, LoggedTable]) -> list[Refusal]:
    """The refusals of streams whose changes would not all reach us."""
    parents, unlogged, unnamed = {}, {}, {}
    for stream, table in tables.items():
        if table.has_children:
            parents[stream] = table.name
        elif not table.is_logged:
            unlogged[stream] = table.name
        elif not (table.identity and set(table.identity).issuperset(table.key)):
            unnamed[stream] = f"ALTER TABLE {table.name} REPLICA IDENTITY FULL"
    refusals = [
        Refusal(
            "partitioned-table",
            "The log has the changes of these tables under the names of their partitions, so "
            "none would be loaded:",
            parents,
            ["Select the partitions in their place, or read them as INCREMENTAL or FULL_TABLE."],
        ),
        Refusal(
            "table-not-in-log",
            "The log has no changes of a view, a foreign table or an unlogged table:",
            unlogged,
            ["Read them as INCREMENTAL or FULL_TABLE."],
        ),
        Refusal(
            "no-replica-identity",
            "The log would not have the key of a row that is updated or deleted in these tables:",
            unnamed,
            ["Give each a primary key that is its stream's key, or run that statement."],
        ),
    ]
    return [refusal for refusal in refusals if refusal.streams]


def gap_in(
    name: str, status: SlotStatus | None, bookmarks: Collection[int], streams: Sequence[str]
) -> Refusal | None:
    """The refusal of all the slot's streams, unless it has each change since their bookmarks."""
    if status is None:
        code, fact = "slot-missing", "does not exist"
    elif status.is_lost:
        code, fact = "slot-lost", "is lost: the server has removed a part of the log that it needs"
    elif bookmarks and status.confirmed > max(bookmarks):
        code = "slot-ahead"
        fact = "is ahead of all their bookmarks: it was made anew, or something else has read it"
    elif bookmarks and max(bookmarks) > status.end_of_log:
        code = "bookmark-ahead-of-log"
        fact = "is in a log that ends before their bookmarks, as after the source was restored"
    else:
        return None
    reason = f"The changes of {', '.join(streams)} come from the replication slot '{name}', "
    return _until_resync(code, f"{reason}which {fact}.", streams, was_loaded=bool(bookmarks))


def changes_consumed(streams: Sequence[str]) -> Refusal:
    """The refusal after a run that took changes out of a slot, and did not load them all."""
    reason = (
        f"A run read changes of {', '.join(streams)} that were not all loaded. The extractor may "
        "have consumed them from its replication slot, and then they do not come again."
    )
    return _until_resync("changes-consumed", reason, streams, was_loaded=True)


def _until_resync(code: str, reason: str, streams: Sequence[str], *, was_loaded: bool) -> Refusal:
    resync = Remedy("To copy the tables and follow the log from there", "resync", tuple(streams))
    remedies: list[Remedy | str] = [resync, _VERIFY] if was_loaded else [resync]
    return Refusal(code, reason, dict.fromkeys(streams, ""), remedies)
