"""Streams that a tap reads through another, once for each of that parent's new records.

The parent's bookmark then stands for its children too. Were it to move in a run that lacks one of
them, that child's rows for the records in between would never be read.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from meltano_dagster.singer.catalog import Catalog, Json, own_metadata
from meltano_dagster.singer.state import bookmark_of


def ancestors_of(
    children: Collection[str], catalog: Catalog, state: Mapping[str, Any]
) -> dict[str, str]:
    """The IDs of the streams that these are read through, each with one of those that it feeds."""
    entries = {entry["tap_stream_id"]: entry for entry in catalog["streams"]}
    by_letters = {_letters(name): name for name in entries}
    found: dict[str, str] = {}
    waiting = [(child, child) for child in sorted(children)]
    for name, child in waiting:  # The list grows as it is walked.
        for parent in _parents(entries[name], state, by_letters):
            if parent != name and parent in entries and parent not in found:
                found[parent] = child
                waiting.append((parent, child))
    return found


def _parents(entry: Json, state: Mapping[str, Any], by_letters: Mapping[str, str]) -> Iterator[str]:
    """Some taps say in the catalog. The Singer SDK shows it only in the state, as `issue_id`."""
    if isinstance(declared := own_metadata(entry).get("parent-tap-stream-id"), str):
        yield declared
    for key in _context_keys(bookmark_of(state, entry["tap_stream_id"])):
        words = re.findall(r"[A-Z]?[a-z\d]+|[A-Z]+(?![a-z])", key)
        for stem in {_letters(key), _letters("".join(words[:-1]))} - {""}:
            plurals = (stem, f"{stem}s", f"{stem}es", f"{stem.removesuffix('y')}ies")
            yield from (by_letters[plural] for plural in plurals if plural in by_letters)


def _context_keys(bookmark: Any) -> set[str]:
    partitions = bookmark.get("partitions") if isinstance(bookmark, dict) else None
    return {
        key
        for partition in (partitions if isinstance(partitions, list) else ())
        if isinstance(partition, dict) and isinstance(partition.get("context"), dict)
        for key in partition["context"]
    }


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name)).lower()
