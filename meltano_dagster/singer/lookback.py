"""Lookback: bookmarks that are times, set back for a run so that it finds the rows that came late.

A transaction may commit after a run has loaded a newer row, and one row may be dated far ahead.
Either would lie behind the bookmark for good.
"""

from __future__ import annotations

import datetime as dt
import re
from collections.abc import Callable, Mapping
from typing import Any

from msgspec import Struct

from meltano_dagster.singer.state import Path, Positions, State, StateLayout

_TIME = re.compile(
    r"(?P<day>\d{4}-\d\d-\d\d)"
    r"(?:(?P<gap>[T ])(?P<clock>\d\d:\d\d:\d\d)(?P<fraction>\.\d+)?"
    r"(?P<zone>Z|[+-]\d\d(?::?\d\d)?)?)?"
)

# It is given a time's place in its bookmark and its text, and returns the text to put there.
_Change = Callable[[str, str], str]


class Horizon(Struct, frozen=True):
    """The latest time that a stream may resume from."""

    time: dt.datetime
    replication_key: str | None = None


class Rewind(Struct, frozen=True):
    """A state with some of its times set back, and the way to undo that."""

    layout: StateLayout
    original: State
    horizons: Mapping[str, Horizon]
    """By stream ID."""

    def given(self) -> State:
        """The state for the extractor."""

        def set_back(path: Path, horizon: Horizon) -> _Change:
            return lambda _, text: _no_later_than(horizon.time, text)

        return self._changed(self.original, set_back)

    def undone(self, confirmed: State) -> State:
        """A state of the extractor's, with the original of each time that it has only repeated."""
        originals = self.layout.split(self.original).bookmarks if self.horizons else {}

        def put_back(path: Path, horizon: Horizon) -> _Change:
            before = times_in(originals.get(path), horizon.replication_key)
            given = {place: _no_later_than(horizon.time, text) for place, text in before.items()}
            return lambda place, text: before[place] if given.get(place) == text else text

        return self._changed(confirmed, put_back)

    def _changed(self, state: State, change_of: Callable[[Path, Horizon], _Change]) -> State:
        if not self.horizons:
            return state
        positions = self.layout.split(state)
        bookmarks = dict(positions.bookmarks)
        for path, bookmark in positions.bookmarks.items():
            if horizon := self.horizons.get(self.layout.owner(path) or ""):
                change = change_of(path, horizon)
                bookmarks[path] = _with_times(bookmark, horizon.replication_key, change)
        if bookmarks == positions.bookmarks:
            return state
        return Positions(bookmarks, positions.rest).joined()


def times_in(bookmark: Any, replication_key: str | None) -> dict[str, str]:
    """The times that a bookmark resumes from, by their places in it."""
    found: dict[str, str] = {}
    _with_times(bookmark, replication_key, found.setdefault)
    return found


def parse_time(text: str) -> dt.datetime | None:
    """The time that an ISO 8601 text means, or None if it is none. With no zone, it is UTC."""
    match = _TIME.fullmatch(text)
    if not match:
        return None
    micros = (match["fraction"] or ".")[1:7].ljust(6, "0")
    try:
        time = dt.datetime.fromisoformat(f"{match['day']}T{match['clock'] or '00:00:00'}.{micros}")
        return time.replace(tzinfo=_zone(match["zone"]))
    except ValueError:
        return None


def written_like(time: dt.datetime, example: str) -> str | None:
    """A time in the form and zone of another, rounded down. None if the example is no time."""
    match, known = _TIME.fullmatch(example), parse_time(example)
    if not (match and known):
        return None
    local = time.astimezone(known.tzinfo)
    if not match["clock"]:
        return f"{local:%Y-%m-%d}"
    fraction = re.sub(r"\d", "0", match["fraction"] or "")
    return f"{local:%Y-%m-%d}{match['gap']}{local:%H:%M:%S}{fraction}{match['zone'] or ''}"


def _no_later_than(horizon: dt.datetime, text: str) -> str:
    time = parse_time(text)
    if time is None or time <= horizon:
        return text
    return written_like(horizon, text) or text


def _zone(text: str | None) -> dt.timezone:
    if text in (None, "Z"):
        return dt.timezone.utc
    digits = str(text)[1:].replace(":", "")
    offset = dt.timedelta(hours=int(digits[:2]), minutes=int(digits[2:] or 0))
    return dt.timezone(-offset if str(text).startswith("-") else offset)


def _with_times(bookmark: Any, key: str | None, change: _Change, place: str = "") -> Any:
    """A bookmark with each of its times changed.

    A time is the bookmark itself, its only value, or is named `replication_key_value` or after the
    replication key. The Singer SDK may keep a bookmark for each partition of a stream.
    """
    if isinstance(bookmark, str):
        return change(place, bookmark) if parse_time(bookmark) else bookmark
    if not isinstance(bookmark, dict):
        return bookmark
    changed = dict(bookmark)
    for name, value in bookmark.items():
        if name == "partitions" and isinstance(value, list):
            changed[name] = [_with_times(each, key, change, _context_of(each)) for each in value]
        elif isinstance(value, str) and (
            len(bookmark) == 1 or name in ("replication_key_value", key)
        ):
            changed[name] = _with_times(value, key, change, f"{place}/{name}")
    return changed


def _context_of(partition: Any) -> str:
    return str(partition.get("context")) if isinstance(partition, dict) else ""
