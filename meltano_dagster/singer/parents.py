"""Streams that a tap reads through another, once for each of that parent's new records.

The parent's bookmark then stands for its children too. Were it to move in a run that lacks one of
them, that child's rows for the records in between would never be read.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from meltano_dagster.singer.catalog import Catalog, Stream, own_metadata


def declared_parents(catalog: Catalog) -> dict[str, str]:
    """Each child's parent, by their IDs, where the catalog says."""
    return {
        entry["tap_stream_id"]: parent
        for entry in catalog["streams"]
        if isinstance(parent := own_metadata(entry).get("parent-tap-stream-id"), str)
    }


def resumed_from(streams: Iterable[Stream], parents: Mapping[str, str]) -> dict[str, list[str]]:
    """For each child, its selected ancestors that have a bookmark to move, nearest first."""
    resuming = {stream.id for stream in streams if stream.selected and stream.resumes}
    found = {}
    for child in parents:
        line = [child]
        while (parent := parents.get(line[-1])) and parent not in line:
            line.append(parent)
        if ancestors := [name for name in line[1:] if name in resuming]:
            found[child] = ancestors
    return found
