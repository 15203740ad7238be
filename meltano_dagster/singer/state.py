"""Singer state: where each stream's bookmark lies in it, and how two states combine.

No function here changes its arguments, but a result may share nested values with them.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from enum import Enum
from functools import cached_property
from typing import Any

from msgspec import Struct

State = dict[str, Any]
Path = tuple[str, ...]

BOOKMARKS = "bookmarks"
CURRENTLY_SYNCING = "currently_syncing"
# tap-airbyte-wrapper resumes from this list alone. The keys beside it copy its newest entry.
AIRBYTE = "airbyte_state"

_DEEPEST_BOOKMARK = 4
# A marker names the stream that is being read. The others are tap-shopify's and tap-salesforce's.
_MARKERS = (CURRENTLY_SYNCING, "currently_sync_stream", "current_stream")
# What the SDK, singer-python, pipelinewise and Airbyte write that no run resumes from.
_BOOKKEEPING = {
    *("context", "replication_key", "starting_replication_value"),
    *("progress_markers", "replication_key_signpost"),
    *("version", "initial_full_table_complete", "last_replication_method"),
    *("__ab_no_cursor_state_message", "__ab_full_refresh_state_message"),
}


class StateStrategy(Enum):
    """What a successful run does with the bookmarks that its last state does not mention."""

    REPLACE = "replace"
    MERGE = "merge"


class Shard(Struct, frozen=True):
    """One of the pipelines of a `group` that share a state ID, and the streams that it owns."""

    group: str
    index: int
    streams: frozenset[str]


class Positions(Struct, frozen=True, dict=True):
    """A state taken apart: each bookmark by its path, and the rest."""

    bookmarks: Mapping[Path, Any]
    rest: State

    @cached_property
    def shared(self) -> State:
        """What the rest says of where to resume, which may hold for any stream."""
        rest = {AIRBYTE: self.rest[AIRBYTE]} if _is_airbyte(self.rest) else self.rest
        return _pruned(without_markers(rest))

    @cached_property
    def resumable(self) -> dict[Path, Any]:
        """The bookmarks that say where to resume."""
        return {path: mark for path, mark in self.bookmarks.items() if is_position(mark)}

    def moved_since(self, old: Positions) -> list[Path]:
        """The bookmarks that say another place to resume than they did."""
        return [
            path
            for path, mark in self.bookmarks.items()
            if mark != old.bookmarks.get(path)
            and (is_position(mark) or is_position(old.bookmarks.get(path)))
        ]

    def joined(self) -> State:
        """The state that these are the parts of."""
        state = dict(self.rest)
        copied: dict[Path, State] = {(): state}
        entries = []
        for path, bookmark in sorted(self.bookmarks.items(), key=lambda item: len(item[0])):
            if path[0] == AIRBYTE and len(path) == 3:
                entries.append(bookmark)
                continue
            for depth in range(1, len(path)):
                if path[:depth] not in copied:
                    outer = copied[path[: depth - 1]]
                    inner = outer.get(key := path[depth - 1])
                    outer[key] = copied[path[:depth]] = {**inner} if isinstance(inner, dict) else {}
            copied[path[:-1]][path[-1]] = bookmark
        if entries:
            state[AIRBYTE] = [*(state[AIRBYTE] if _is_airbyte(state) else ()), *entries]
        return {} if state.get(AIRBYTE) == [] else state


class StateLayout(Struct, frozen=True):
    """The way to find a tap's bookmarks: an entry of `bookmarks`, or a key that names a stream."""

    names: Mapping[str, str]
    """A stream's ID, by each name that its bookmark may have. Empty without a catalog."""

    def owner(self, path: Path) -> str | None:
        """The stream whose bookmark this is. One that has none may be any stream's position."""
        return self.names.get(path[-1])

    def is_of_another(self, path: Path, streams: Collection[str]) -> bool:
        """Whether it is known to be the bookmark of some other stream than these."""
        owner = self.owner(path)
        return owner is not None and owner not in streams

    def of_others(self, positions: Positions, streams: Collection[str]) -> dict[Path, Any]:
        return {p: m for p, m in positions.bookmarks.items() if self.is_of_another(p, streams)}

    def bookmarked(self, positions: Positions) -> set[str]:
        """The streams that have a position of their own."""
        return set(filter(None, map(self.owner, positions.resumable)))

    def has_shared_position(self, positions: Positions) -> bool:
        """Whether streams may share a position in this state.

        A bookmark with no owner counts, unless it looks like that of a stream that has gone.
        """
        marks = [(self.owner(path), mark) for path, mark in positions.resumable.items()]
        owned = {isinstance(mark, dict) for owner, mark in marks if owner}
        unowned = {isinstance(mark, dict) for owner, mark in marks if not owner}
        return bool(positions.shared or unowned - owned)

    def split(self, state: Mapping[str, Any]) -> Positions:
        bookmarks: dict[Path, Any] = {}
        if not _is_airbyte(state):
            return Positions(bookmarks, self._without_bookmarks(state, (), bookmarks))
        others = []
        for entry in state[AIRBYTE]:
            if path := _airbyte_path(entry):
                bookmarks[path] = entry
            else:
                others.append(entry)
        return Positions(bookmarks, {**state, AIRBYTE: others})

    def merge(self, stored: Mapping[str, Any], update: Mapping[str, Any]) -> State:
        """`update`, with the stored bookmarks that it does not mention."""
        return Checkpoints(self, self.split(stored)).after(update).state

    def _without_bookmarks(
        self, node: Mapping[str, Any], outer: Path, found: dict[Path, Any]
    ) -> State:
        rest = {}
        for key, value in node.items():
            path, before = (*outer, key), len(found)
            if key in _MARKERS and outer in ((), (BOOKMARKS,)):
                rest[key] = value
                continue
            if key in self.names and path != (BOOKMARKS,):
                found[path] = value
                continue
            is_open = isinstance(value, dict) and len(path) < _DEEPEST_BOOKMARK
            inner = self._without_bookmarks(value, path, found) if is_open else value
            if outer == (BOOKMARKS,) and len(found) == before:
                found[path] = value
            else:
                rest[key] = inner
        return rest


class Checkpoints(Struct, frozen=True, dict=True):
    """How far a run has come: where it started, with each confirmed state laid over that."""

    layout: StateLayout
    positions: Positions
    last: State | None = None
    """The last state that the loader confirmed."""
    moved: frozenset[Path] = frozenset()
    """The bookmarks of `last` that the run has moved."""
    carried: frozenset[str] = frozenset()
    """Keys of the state that the run started from, which stay until the tap mentions them."""

    @cached_property
    def state(self) -> State:
        return self.positions.joined()

    def after(self, update: Mapping[str, Any]) -> Checkpoints:
        """Keep the bookmarks that `update` does not mention, since some taps send only changes.

        Nothing else stays unless it is `carried`, and no bookmark is combined with its older self:
        a page offset that the tap has dropped would make its next run skip rows.
        """
        old, new = self.positions, self.layout.split(update)
        marks = dict(old.bookmarks)
        for path in self._dropped_by(new):
            marks.pop(path, None)
        marks.update(new.bookmarks)
        carried = self.carried.difference(update)
        rest = {**{k: v for k, v in old.rest.items() if k in carried}, **new.rest}
        if not (new.bookmarks or new.shared) and without_markers(update).keys() <= {BOOKMARKS}:
            rest = {**without_markers(old.rest), **_pruned(new.rest)}  # It says nothing.
        moved = frozenset(
            path
            for path, mark in new.bookmarks.items()
            if path in self.moved or mark != old.bookmarks.get(path)
        )
        return Checkpoints(self.layout, Positions(marks, rest), dict(update), moved, carried)

    def _dropped_by(self, new: Positions) -> set[Path]:
        """The bookmarks that a state lacks on purpose."""
        dropped = {path[:2] for path in new.bookmarks if len(path) > 2}  # These hold others now.
        if any(self._is_loose(*item) for item in new.bookmarks.items()):
            dropped |= {
                p for p, mark in self.positions.bookmarks.items() if self._is_loose(p, mark)
            }
        if self.last and not self.moved <= new.bookmarks.keys():
            # A tap that sends only changes would go on to another bookmark, and repeat none.
            repeats = not self.layout.split(self.last).bookmarks.keys().isdisjoint(new.bookmarks)
            is_emptied = not new.bookmarks and isinstance(new.rest.get(BOOKMARKS), dict)
            dropped |= self.moved if repeats or is_emptied else set()
        return dropped

    def _is_loose(self, path: Path, bookmark: Any) -> bool:
        """Whether it is one value of a position that the tap spreads over `bookmarks`."""
        is_unowned = bool(self.layout.names) and self.layout.owner(path) is None
        return is_unowned and not isinstance(bookmark, dict)


def without_markers(
    state: Mapping[str, Any], naming: Callable[[Any], bool] = lambda _: True
) -> State:
    """The state, less each marker of the stream being read whose value passes `naming`."""

    def unmarked(node: Mapping[str, Any]) -> State:
        return {k: v for k, v in node.items() if not (k in _MARKERS and naming(v))}

    inner = state.get(BOOKMARKS)
    return unmarked({**state, BOOKMARKS: unmarked(inner)} if isinstance(inner, dict) else state)


def container_of(path: Path) -> Path:
    """What a bookmark has in common with those of the streams beside it."""
    return path[:1] if path[0] == AIRBYTE else path[:-1]


def is_position(value: Any) -> bool:
    """Whether a bookmark says where to resume, and is not only a tap's note on a stream."""
    if not isinstance(value, dict):
        return value not in (None, [])
    if _airbyte_path(value):
        return is_position(value["stream"].get("stream_state"))
    partitions = value.get("partitions")
    if isinstance(partitions, list) and not any(map(is_position, partitions)):
        value = {**value, "partitions": None}
    return not _pruned(value).keys() <= _BOOKKEEPING


def bookmarks_in(state: Mapping[str, Any]) -> State:
    """What is under `bookmarks`, or nothing if that is not an object."""
    bookmarks = state.get(BOOKMARKS)
    return bookmarks if isinstance(bookmarks, dict) else {}


def bookmark_of(state: Mapping[str, Any], *names: str) -> Any:
    """A stream's part of a state, by any of its names. Some taps have no `bookmarks` above it."""
    bookmarks = state.get(BOOKMARKS)
    entries = bookmarks if isinstance(bookmarks, dict) else state
    if _is_airbyte(state):
        paths = ((_airbyte_path(entry), entry) for entry in state[AIRBYTE])
        entries = {path[-1]: entry["stream"].get("stream_state") for path, entry in paths if path}
    return next((entries[name] for name in names if name in entries), None)


def replication_value(bookmark: Any, replication_key: str | None) -> Any:
    """The value that a bookmark has reached, where it is kept as the SDK or most taps keep it."""
    if not isinstance(bookmark, dict):
        return bookmark
    return bookmark.get("replication_key_value", bookmark.get(replication_key))


def merge_deeply(stored: Mapping[str, Any], update: Mapping[str, Any]) -> State:
    """Meltano's merge: objects combine at every depth, and anything else is replaced."""
    merged = dict(stored)
    for key, value in update.items():
        old = stored.get(key)
        both_objects = isinstance(old, dict) and isinstance(value, dict)
        merged[key] = merge_deeply(stored[key], value) if both_objects else value
    return merged


def _is_airbyte(state: Mapping[str, Any]) -> bool:
    return isinstance(state.get(AIRBYTE), list)


def _airbyte_path(entry: Any) -> Path | None:
    """The path of an Airbyte entry. None for a GLOBAL or LEGACY one, which serves every stream."""
    match entry:
        case {"stream": {"stream_descriptor": {"name": str(name), **more}}}:
            return AIRBYTE, str(more.get("namespace") or ""), name
    return None


def _pruned(node: Mapping[str, Any], depth: int = _DEEPEST_BOOKMARK) -> State:
    inner = (
        (key, _pruned(value, depth - 1) if depth and isinstance(value, dict) else value)
        for key, value in node.items()
    )
    return {key: value for key, value in inner if value not in (None, {}, [])}
