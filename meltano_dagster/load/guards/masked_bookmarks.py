"""Bookmarks as they are shown. One is a value of its column, from before any mask."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from meltano_dagster.masking.secrets import HIDDEN
from meltano_dagster.singer.stream_maps import StreamMap


def shown_bookmark(bookmark: Any, replication_key: str | None, maps: Iterable[StreamMap]) -> Any:
    """The bookmark, unless one of these maps hides its column.

    Where no catalog names that column, the bookmark may: as a value, or as one of its own keys.
    """
    if bookmark is None:
        return None
    fields = bookmark if isinstance(bookmark, Mapping) else {}
    keys = [each for each in (replication_key, fields.get("replication_key")) if each]
    for entry in maps:
        named = [name for name in _names_in(fields) if name in entry.rules]
        if any(entry.hides(str(column)) for column in (*keys, *named)):
            return HIDDEN
    return bookmark


def _names_in(value: Any) -> Iterable[str]:
    if isinstance(value, Mapping):
        yield from value
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _names_in(item)
    elif isinstance(value, str):
        yield value
