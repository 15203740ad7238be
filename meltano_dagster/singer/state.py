"""Singer state: where each stream's bookmark lies in it, and how two states combine.

No function here changes its arguments, but a result may share nested values with them.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any

State = dict[str, Any]
Path = tuple[str, ...]

BOOKMARKS = "bookmarks"
CURRENTLY_SYNCING = "currently_syncing"
# tap-airbyte-wrapper resumes from this list alone. The keys beside it copy its newest entry.
AIRBYTE = "airbyte_state"

_DEEPEST_BOOKMARK = 4
# What the SDK, singer-python and pipelinewise write for streams that are read in full each time.
_BOOKKEEPING = {
    *("context", "replication_key", "starting_replication_value"),
    *("version", "initial_full_table_complete", "last_replication_method"),
}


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


@dataclass(frozen=True)
class Positions:
    """A state taken apart: each bookmark by its path, and the rest."""

    bookmarks: Mapping[Path, Any]
    rest: State

    @property
    def shared(self) -> State:
        """What the rest says of where to resume, which may hold for any stream."""
        rest = {AIRBYTE: self.rest[AIRBYTE]} if _is_airbyte(self.rest) else self.rest
        return {k: v for k, v in _pruned(rest).items() if k != CURRENTLY_SYNCING}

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


@dataclass(frozen=True)
class StateLayout:
    """The way to find a tap's bookmarks: an entry of `bookmarks`, or a key that names a stream."""

    names: Mapping[str, str]
    """A stream's ID, by each name that its bookmark may have. Empty without a catalog."""

    def owner(self, path: Path) -> str | None:
        """The stream whose bookmark this is. One that has none may be any stream's position."""
        return self.names.get(path[-1])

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
        """`update`, with the stored bookmarks that it does not mention.

        Nothing else is carried over, and no bookmark is combined with its older self: a page
        offset that the tap has dropped would make its next run skip rows.
        """
        old, new = self.split(stored), self.split(update)
        if not (new.bookmarks or new.shared):
            rest = {k: v for k, v in old.rest.items() if k != CURRENTLY_SYNCING}
            return Positions(old.bookmarks, {**rest, **_pruned(new.rest)}).joined()
        groups = {path[:2] for path in new.bookmarks if len(path) > 2}
        kept = {path: mark for path, mark in old.bookmarks.items() if path not in groups}
        if any(self._is_loose(*item) for item in new.bookmarks.items()):
            kept = {path: mark for path, mark in kept.items() if not self._is_loose(path, mark)}
        return Positions({**kept, **new.bookmarks}, new.rest).joined()

    def _is_loose(self, path: Path, bookmark: Any) -> bool:
        """Whether it is one value of a position that the tap spreads over `bookmarks`."""
        return bool(self.names) and not isinstance(bookmark, dict) and self.owner(path) is None

    def _without_bookmarks(
        self, node: Mapping[str, Any], outer: Path, found: dict[Path, Any]
    ) -> State:
        rest = {}
        for key, value in node.items():
            path, before = (*outer, key), len(found)
            if key in self.names and path not in ((BOOKMARKS,), (CURRENTLY_SYNCING,)):
                found[path] = value
                continue
            is_open = isinstance(value, dict) and len(path) < _DEEPEST_BOOKMARK
            inner = self._without_bookmarks(value, path, found) if is_open else value
            if outer == (BOOKMARKS,) and len(found) == before:
                found[path] = value
            else:
                rest[key] = inner
        return rest


def container_of(path: Path) -> Path:
    """What a bookmark has in common with those of the streams beside it."""
    return path[:1] if path[0] == AIRBYTE else path[:-1]


def is_position(value: Any) -> bool:
    """Whether a bookmark says where to resume, and is not only a tap's note on a stream."""
    if not isinstance(value, dict):
        return value not in (None, [])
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
    """None for a GLOBAL or LEGACY entry, which is one position for every stream."""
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
