"""How two Singer states combine.

No function here changes its arguments, but a result may share nested values with them.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any

from meltano_dagster.errors import ConfigurationError

State = dict[str, Any]

BOOKMARKS = "bookmarks"
CURRENTLY_SYNCING = "currently_syncing"


class StateStrategy(Enum):
    """What a successful run does with the bookmarks that its last state does not mention."""

    REPLACE = "replace"
    MERGE = "merge"


@dataclass(frozen=True)
class Shard:
    """One of the pipelines of a `group` that share a state ID, and the streams that it owns."""

    group: str
    index: int
    streams: frozenset[str]


def bookmarks_in(state: Mapping[str, Any]) -> State:
    """What is under `bookmarks`, or nothing if that is not an object."""
    bookmarks = state.get(BOOKMARKS)
    return bookmarks if isinstance(bookmarks, dict) else {}


def bookmark_of(state: Mapping[str, Any], *names: str) -> Any:
    """A stream's part of a state, by any of its names. Some taps have no `bookmarks` above it."""
    bookmarks = state.get(BOOKMARKS)
    entries = bookmarks if isinstance(bookmarks, dict) else state
    return next((entries[name] for name in names if name in entries), None)


def merge_deeply(stored: Mapping[str, Any], update: Mapping[str, Any]) -> State:
    """Meltano's merge: objects combine at every depth, and anything else is replaced."""
    merged = dict(stored)
    for key, value in update.items():
        old = stored.get(key)
        both_objects = isinstance(old, dict) and isinstance(value, dict)
        merged[key] = merge_deeply(stored[key], value) if both_objects else value
    return merged


def merge_bookmarks(
    stored: Mapping[str, Any], update: Mapping[str, Any], streams: Collection[str] = ()
) -> State:
    """Replace each bookmark that `update` mentions, whole, and remove none.

    Whole, because a page offset that the tap has dropped would make its next run skip rows.
    A bookmark is an entry of `bookmarks`, or an entry anywhere that is named after one of
    `streams`. Any other object may hold the positions of several streams, so its keys combine.
    """
    merged = _merge_entries(stored, update, streams, are_bookmarks=False)
    if update.get(BOOKMARKS) is None and BOOKMARKS in stored:
        merged[BOOKMARKS] = stored[BOOKMARKS]
    if CURRENTLY_SYNCING not in update:
        # Left behind, it would make some taps skip the streams that come before it.
        merged.pop(CURRENTLY_SYNCING, None)
    return merged


def _merge_entries(
    stored: Mapping[str, Any],
    update: Mapping[str, Any],
    streams: Collection[str],
    *,
    are_bookmarks: bool,
) -> State:
    merged = {**stored, **update}
    for key, value in update.items():
        old = stored.get(key)
        if not (isinstance(old, dict) and isinstance(value, dict)):
            continue
        if key == BOOKMARKS and not are_bookmarks:
            merged[key] = _merge_entries(old, value, streams, are_bookmarks=True)
        elif key not in streams and (not are_bookmarks or any(name in streams for name in old)):
            merged[key] = _merge_entries(old, value, streams, are_bookmarks=are_bookmarks)
    return merged


def merge_shard(
    stored: Mapping[str, Any], update: Mapping[str, Any], shard: Shard, strategy: StateStrategy
) -> State:
    """Take only the shard's own bookmarks from `update`: a tap echoes the others' stale ones."""
    bookmarks = _stream_bookmarks(stored)
    own = {name: mark for name, mark in _stream_bookmarks(update).items() if name in shard.streams}
    if strategy is StateStrategy.REPLACE:
        bookmarks = {name: mark for name, mark in bookmarks.items() if name not in shard.streams}
    return {**state_for_shards(stored), BOOKMARKS: {**bookmarks, **own}}


def state_for_shards(state: Mapping[str, Any]) -> State:
    """Return `state` as shards can share it, or refuse it if it is not per stream."""
    _stream_bookmarks(state)
    return {key: value for key, value in state.items() if key != CURRENTLY_SYNCING}


def require_own_bookmarks(
    start: Mapping[str, Any], end: Mapping[str, Any], shard: Shard, streams: Collection[str]
) -> None:
    """Refuse a shard that moved only bookmarks of no stream, as it would never save progress."""
    before, after = _stream_bookmarks(start), _stream_bookmarks(end)
    if shard.streams.isdisjoint(after):
        for name, mark in after.items():
            if mark and name not in streams and mark != before.get(name):
                raise _not_per_stream(f"the bookmark '{name}' is not named after a stream")


def _stream_bookmarks(state: Mapping[str, Any]) -> State:
    for key, value in state.items():
        if key not in (BOOKMARKS, CURRENTLY_SYNCING) and value not in (None, {}, []):
            raise _not_per_stream(f"it has the key '{key}' outside '{BOOKMARKS}'")
    bookmarks = state.get(BOOKMARKS) or {}
    if not isinstance(bookmarks, dict):
        raise _not_per_stream(f"its '{BOOKMARKS}' is not an object")
    return bookmarks


def _not_per_stream(reason: str) -> ConfigurationError:
    return ConfigurationError(
        f"The extractor cannot run in shards, because its state is not per stream: {reason}.",
        "Remove `shards` from the extractor's annotations.",
    )
