"""The memory of a state ID: what we know of its loads, beside the state that Meltano shares."""

from __future__ import annotations

import datetime as dt
from collections.abc import Callable, Mapping
from typing import Any

from msgspec import Struct

from meltano_dagster.storage.ledger import Ledger, Topic


class Place(Struct, frozen=True):
    """Where a stream is loaded, as the loader's settings say."""

    address: str | None
    """The warehouse's. A folder of files has none, as it may be new each day."""
    tables: tuple[str, ...]

    def is_other_than(self, other: Place) -> bool:
        if self.address is None or other.address is None:
            return False
        is_renamed = self.tables and other.tables and set(self.tables).isdisjoint(other.tables)
        return self.address != other.address or bool(is_renamed)


class Receipt(Struct, frozen=True, omit_defaults=True):
    """What a table held when a bookmark was saved, and must still hold for that to be right."""

    place: Place
    bookmark: str | None = None
    """A digest of the bookmark. With none, it goes with any."""
    filled: dict[str, int] | None = None
    """The tables that had rows, by the loader's outputs, each with a least number of them.

    None if they have never been seen.
    """
    key: tuple[str, ...] = ()
    replication_key: str | None = None
    rows: tuple[str, ...] = ()
    """Those that last moved the bookmark, as JSON: each one's key and replication value."""
    erased: int = 0
    """How many of the rows the table was last found to lack."""
    is_in_doubt: bool = False
    """Whether the table may have only some of its rows, so that one row proves nothing."""


class Pace(Struct, frozen=True, omit_defaults=True):
    """How long a stream last took, and its rows when it was last read whole and last resumed."""

    seconds: float = 0.0
    whole_rows: int | None = None
    resumed_rows: int | None = None


class SettingsReceipt(Struct, frozen=True, omit_defaults=True):
    """The settings that a state was made with, as digests. No secret goes into one."""

    source: dict[str, str]
    """Of each of the extractor's settings, and of each mapping."""
    place: str
    """Of the destination."""
    start_date: str | None = None
    loader: dict[str, str] = {}
    """Of each of the loader's settings. These only tell whether an override is a change."""


class Filter(Struct, frozen=True, omit_defaults=True):
    """A condition that kept rows out. Its digest leaves out its lower bound, if it has one."""

    name: str
    digest: str
    lowest: str | None = None
    copy: str | None = None
    """The key of the map, if it filters only a copy of the stream."""


class Limits(Struct, frozen=True, omit_defaults=True):
    """The filters that a stream's bookmark last moved under, and its loader's package."""

    filters: tuple[Filter, ...] = ()
    loader: str | None = None
    copies: tuple[str, ...] = ()
    """The keys of the maps that copy the stream."""


class Reading(Struct, frozen=True, omit_defaults=True):
    """When a run that read a stream started, and the time that it left in the bookmark."""

    started_at: dt.datetime
    bookmark: str | None = None
    repeated: int = 0
    """The sum of the digests of its rows that the next run will be sent again."""


class LoadMemory(Struct, frozen=True, omit_defaults=True):
    """All that is remembered for a state ID. It is copied, moved, exported and cleared with it."""

    streams: tuple[str, ...] | None = None
    """Those that have run under it, if that is known."""
    receipts: dict[str, tuple[Receipt, ...]] = {}
    """By the name under which the loader gets a stream, newest first."""
    settings: SettingsReceipt | None = None
    limits: dict[str, Limits] = {}
    readings: dict[str, Reading] = {}
    pace: dict[str, Pace] = {}
    slot: str | None = None
    """The replication slot that it read last."""
    is_slot_consumed: bool = False
    """Whether changes were read out of that slot, with no copy of it, and may not be loaded."""
    extractor: str | None = None
    merged_tables: tuple[str, ...] = ()
    """The tables into which that extractor's rows are merged by key, each with its address."""


MEMORIES = Topic("loads", 1, LoadMemory)


def recall(ledger: Ledger, state_id: str | None) -> LoadMemory:
    """A state ID's memory. A load that keeps no state has an empty one."""
    if state_id is None:
        return LoadMemory()
    memory = ledger.read(MEMORIES, state_id)
    return _from_earlier_topics(ledger, state_id) if memory is None else memory


def remember(
    ledger: Ledger, state_id: str | None, change: Callable[[LoadMemory], LoadMemory]
) -> None:
    """Store what `change` makes of a memory, which other shards may be changing too."""
    if state_id is None:
        return
    stored = ledger.read(MEMORIES, state_id)
    earlier = _from_earlier_topics(ledger, state_id) if stored is None else LoadMemory()
    if stored is not None and change(stored) == stored:  # Then it need take no lock.
        return
    ledger.update(MEMORIES, state_id, lambda now: change(earlier if now is None else now))
    if earlier != LoadMemory():
        _remove_earlier_topics(ledger, state_id)


def forget(ledger: Ledger, state_id: str | None = None) -> None:
    """Remove a state ID's memory or, with no ID, all memories."""
    for each in ledger.records(MEMORIES) if state_id is None else [state_id]:
        ledger.update(MEMORIES, each, lambda _: None)
    _remove_earlier_topics(ledger, state_id)


# The five topics in which release 0.2.0 kept the same.


class _Served(Struct):
    streams: tuple[str, ...]


class _Destination(Struct):
    address: str | None
    tables: tuple[str, ...]
    sent_as: str
    filled: tuple[str, ...] | None = None
    rows: dict[str, int] = {}
    was_emptied: bool = False


class _UncheckedKeys(Struct):
    key_properties: tuple[str, ...]
    records: tuple[str, ...]
    replication_key: str | None = None


class _SlotRead(Struct):
    slot: str


_SERVED = Topic("served-streams", 1, _Served)
_DESTINATIONS = Topic("destinations", 1, dict[str, _Destination])
_UNCHECKED = Topic("unchecked-keys", 1, dict[str, _UncheckedKeys])
_PACE = Topic("pace", 1, dict[str, Pace])
_SLOTS_READ = Topic("replication-slots-read", 1, _SlotRead)


def _from_earlier_topics(ledger: Ledger, state_id: str) -> LoadMemory:
    served = ledger.read(_SERVED, state_id)
    slot_read = ledger.read(_SLOTS_READ, state_id)
    destinations = ledger.read(_DESTINATIONS, state_id) or {}
    unchecked = ledger.read(_UNCHECKED, state_id) or {}
    return LoadMemory(
        streams=served.streams if served else None,
        receipts=_receipts_of(destinations, unchecked),
        pace=ledger.read(_PACE, state_id) or {},
        slot=slot_read.slot if slot_read else None,
    )


def _receipts_of(
    destinations: Mapping[str, _Destination], unchecked: Mapping[str, _UncheckedKeys]
) -> dict[str, tuple[Receipt, ...]]:
    receipts: dict[str, tuple[Receipt, ...]] = {}
    for each in destinations.values():
        counts = {output: each.rows.get(output, 0) for output in each.filled or ()}
        receipt = Receipt(
            Place(each.address, each.tables),
            filled=None if each.filled is None else counts,
            is_in_doubt=each.was_emptied,
        )
        receipts[each.sent_as] = (receipt,)
    for name, keys in unchecked.items():
        [earlier] = receipts.get(name, [Receipt(Place(None, ()))])
        if keys.key_properties and keys.records:
            receipt = Receipt(
                earlier.place,
                filled=earlier.filled or None,
                key=keys.key_properties,
                replication_key=keys.replication_key,
                rows=keys.records,
                is_in_doubt=True,
            )
            receipts[name] = (receipt,)
    return receipts


def _remove_earlier_topics(ledger: Ledger, state_id: str | None) -> None:
    topics: list[Topic[Any]] = [_SERVED, _DESTINATIONS, _UNCHECKED, _PACE, _SLOTS_READ]
    for topic in topics:
        for key in ledger.records(topic):
            # A one-off run had records of its own.
            if state_id in (None, key, key.rpartition("~")[0]):
                ledger.update(topic, key, lambda _: None)
